"""A batched simulator gives the rows that plain environments give, in every autoreset mode."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import framework
from framework.collect.collector import Collector
from framework.device import transfer
from tests.runs import metrics, rows
from tests.simulators import MODES, NOTING, length_of, made_by

COLUMNS = ("state", "actions", "rewards", "is_first", "terminated", "truncated", "count")
SIMULATORS = [
    *(made_by("Many", mode=mode, arrays=arrays) for mode in MODES for arrays in ("numpy", "torch")),
    *(made_by("synchronous", mode=mode) for mode in MODES),
    made_by("Many", arrays="foreign", final="final_observation"),
    made_by("One"),
]
each_simulator = pytest.mark.parametrize(
    "simulator", SIMULATORS, ids=lambda words: "-".join(word.split("=")[1] for word in words)
)


@pytest.fixture(params=["host", "accelerator"])
def lags(request, monkeypatch):
    """On an accelerator, whatever the host reads comes a step late."""
    if request.param == "accelerator":
        monkeypatch.setattr(transfer, "is_asynchronous", lambda device: True)


@functools.cache
def expected(member):
    """A member's first rows, with the columns in the order of `COLUMNS`."""
    stream, length = [], length_of(member)
    for episode in range(60):
        for time in range(length + 1):
            ends, reward = time == length, time and time + (time - 1) % 2 / 2
            flags = [time == 0, ends and member % 2, ends and not member % 2]
            stream.append([member, episode, time, time % 2 * (not ends), reward, *flags, time + 1])
    return np.float32(stream)


def table(columns):
    return np.concatenate([np.float32(columns[key]) for key in COLUMNS], -1)


def transitions(stream):
    """Each action, with its row's observation and what the next row tells of its outcome."""
    starts = ~stream[:-1, 6:8].any(1)
    return np.concatenate([stream[:-1, :4], stream[1:, :3], stream[1:, 4:7]], 1)[starts]


@each_simulator
def test_replay_holds_every_row(noted, simulator, lags):
    run = framework.train([*NOTING, *simulator, "algo.total_steps=100", "env.info_keys=[time]"])
    stored = table(rows(run))
    for member in range(5):
        own = stored[stored[:, 0] == member]
        np.testing.assert_array_equal(own, expected(member)[: len(own)])
    line = metrics(run)[-1]
    assert (stored[:, 5] == 0).sum() == line["step"] >= 100
    assert line["info/time"] == line["episode/length"]


@each_simulator
def test_rollouts_hold_every_transition_once(noted, simulator, lags):
    arguments = ["algo.rollout_steps=6", "algo.total_steps=120", "logger.every=1000"]
    framework.train([*NOTING, *simulator, *arguments])
    assert len(noted) >= 4
    for member in range(5):
        streams = [table(rollout)[:, member] for rollout in noted]
        found = np.concatenate([transitions(stream) for stream in streams])
        np.testing.assert_array_equal(found, transitions(expected(member))[: len(found)])
        assert len(found) >= 3 * len(noted)


@pytest.mark.parametrize("mode", MODES)
def test_episodes_have_their_own_returns_and_lengths(noted, mode):
    clipped = "env.wrappers=[{_target_:gymnasium.wrappers.vector.ClipReward,max_reward:1}]"
    simulator = made_by("Many", mode=mode, arrays="numpy")
    run = framework.train([*NOTING, *simulator, clipped, "algo.total_steps=100"])
    stored, line = table(rows(run)), metrics(run)[-1]
    assert stored[:, 4].max() == 1
    lengths = stored[stored[:, 6:8].any(1), 2]
    assert line["episode/count"] == len(lengths)
    assert line["episode/length"] == pytest.approx(lengths.mean())
    returns = lengths * (lengths + 1) / 2 + lengths // 2 / 2
    assert line["episode/return"] == pytest.approx(returns.mean())


@pytest.mark.parametrize("mode", MODES)
def test_stacks_never_reach_across_episodes(noted, mode, lags):
    arguments = ["algo.rollout_steps=9", "algo.total_steps=60", "env.frame_stack=2"]
    framework.train([*NOTING, *made_by("Many", mode=mode), *arguments])
    older, newer = noted[0]["state"].chunk(2, -1)
    assert torch.equal(older[..., :2], newer[..., :2])
    assert torch.equal(older[..., 2], (newer[..., 2] - 1).clamp(min=0))


def test_a_lost_final_observation_is_never_the_next_episodes_first(noted, capsys):
    run = framework.train([*NOTING, *made_by("Many", final="null"), "algo.total_steps=100"])
    stored = table(rows(run))
    for member in range(5):
        own = stored[stored[:, 0] == member]
        wanted = expected(member)[: len(own)].copy()
        wanted[wanted[:, 6:8].any(1), 2] -= 1  # the observation before stands in
        np.testing.assert_array_equal(own, wanted)
    assert capsys.readouterr().err.count("final_obs") == 1


class Reads(TorchDispatchMode):
    """Notes each operation that would make the host wait for an accelerator."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        has_mask = "index" in name and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (arguments[1] if isinstance(arguments[1], list) else ())
        )
        if has_mask or name in ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select"):
            self.found.append(name)
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize("learning", ["algo.rollout_steps=6", "buffer.device=cpu"])
def test_no_step_waits_for_the_device_or_leaves_it(noted, monkeypatch, mode, learning):
    """Only sums, flags and rewards come to the host: one number for each member, at most."""
    monkeypatch.setattr(transfer, "is_asynchronous", lambda device: True)
    reads, sizes, to_numpy = Reads(), [], torch.Tensor.numpy

    def watched(method):
        def call(*arguments, **options):
            with reads, monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "numpy", noting_size)
                return method(*arguments, **options)

        return call

    def noting_size(tensor, **options):
        sizes.append(tensor.numel())
        return to_numpy(tensor, **options)

    for name in ("advance", "act_and_store"):
        monkeypatch.setattr(Collector, name, watched(getattr(Collector, name)))
    arguments = [learning, "algo.total_steps=60", "env.frame_stack=2", "env.info_keys=[time]"]
    framework.train([*NOTING, *made_by("Many", mode=mode), *arguments])
    assert reads.found == []
    assert max(sizes) == 5
