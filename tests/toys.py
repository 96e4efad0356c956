"""Environments and agents so simple that every number in a run can be predicted."""

import errno
import logging
import multiprocessing
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import framework
import sheeprl_buffers
from sheeprl_buffers.snapshot import writing


class Counting(gym.Env):
    """Observes 10, 11, 12, ... in its first episode, then 50, 51, ...; pays 1, 2, 3, ...

    With a list of lengths, the environments take them in the order that they first reset.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)
    started = 0

    def __init__(self, length=5, terminates=False, fault=None, fault_at=3):
        self.length, self.terminates = length, terminates
        self.fault, self.fault_at = fault, fault_at
        self.episode, self.t = -1, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if isinstance(self.length, list):
            self.length = self.length[Counting.started % len(self.length)]
            Counting.started += 1
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        observation, reward, ended = self.observe(), self.t, self.t == self.length
        fault = self.fault if self.t == self.fault_at else None
        if fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if fault == "old_gym":
            return observation, reward, ended, {}
        if fault == "child":
            child = multiprocessing.Process(target=int)
            child.start()
            child.join()
        if fault == "exit_with_helper":
            _fork_helper()
        if fault in ("exit", "exit_with_helper"):
            os._exit(7)
        observation = {"nan_state": [np.nan], "shape": [0, 0]}.get(fault, observation)
        reward = np.nan if fault == "nan_reward" else reward
        reward = np.array([reward]) if fault == "boxed_reward" else reward
        info = {"depth": self.t}
        return observation, reward, ended and self.terminates, ended and not self.terminates, info

    def observe(self):
        return np.array([10 + 40 * self.episode + self.t], np.float32)


def _fork_helper():
    """It holds this process's pipes open for as long as the file `helper` exists, or a minute."""
    (alive := Path("helper")).touch()
    if os.fork() == 0:
        deadline = time.monotonic() + 60
        while alive.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        alive.unlink(missing_ok=True)
        os._exit(0)


class Saveable(Counting):
    def state_dict(self):
        return {"episode": self.episode, "t": np.int64(self.t)}

    def load_state_dict(self, state):
        self.episode, self.t = state["episode"], state["t"]


class Unrepeatable(Counting):
    """No two of these give the same observations, whatever their seeds."""

    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class GlobalNoise(Counting):
    def observe(self):
        return np.float32([np.random.normal() + random.random() + torch.rand(())])


class Layout(Counting):
    """Draws its task once, in the constructor and at the seeded reset, and shows it only later."""

    def __init__(self):
        super().__init__(length=40)
        self.task = np.random.random()

    def reset(self, seed=None, options=None):
        result = super().reset(seed=seed)
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
            self.task += self.np_random.random()
        return result

    def observe(self):
        return np.float32([self.task * (self.t == 12)])


class Paying(Saveable):
    """`pay` has the reward of each step of an episode, by its number."""

    def __init__(self, pay):
        super().__init__()
        self.pay = pay

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay.get(self.t, 0), *rest


