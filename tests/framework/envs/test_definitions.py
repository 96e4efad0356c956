"""What a notebook defines in `__main__` reaches spawned workers, actors and ranks."""

import multiprocessing
import sys
import types

import gymnasium as gym
import pytest

import framework
from framework import ConfigError
from tests.runs import COUNTING, rows

CELL = """
import threading

import gymnasium as gym
from tests.toys import Counting, CountingAgent

BONUS = 100


class Mine(Counting):
    def observe(self):
        return super().observe() + BONUS


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Agent(CountingAgent):
    pass


LOCK = threading.Lock()


def locked():
    with LOCK:
        return Mine()
"""
MINE = [*COUNTING, "env.id=Mine-v0", "algo.total_steps=5"]
slow = pytest.mark.slow


@pytest.fixture
def notebook(monkeypatch):
    """A `__main__` without a file, in which workers are spawned, as they are on macOS."""
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(CELL, vars(main))
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield main
    multiprocessing.set_start_method(method, force=True)
    gym.registry.pop("Mine-v0")


@pytest.mark.parametrize(
    ("place", "by_name"),
    [
        ("env.sync_env=False", False),
        pytest.param("actors.count=1 env.id=__main__:Mine-v0", True, marks=slow),
        pytest.param("fabric.devices=2 algo.total_steps=10", False, marks=slow),
    ],
)
def test_an_environment_a_wrapper_and_an_agent_from_a_notebook(notebook, place, by_name):
    gym.register("Mine-v0", "__main__:Mine" if by_name else notebook.Mine)
    own = "env.wrappers=[{_target_:__main__.Doubled}]", "algo._target_=__main__.Agent"
    stored = rows(framework.train([*MINE, *own, *place.split()]))
    assert stored["state"][:3, 0].tolist() == [110, 111, 112]
    assert stored["rewards"][:3, 0].tolist() == [0, 2, 4]


def test_an_environment_that_cannot_be_pickled_is_named(notebook):
    gym.register("Mine-v0", notebook.locked)
    with pytest.raises(ConfigError, match=r"Mine-v0: cannot pickle .*lock.* in a module"):
        framework.train([*MINE, "env.sync_env=False"])
