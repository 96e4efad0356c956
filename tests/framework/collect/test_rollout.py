"""How a rollout's rows reach the update: in place, or through the buffer."""

import numpy as np
import pytest
import torch

import framework
from framework import FrameworkError
from framework.collect.player import Decision
from framework.collect.rollout import Rollout
from framework.collect.store import Rows
from sheeprl_buffers import ReplayBuffer
from tests.runs import COUNTING, rows
from tests.toys import CountingAgent

HERE = "tests.framework.collect.test_rollout"
ROLLOUTS = [*COUNTING, "algo.source=rollouts", "algo.length=3", "env.num_envs=2"]


class Doubling(ReplayBuffer):
    def add(self, data):
        super().add(data | {"rewards": 2 * data["rewards"]})


@pytest.mark.parametrize(
    ("buffer", "scale"), [("sheeprl_buffers.ReplayBuffer", 1), (f"{HERE}.Doubling", 2)]
)
def test_the_last_row_opens_the_next_rollout_with_the_new_policy(seen, buffer, scale):
    framework.train([*ROLLOUTS, f"buffer._target_={buffer}", "algo.total_steps=13"])
    first, second = (batch for _, batch in seen)
    assert first["state"].shape == (4, 2, 1)
    assert first["state"][:, 0, 0].tolist() == [10, 11, 12, 13]
    assert first["rewards"][:, 0, 0].tolist() == [0, scale, 2 * scale, 3 * scale]
    assert second["state"][:, 1, 0].tolist() == [13, 14, 15, 50]
    assert second["version"].unique().tolist() == [1]
    assert second["age"][:, 0, 0].tolist() == [3, 4, 5, 0]


def test_the_buffer_gets_rows_only_to_be_saved(monkeypatch):
    lengths, add = [], ReplayBuffer.add

    def note(self, data):
        lengths.append(len(data["state"]))
        add(self, data)

    monkeypatch.setattr(ReplayBuffer, "add", note)
    run = framework.train([*ROLLOUTS, "env.kwargs.length=99", "algo.total_steps=40"])
    assert lengths == [2, 3]  # a trial after the first step, and the last checkpoint
    assert rows(run)["state"].reshape(2, -1).tolist() == [[28, 29, 30]] * 2


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"age": torch.zeros(1)}, r"'age' as \(1,\), and the rollout needs \(2, 1\)"),
        ({}, "'age' as nothing"),
        ({"age": torch.zeros(2, 1), "more": torch.zeros(2)}, "'more' .* needs nothing"),
    ],
)
def test_extra_columns_that_change_are_refused(monkeypatch, late, message):
    def act(self, observation, state, explore):
        extras = late if observation["state"].max() > 11 else {"age": state["age"]}
        return torch.ones(len(state["age"]), self.spaces.actions.size), state, extras

    monkeypatch.setattr(CountingAgent, "act", act)
    with pytest.raises(FrameworkError, match=message):
        framework.train(ROLLOUTS)


def test_a_saved_rollout_with_other_columns_is_refused_with_a_way_out(monkeypatch):
    run = framework.train(ROLLOUTS)
    monkeypatch.setattr(CountingAgent, "act", lambda _, __, state, ___: (state["age"], state, {}))
    with pytest.raises(FrameworkError, match=r"saved rollout has .*buffer\.checkpoint=False"):
        framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=50"])


def on_device(step, device):
    """The host's copy of the observation is wrong, so that any use of it shows."""
    with torch.inference_mode():
        seen = {"state": torch.full((2, 1), float(step), device=device)}
        extras = {"value": torch.full((2,), step / 2, dtype=torch.bfloat16, device=device)}
    columns = {"state": np.zeros((2, 1), np.float32), "rewards": np.full((2, 1), step, np.float32)}
    return Rows(columns, {}, Decision(np.zeros((2, 1), np.float32), seen, extras))


def test_what_acting_put_on_the_device_never_returns_to_the_host():
    device = torch.device("meta")  # its tensors have no values that could be copied out
    rollout = Rollout(ReplayBuffer(3, 2), 3, device)
    for step in range(3):
        rollout.add(on_device(step, device))
    assert rollout.is_full
    assert {key: (t.device, t.shape) for key, t in rollout.take().items()} == {
        "state": (device, (3, 2, 1)),
        "value": (device, (3, 2)),
        "rewards": (device, (3, 2, 1)),
    }


def test_a_rollout_in_tensors_goes_on_from_its_buffer():
    buffer, device = ReplayBuffer(3, 2), torch.device("cpu")
    first, second = Rollout(buffer, 3, device), Rollout(buffer, 3, device)
    first._is_on_host = second._is_on_host = False  # the CPU stands in for an accelerator
    for step in range(2):
        first.add(on_device(step, device))
    first.write_to_buffer()
    second.read_from_buffer()
    for rollout in first, second:
        rollout.add(on_device(2, device))
    straight, resumed = first.take(), second.take()
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)
    assert straight["state"][:, 0, 0].tolist() == [0, 1, 2]
    assert straight["value"][:, 0].tolist() == [0, 0.5, 1]
