"""Batched simulators whose every number can be predicted, and agents that note what they get."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from framework import Agent, Rollouts, Transitions
from tests.runs import QUIET

MODES = ("next_step", "same_step", "disabled")
OBSERVATIONS, ACTIONS = gym.spaces.Box(0, 1e6, (3,)), gym.spaces.Discrete(2)


def length_of(member):
    return 1 + member * 3 % 7


class One(gym.Env):
    """Observes `[member, episode, time]`. Odd members terminate, and even ones are truncated."""

    observation_space, action_space = OBSERVATIONS, ACTIONS
    members = itertools.count()

    def __init__(self):
        self.member, self.episode = None, -1

    def reset(self, *, seed=None, options=None):
        self.member = next(self.members) if self.member is None else self.member
        self.episode, self.time = self.episode + 1, 0
        return np.float32([self.member, self.episode, 0]), {}

    def step(self, action):
        self.time += 1
        ended, is_odd = self.time == length_of(self.member), self.member % 2 == 1
        observation = np.float32([self.member, self.episode, self.time])
        info = {"time": self.time}
        return observation, self.time + action / 2, ended and is_odd, ended and not is_odd, info


def synchronous(num_envs, mode):
    """Gymnasium's own batch of `One`, which gives final observations as objects."""
    return gym.vector.SyncVectorEnv([One] * num_envs, autoreset_mode=AutoresetMode[mode.upper()])


class Foreign:
    """An array of another library, such as JAX, which only DLPack can read."""

    def __init__(self, tensor):
        self._tensor = tensor
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(torch.from_dlpack(array))


class Many(VectorEnv):
    """A batch of `One`. Each call returns the same arrays, which the next overwrites."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS
    alive: ClassVar = []

    def __init__(self, num_envs, mode="same_step", arrays="torch", final="final_obs", nan_at=None):
        self.num_envs, self.mode, self.final, self.nan_at = num_envs, mode, final, nan_at
        self.metadata = {"autoreset_mode": AutoresetMode[mode.upper()]}
        self.kind = {"torch": torch.Tensor, "numpy": np.ndarray, "foreign": Foreign}[arrays]
        self.members = torch.arange(num_envs)
        self.state, self.last = torch.zeros(num_envs, 3), torch.zeros(num_envs, 3)
        self.rewards, self.flags = torch.zeros(num_envs), torch.zeros(2, num_envs, dtype=torch.bool)

    def give(self, tensor):
        return {np.ndarray: torch.Tensor.numpy, Foreign: Foreign}.get(self.kind, lambda x: x)(
            tensor
        )

    def restart(self, mask):
        self.state[:, 1] += mask
        self.state[:, 2] *= ~mask

    def reset(self, *, seed=None, options=None):
        if options:
            assert self.mode == "disabled" and options["reset_mask"].any()
            self.restart(torch.from_numpy(options["reset_mask"]))
        else:
            self.state.zero_()[:, 0] = self.members
        self.flags.zero_()
        return self.give(self.state), {}

    def step(self, actions):
        assert isinstance(actions, self.kind)
        was_ended = self.flags.any(0) & (self.mode == "next_step")
        self.state[:, 2] += 1
        self.restart(was_ended)
        time, is_odd = self.state[:, 2], self.members % 2 == 1
        self.rewards.copy_(time + torch.from_dlpack(actions) / 2)  # also at a reset
        ended = time == length_of(self.members)
        self.flags.copy_(torch.stack([ended & is_odd, ended & ~is_odd]))
        info = {"time": self.give(time.clone())}
        if self.nan_at is not None:
            self.rewards[self.nan_at] /= self.state[self.nan_at, 2] != 3
        if self.mode == "same_step":
            self.last.copy_(self.state.where(ended[:, None], torch.nan))
            info |= {self.final: self.give(self.last)} if self.final else {}
            self.restart(ended)
        return *map(self.give, (self.state, self.rewards, *self.flags)), info


class Restorable(Many):
    def state_dict(self):
        return {"state": self.state, "flags": self.flags}

    def load_state_dict(self, state):
        self.state.copy_(state["state"])
        self.flags.copy_(state["flags"])


class Pushing(Restorable):
    """Its actions are unbounded, and it draws from `np_random`."""

    single_action_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    pushes: ClassVar = []

    def reset(self, *, seed=None, options=None):
        VectorEnv.reset(self, seed=seed)
        return super().reset(options=options)

    def step(self, actions):
        self.pushes.append(actions)
        return super().step(actions.sum(1) + self.np_random.random())


class Coloured(Pushing):
    """Its observation is the colour of an image."""

    single_observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def give(self, tensor):
        if tensor.ndim == 1:
            return tensor
        return tensor.nan_to_num().byte()[:, None, None].repeat(1, 16, 16, 1)


def only_one(num_envs, restorable=False, mode="same_step"):
    """As Isaac Lab, it allows one instance in the life of a process."""
    if Many.alive:
        raise RuntimeError("A simulation context exists already")
    Many.alive.append((Restorable if restorable else Many)(num_envs, mode))
    return Many.alive[0]


class Noting(Agent):
    """Acts by the time's parity, stores a count of the episode's rows, and keeps its batches."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Agent.Settings):
        rollout_steps: int = 0

    batches: ClassVar = []

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        steps = settings.rollout_steps
        self.learns_from = Rollouts(steps) if steps else Transitions(batch_size=2, replay_ratio=0.1)

    def initial_state(self, n_envs):
        return {"count": torch.zeros(n_envs, 1)}

    def act(self, observation, state, explore):
        count = {"count": state["count"] + 1}
        return observation["state"][:, -1:] % 2, count, count

    def update(self, batch):
        self.batches.append(batch)
        return {"loss": torch.zeros(())}, {}


NOTING = [*QUIET, "algo._target_=tests.simulators.Noting", "env.num_envs=5", "buffer.size=2000"]


def made_by(factory, **arguments):
    given = [f"env.make.{name}={value}" for name, value in arguments.items()]
    return [f"env.make._target_=tests.simulators.{factory}", *given]