class Recall(gym.Env):
    """Each step pays 1 for naming the side that is shown: 8 at best, and 4 by chance."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, observe="vector", continuous=False, size=16, offset=0.0, render_mode=None):
        self.kind, self.size, self.offset, self.render_mode = observe, size, offset, render_mode
        parts = {
            "vector": spaces.Box(-np.inf, np.inf, (2,)),
            "image": spaces.Box(0, 255, (size, size, 3), np.uint8),
        }
        self.observation_space = parts.get(observe) or spaces.Dict(parts)
        self.action_space = spaces.Box(2, 6, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        named = action if isinstance(self.action_space, spaces.Discrete) else action[0] > 4
        reward, self.t = float(named == self.side), self.t + 1
        return self.show(), reward, self.t == 8, False, {}

    def show(self):
        self.side = int(self.np_random.integers(2))
        vector = np.eye(2, dtype=np.float32)[self.side] + np.float32(self.offset)
        parts = {"vector": vector, "image": self.render()}
        return parts.get(self.kind, parts)

    def render(self):
        image, half = np.zeros((self.size, self.size, 3), np.uint8), self.size // 2
        image[:, self.side * half : (self.side + 1) * half] = 255, 128, 0
        return image


AWKWARD_SPACES = {
    "discrete": spaces.Discrete(3, start=-5),
    "box": spaces.Box(np.float32([[0.1, -3]]), np.float32([[0.3, 7]])),
    "box64": spaces.Box(0.1, 0.7, (), np.float64),
    "half_open": spaces.Box(0, np.inf, (2,)),
    "all_integers": spaces.Box(-np.inf, np.inf, (1,), np.int64),
    "integers": spaces.Box(-2, 9, (2,), np.int16),
    "multi_discrete": spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[1, 0], [-1, 4]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]),
    "dict": spaces.Dict(
        rewards=spaces.Box(0, 5, (1,)),
        mask=spaces.MultiBinary(2),
        nested=spaces.Dict(a=spaces.Discrete(4, start=1)),
    ),
}


class Echo(gym.Env):
    """Observes its last action, in any space."""

    def __init__(self, space):
        self.observation_space = self.action_space = AWKWARD_SPACES[space]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space.seed(0)
        return self.action_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return action, 0.0, False, False, {}


for cls in (Counting, Saveable, Unrepeatable, GlobalNoise, Layout, Paying, Recall):
    gym.register(f"{cls.__name__}-v0", cls)
gym.register("Echo-v0", Echo, max_episode_steps=6)


class CountingAgent(framework.Agent):
    """Counts its updates in a weight, and keeps its batches in `seen` for the test to read."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(framework.Agent.Settings):
        source: str = "transitions"
        replay_ratio: float = 1.0
        learning_starts: int = 0
        length: int = 3
        nan_at: int = -1
        nan_weight_at: int = -1

    seen: ClassVar[list] = []

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        replay = {
            "batch_size": 16,
            "replay_ratio": settings.replay_ratio,
            "learning_starts": settings.learning_starts,
        }
        self.learns_from = {
            "transitions": framework.Transitions(**replay, gamma=0.9),
            "sequences": framework.Sequences(**replay, length=settings.length),
            "rollouts": framework.Rollouts(settings.length),
        }[settings.source]
        self.register_buffer("updates", torch.zeros(()))

    def initial_state(self, n_envs):
        return {"age": torch.zeros(n_envs, 1)}

    def act(self, observation, state, explore):
        age = state["age"]
        extras = {"age": age, "version": self.updates.expand_as(age).clone()}
        return torch.ones(len(age), self.spaces.actions.size), {"age": age + 1}, extras

    def update(self, batch):
        self.seen.append((round(self.progress * self.settings.total_steps), batch))
        self.updates += 1
        loss = torch.tensor(np.nan if self.updates == self.settings.nan_at else 1.0)
        if self.updates == self.settings.nan_weight_at:
            self.updates.fill_(np.nan)
        return {"loss/toy": loss}, {}


class FailingDiskAgent(CountingAgent):
    """Rank 1's disk fails with the errno `fault` as it writes the rows of step 20."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(CountingAgent.Settings):
        fault: str = "EIO"

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        write = writing.write_manifest

        def write_or_fail(path, content):
            if path.match("*step_20/buffer_1"):
                number = getattr(errno, settings.fault)
                raise OSError(number, os.strerror(number))
            write(path, content)

        writing.write_manifest = write_or_fail


class RankAgent(CountingAgent):
    """On rank `r`, its metric and the gradient of its weight are `r + 1`. `length=1` warns."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.optimizer = torch.optim.SGD([self.weight], lr=1)

    def update(self, batch):
        self.updates += 1
        if self.ranks.index == 1 and self.updates == self.settings.nan_at:
            raise ValueError("only on this rank")
        if self.ranks.index == 1 and self.updates == 2 and self.settings.length == 1:
            logging.getLogger("framework.toys").warning("Only here.")
        self.optimize(self.optimizer, self.weight * (self.ranks.index + 1))
        return {"loss/rank": torch.tensor(self.ranks.index + 1.0)}, {}


class ModalAgent(CountingAgent):
    """Has a layer that must train only in updates and, with length=1, one that must never train."""

    class Frozen(torch.nn.Module):
        def train(self, mode=True):
            return super().train(False)

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.layers = torch.nn.ModuleList([torch.nn.Dropout()])
        if settings.length == 1:
            self.layers.append(self.Frozen())

    def act(self, observation, state, explore):
        assert not any(module.training for module in self.modules())
        return super().act(observation, state, explore)

    def update(self, batch):
        return {"training": torch.tensor(float(sum(m.training for m in self.layers)))}, {}


class TaggedBuffer(sheeprl_buffers.ReplayBuffer):
    """A user's own class, with an option of its own."""

    def __init__(self, *args, tag: int = 0, **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag


def double(reward):
    return 2 * reward


def add_bonus(env, bonus):
    """A wrapper that is a function, and so not to be trusted in a checkpoint."""
    return gym.wrappers.TransformReward(env, lambda reward: reward + bonus)


def signal_at(monkeypatch, step, *numbers):
    """Make the run send itself signals once it reaches `step`."""
    from framework.collect.collector import Collector

    advance, pending = Collector.advance, list(numbers or [signal.SIGTERM])

    def advance_and_signal(self):
        episodes = advance(self)
        while pending and self.step >= step:
            signal.raise_signal(pending.pop(0))
        return episodes

    monkeypatch.setattr(Collector, "advance", advance_and_signal)
