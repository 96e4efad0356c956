"""An agent learns from the very frame stacks that it acted on."""

import pytest

import framework
from tests.runs import COUNTING
from tests.toys import CountingAgent


@pytest.mark.parametrize("source", ["transitions", "sequences", "rollouts"])
def test_stacks_are_oldest_first_and_an_episodes_first_frame_fills_them(seen, monkeypatch, source):
    acted_on, act = set(), CountingAgent.act

    def note(self, observation, state, explore):
        acted_on.add(tuple(observation["state"][0].tolist()))
        return act(self, observation, state, explore)

    monkeypatch.setattr(CountingAgent, "act", note)
    stacked = "env.frame_stack=3", "env.kwargs.length=3", "algo.length=2"
    framework.train([*COUNTING, *stacked, f"algo.source={source}", "algo.total_steps=8"])
    learnt_from = {tuple(s) for _, batch in seen for s in batch["state"].reshape(-1, 3).tolist()}
    assert {(10, 10, 10), (10, 10, 11), (10, 11, 12), (50, 50, 50)} <= learnt_from <= acted_on
