"""Python's work does not grow with the number of environments. Lines are counted, not time."""

import sys

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    Prioritized,
    ReplayBuffer,
    SequentialReplayBuffer,
    load,
)
from tests.sheeprl_buffers.builders import FIELDS, assert_same, make, rows, streams


def count_events(call):
    """The calls and lines that Python runs: a loop without calls counts too."""
    events, before = [], sys.gettrace()

    def trace(frame, event, argument):
        events.append(event)
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return len(events)


def costs(buffer, n_ending):
    """Of each call, once everything has been called before."""
    n_envs, half = buffer.n_envs, np.arange(0, buffer.n_envs, 2)
    step, steps, halves = streams(1, n_envs), streams(8, n_envs), streams(1, len(half))
    calls = {
        "add steps": lambda: buffer.add(steps),
        "add": lambda: buffer.add(step),
        "store": lambda: buffer.store(_envs=half, **halves),
        "store by a list": lambda: buffer.store(_envs=half.tolist(), **halves),
        "add out of step": lambda: buffer.add(step),
        "transitions": lambda: buffer.sample_transitions(16, n_step=3),
        "sequences": lambda: buffer.sample_sequences(16, 4),
        "online": lambda: buffer.sample_sequences(16, 4, online=True),
        "truncate": lambda: buffer.truncate_episodes(range(n_ending)),
        "n_episodes": lambda: buffer.n_episodes,
    }
    for call in calls.values():
        call()
    return {name: count_events(call) for name, call in calls.items()}


@pytest.mark.parametrize(
    ("cls", "mapped", "options"),
    [
        (ReplayBuffer, False, {}),
        (ReplayBuffer, True, {"sampler": Prioritized()}),
        (SequentialReplayBuffer, True, {"frame_stack": 2}),
        (SequentialReplayBuffer, False, {"sampler": Prioritized(), "device": "cpu"}),
        (EnvIndependentReplayBuffer, True, {}),
        (EnvIndependentReplayBuffer, False, {"sampler": Prioritized()}),
        (EnvIndependentReplayBuffer, False, {"shared": True, "fields": FIELDS}),
        (EpisodeBuffer, False, {}),
        (EpisodeBuffer, True, {"sampler": Prioritized()}),
    ],
)
def test_no_call_loops_over_environments(cls, mapped, options, tmp_path):
    # With more environments than a batch has windows, the online queue takes a further round to
    # pass over the windows that lack their earlier frames.
    sizes = (64 if "frame_stack" in options else 8, 512)
    few, many = (
        costs(
            make(cls, 20, n_envs, tmp_path / str(n_envs) if mapped else None, **options),
            n_ending=4 if cls is EpisodeBuffer else n_envs,
        )
        for n_envs in sizes
    )
    # Any loop would add an event for each of 224 environments or more.
    assert {name: many[name] - few[name] for name in few if many[name] > few[name] + 200} == {}


@pytest.mark.parametrize("cls", [EnvIndependentReplayBuffer, EpisodeBuffer])
def test_there_is_no_file_for_each_of_thousands_of_environments(cls, tmp_path):
    buffer = make(cls, 4, 4096, tmp_path / "mapped")
    buffer.add(streams(3, 4096))
    buffer.store(_envs=range(0, 4096, 2), **streams(1, 2048, start=3))
    buffer.save(tmp_path / "saved")
    assert len(list(tmp_path.rglob("*"))) < 30
    assert_same(load(tmp_path / "saved").get_all_rows(), buffer.get_all_rows())


def test_episodes_are_counted_in_streams_of_any_length():
    buffer, rng = make(ReplayBuffer, 300, 512, fields=FIELDS), np.random.default_rng(0)
    for envs, count in [(range(512), 200), (range(0, 512, 3), 250), ([7], 1), (range(512), 2)]:
        ends = rng.random((count, len(envs))) < 0.1
        buffer.store(_envs=envs, **rows(0 * ends, terminated=ends))
        assert buffer.n_episodes == buffer.get_all_rows()["terminated"].sum()


def test_new_windows_come_oldest_first_in_batches_narrower_than_the_environments():
    buffer = make(ReplayBuffer, 8, 50, frame_stack=2)
    buffer.add(streams(6, 50))  # the first windows have no frame before them
    served = [buffer.sample_sequences(5, 2, online=True)["tag"][0, :, -1] for _ in range(20)]
    assert np.ravel(served).tolist() == streams(6, 50)["tag"][2::2].ravel().tolist()


@pytest.mark.parametrize("envs", [[0, 0], [0, 2], [-1, 0], [0.0, 1.0], [False, True], [[0], [1]]])
def test_environments_are_named_by_distinct_numbers(envs):
    with pytest.raises(ValueError, match="distinct, from 0 to 1"):
        make(ReplayBuffer, 4, 2, fields=FIELDS).store(_envs=envs, **streams(1, 2))
