"""Games that fail at an illegal action, and a task with state that only a critic may see."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from framework import Agent, Transitions
from tests.runs import QUIET
from tests.simulators import Restorable

_LINE = spaces.Box(-1, 1, (1,))
_ACTIONS = {
    "one": (spaces.Discrete(5, start=1), [5]),
    "several": (spaces.MultiDiscrete([4, 2]), [4, 2]),
    "mixed": (spaces.Tuple([spaces.Discrete(3), _LINE]), [3]),
}


class Game(gym.Env):
    """Observes the time, and draws each step's mask. Its last one is empty, or not in `info`."""

    def __init__(self, where="info", actions="one", stuck_at=None):
        self.where, self.kind, self.stuck_at = where, actions, stuck_at
        self.action_space, self.counts = _ACTIONS[actions]
        self.observation_space = spaces.Box(0, 9, (1,))
        if where == "observation":
            masks = spaces.Tuple(map(spaces.MultiBinary, self.counts))
            self.observation_space = spaces.Dict(time=self.observation_space, legal=masks)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(False)

    def step(self, action):
        assert self.allows(action), f"{action} is illegal under {self.legal}"
        self.time += 1
        observation, info = self.observe(ended := self.time == 6)
        return observation, float(self.options(action)[0]), ended, False, info

    def options(self, action):
        return [action - 1] if self.kind == "one" else action[: len(self.counts)]

    def allows(self, action):
        return all(mask[i] for mask, i in zip(self.legal, self.options(action), strict=True))

    def observe(self, ended):
        rng, time = self.np_random, np.float32([self.time])
        self.legal = tuple(np.int8(rng.permutation(n) < n // 2) for n in self.counts)
        if ended or self.time == self.stuck_at:
            self.legal[-1][:] = 0
        if self.where == "observation":
            return {"time": time, "legal": self.legal}, {}
        return time, {} if ended else {"legal": self.legal[0] if self.kind == "one" else self.legal}


def games(num_envs, mode="next_step", where="info", actions="one", stuck_at=None):
    return gym.vector.SyncVectorEnv(
        [lambda: Game(where, actions, stuck_at)] * num_envs,
        autoreset_mode=AutoresetMode[mode.upper()],
    )


class TensorGames(Restorable):
    """The one legal action is the parity of the member plus the time."""

    checks_actions = True

    def __init__(self, num_envs, mode="same_step", stuck_at=None):
        super().__init__(num_envs, mode)
        self.stuck_at = stuck_at

    def legal(self):
        member, _, time = self.state.T[..., None]
        return ((member + time) % 2 == torch.arange(2)) & (time != (self.stuck_at or -1))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=options)[0], {"legal": self.legal()}

    def step(self, actions):
        is_ignored = self.flags.any(0) & (self.mode == "next_step")
        assert (self.legal()[self.members, actions] | is_ignored).all() or not self.checks_actions
        *results, info = super().step(actions)
        return *results, info | {"legal": self.legal()}


class FirstLegal(Agent):
    """Takes the first legal option after a random warm-up, and keeps its batches."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Agent.Settings):
        learning_starts: int = 20
        cheats: bool = False

    batches: ClassVar = []

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.learns_from = Transitions(
            batch_size=16, learning_starts=settings.learning_starts, random_start=True
        )

    def act(self, observation, state, explore):
        layout, legal = self.spaces.actions, observation["action_mask"] ^ self.settings.cheats
        choices = [mask.float().argmax(1, True) for mask in legal.split(layout.categories, 1)]
        return torch.cat([torch.zeros(len(legal), layout.n_continuous), *choices], 1), state, {}

    def update(self, batch):
        self.batches.append(batch)
        return {}, {}


FIRST_LEGAL = [
    *QUIET,
    *("algo._target_=tests.masked.FirstLegal", "algo.total_steps=40"),
    *("env.num_envs=3", "buffer.size=3000"),
]


def masked(factory="Game", **arguments):
    given = [f"env.make.{name}={value}" for name, value in arguments.items()]
    return [f"env.make._target_=tests.masked.{factory}", *given, "env.action_mask=legal"]


class Luck(gym.Env):
    """One step, which pays for matching a cue, and adds luck that no action changes."""

    action_space = _LINE
    observation_space = spaces.Dict(cue=_LINE, hidden=spaces.Dict(luck=_LINE))
    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.luck = np.float32(self.np_random.uniform(-1, 1, (2, 1)))
        return {"cue": self.cue, "hidden": {"luck": self.luck}}, {}

    def step(self, action):
        reward = 3 * self.luck[0] - (action[0] - self.cue[0] / 2) ** 2
        return {"cue": self.cue, "hidden": {"luck": self.luck}}, float(reward), True, False, {}

    def render(self):
        return np.full((16, 16, 3), 127 * (1 + self.cue), np.uint8)


def lucks(num_envs):
    return gym.vector.SyncVectorEnv([Luck] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


def lucky(factory="Luck"):
    return ["env=pendulum", f"env.make._target_=tests.masked.{factory}", "env.critic_keys=[hidden]"]
