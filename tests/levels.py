"""Environments with a level that a callback raises, and the callbacks that tests use."""

import os

import gymnasium as gym
import numpy as np

from tests.simulators import Restorable


class Levelled(gym.Env):
    """Each step adds the level to what it shows, so a change in mid-episode leaves its mark."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (2,)), gym.spaces.Discrete(2)

    def __init__(self, level=1, length=7, success_key=None):
        self.level, self.length, self.success_key = level, length, success_key
        self.episodes = 0

    def level_up(self, by=1):
        self.level += by
        return self.level

    def process(self):
        return os.getpid()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.total, self.episodes = 0, self.level, self.episodes + 1
        return self.observe(), {}

    def step(self, action):
        self.time, self.total = self.time + 1, self.total + self.level
        ended = self.time == self.length
        info = {self.success_key: ended} if self.success_key and self.episodes % 4 == 1 else {}
        return self.observe(), float(self.level), ended, False, info

    def observe(self):
        return np.float32([self.total, self.np_random.random()])


class SavedLevels(Levelled):
    """Its `state_dict` forgets the level, as one written before the curriculum would."""

    def state_dict(self):
        return {"time": self.time, "total": self.total}

    def load_state_dict(self, state):
        vars(self).update(state)


class ManyLevels(Restorable):
    """Pays the level. Each third member succeeds."""

    def __init__(self, num_envs, level=1, mode="same_step"):
        super().__init__(num_envs, mode)
        self.level = level

    def step(self, actions):
        observation, rewards, terminated, truncated, info = super().step(actions)
        info |= {"is_success": "no number", "success": self.members % 3 == 0}
        return observation, 0 * rewards + self.level, terminated, truncated, info


class Raising:
    """At each line, raises an attribute, or calls `level_up` if there is none."""

    def __init__(self, attribute=None):
        self.attribute, self.lines = attribute, 0

    def on_log(self, run, metrics):
        self.lines += 1
        if not self.attribute:
            run.envs.call("level_up", by=self.lines + run.rank)
        elif self.lines % 2:
            run.envs.set_attr(self.attribute, self.lines + 1 + run.rank)
        level = run.envs.get_attr(self.attribute or "level")
        run.log({"lines": self.lines, "level": sum(level), "drawn": np.random.random()})

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


class StopFrom:
    def __init__(self, step, rank=0):
        self.step, self.rank = step, rank

    def on_log(self, run, metrics):
        if run.step >= self.step and run.rank == self.rank:
            run.stop()


def stop_from(step):
    return StopFrom(step)


class Recording:
    """Notes each hook and its step, and draws a number in those where that must not count."""

    def __init__(self):
        self.calls, self.evaluations = [], 0

    def on_train_start(self, run):
        self.calls.append(("start", run.step))
        np.random.random()

    def on_log(self, run, metrics):
        self.calls.append(("log", run.step, metrics["updates"]))
        metrics.clear()

    def on_evaluation(self, run, metrics):
        self.calls.append(("evaluation", run.step, metrics.pop("eval/return")))
        self.evaluations += 1
        run.log({"evaluations": self.evaluations})

    def on_checkpoint_saved(self, run, path):
        self.calls.append(("saved", path.name, (path / "checkpoint.json").exists()))
        np.random.random()

    def on_train_end(self, run):
        self.calls.append(("end", run.step))

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]
