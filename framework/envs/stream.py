"""One environment as an endless stream of rows, which can be saved and resumed.

Layers (the environment and its wrappers) that have `state_dict` and `load_state_dict` are loaded.
If any layer has neither, the open episode is replayed from the random state before its reset, and
a digest of all that the environment returned shows whether it came out the same.
"""

import copy
import math
import struct
from collections.abc import Iterator
from contextlib import nullcontext
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import xxhash
from gymnasium import wrappers
from numpy.typing import NDArray

from framework.config.schema import EnvConfig
from framework.envs.make import make_env
from framework.envs.observations import Arrays
from framework.envs.wrappers import LIFE_LOST, STATE_OF_WRAPPERS, Env, as_number
from framework.randomness import PrivateGlobals
from framework.spaces import Spaces

_MOMENTS = ("mean", "var", "count")
# Wrappers that we know, with the attributes that hold their state.
_KNOWN: dict[type, tuple[str, ...]] = {
    wrappers.TimeLimit: ("_elapsed_steps",),
    wrappers.OrderEnforcing: ("_has_reset",),
    wrappers.NormalizeObservation: tuple(f"obs_rms.{name}" for name in _MOMENTS),
    wrappers.NormalizeReward: (*(f"return_rms.{name}" for name in _MOMENTS), "discounted_reward"),
    wrappers.AddRenderObservation: (),
    wrappers.ClipAction: (),
    wrappers.ClipReward: (),
    wrappers.FilterObservation: (),
    wrappers.FlattenObservation: (),
    wrappers.RescaleAction: (),
    wrappers.RescaleObservation: (),
    **STATE_OF_WRAPPERS,
}


class Step(NamedTuple):
    observation: Arrays
    reward: float
    is_first: bool
    terminated: bool
    truncated: bool
    metrics: dict[str, float]  # of the episode that this step ends, if it does


class Restored(NamedTuple):
    exact: bool
    how: str  # the method that worked, or the reason why none did


class Stream:
    """Resets on the step after an episode's end, so that each step yields exactly one row."""

    def __init__(self, config: EnvConfig, seed: int, replay_limit: int) -> None:
        with (private := PrivateGlobals(seed)):
            self.env = make_env(config)
        self.spaces = Spaces(self.env.observation_space, self.env.action_space, config)
        self._layers = _Layers(self.env, private)
        self._globals = self._layers.globals or nullcontext()
        self._info_keys, self._replay_limit = config.info_keys, replay_limit
        self._seed: int | None = seed  # for the next reset
        self._ended = True
        self._length = 0
        self._next_life: Arrays | None = None  # opens the next episode, while the game goes on
        # All that replays the open episode:
        self._start: dict[str, Any] | None = None  # None in the first, which the seed decides
        self._actions = bytearray()
        self._digest: int | None = None  # None while there is no episode to replay

    def step(self, action: NDArray[np.float32]) -> Step:
        """Take `action`, or ignore it and reset if the last row ended an episode."""
        if self._ended:
            return self._reset()
        if self._next_life is not None:
            observation, self._next_life = self._next_life, None
            return Step(observation, 0.0, True, False, False, {})
        decoded = self.spaces.actions.decode(action)
        with self._globals:
            raw, reward, terminated, truncated, info = self.env.step(decoded)
        reward, self._ended = as_number(reward, "reward"), bool(terminated or truncated)
        self._length += 1
        metrics = self._episode_metrics(info) if self._ended else {}
        observation = self.spaces.preprocess(raw)
        if info.get(LIFE_LOST) and not self._ended:
            terminated, self._next_life = True, observation
        step = Step(observation, reward, False, bool(terminated), bool(truncated), metrics)
        if not self._layers.complete and self._length <= self._replay_limit:
            self._actions += action.tobytes()
            self._digest = _digest(step, self._digest or 0)
        return step

    def state_dict(self) -> dict[str, Any]:
        if self._seed is not None:  # not yet reset, so there is nothing to save
            return {}
        actions = np.frombuffer(bytes(self._actions), np.float32)
        can_replay = (
            self._digest is not None and len(actions) >= self._length * self.spaces.actions.size
        )
        return {
            "method": "state_dict" if self._layers.complete else "replay" if can_replay else "none",
            "now": self._layers.capture(),
            "ended": self._ended,
            "length": self._length,
            "next_life": self._next_life,
            "start": self._start,
            "actions": actions,
            "digest": self._digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> Restored:
        """For a new stream with the same seed. If not exact, the next step starts an episode."""
        if not state:
            return Restored(True, "to their start")
        if self._layers.complete or state["digest"] is None:
            self._reset()  # much of an environment exists only after a reset
            self._layers.load(state["now"])
            self._ended, self._length, self._digest = state["ended"], state["length"], None
            self._next_life = state.get("next_life")
            return Restored(True, "from their state_dict")
        failure = self._replay(state)
        self._layers.load(state["now"])
        self._next_life = None if failure else state.get("next_life")
        if failure is None:
            return Restored(True, "by replaying their open episodes")
        self._ended, self._digest = True, None
        return Restored(False, f"{failure}. Giving them state_dict and load_state_dict avoids this")

    def close(self) -> None:
        self.env.close()

    def _reset(self) -> Step:
        if not self._layers.complete:
            # Before the first reset, a `state_dict` may have nothing to read yet.
            self._start = self._layers.capture() if self._seed is None else None
        with self._globals:
            raw, _ = self.env.reset(seed=self._seed)
        self._seed, self._ended, self._length = None, False, 0
        step = Step(self.spaces.preprocess(raw), 0.0, True, False, False, {})
        self._actions, self._digest = bytearray(), _digest(step, 0)
        return step

    def _replay(self, state: dict[str, Any]) -> str | None:
        """Play the saved episode again. Returns what went wrong, if anything."""
        actions = state["actions"].reshape(-1, self.spaces.actions.size)
        self._reset()
        if len(actions) < state["length"]:
            return "an episode was longer than checkpoint.replay_limit"
        if state["start"] is not None:
            self._layers.rewind(state["start"])
            self._reset()
        limit, self._replay_limit = self._replay_limit, len(actions)
        for action in actions:
            self._next_life = None  # its row takes no action
            if not self._ended:
                self.step(action)
        self._replay_limit = limit
        if self._digest != state["digest"]:
            return "the same random state and actions gave another episode"
        return None

    def _episode_metrics(self, info: dict[str, Any]) -> dict[str, float]:
        score = self.env.get_wrapper_attr("episode_score")
        metrics = {"episode/return": score, "episode/length": float(self._length)}
        for key in self._info_keys:
            if key in info and math.isfinite(value := as_number(info[key], f"info['{key}']")):
                metrics[f"info/{key}"] = value
        return metrics


class _Layers:
    """The state that an environment and its wrappers give away."""

    def __init__(self, env: Env, private: PrivateGlobals) -> None:
        self._base = env.unwrapped
        self._layers: list[Any] = list(_unwrap(env))
        self._emulator = getattr(self._base, "ale", None)  # Atari keeps its own generator
        #: Whether `load` alone restores everything.
        self.complete = all(_has_state(layer) or type(layer) in _KNOWN for layer in self._layers)
        #: The global generators of these layers. Gymnasium's own layers never draw from any.
        self.globals = None if all(map(_is_from_gymnasium, self._layers)) else private

    def capture(self) -> dict[str, Any]:
        state = {
            "layers": {
                f"{i}:{type(layer).__name__}": _capture(layer)
                for i, layer in enumerate(self._layers)
            },
            "generator": _generator_of(self._base).state,
        }
        if self.globals:
            state["globals"] = self.globals.state_dict()
        if self._emulator is not None:
            state["emulator"] = self._emulator.cloneState(include_rng=True).serialize()
        return state

    def load(self, state: dict[str, Any]) -> None:
        for i, layer in enumerate(self._layers):
            saved = copy.deepcopy(state["layers"].get(f"{i}:{type(layer).__name__}"))
            if saved is not None and _has_state(layer):
                layer.load_state_dict(saved)
            elif saved:
                for name, value in saved.items():
                    *path, last = name.split(".")
                    setattr(reduce(getattr, path, layer), last, value)
        _generator_of(self._base).state = state["generator"]
        if self.globals and "globals" in state:
            self.globals.load_state_dict(state["globals"])

    def rewind(self, state: dict[str, Any]) -> None:
        """Load a state from just before a reset, the only moment when an emulator's is whole."""
        self.load(state)
        if self._emulator is not None:
            self._emulator.restoreState(type(self._emulator.cloneState())(state["emulator"]))


def _capture(layer: Any) -> Any:
    if _has_state(layer):
        return copy.deepcopy(layer.state_dict())
    return {
        name: copy.copy(attrgetter(name)(layer)) for name in _KNOWN.get(type(layer), ())
    } or None


def _generator_of(env: Env) -> Any:
    # Older environments replace `np_random` with a `RandomState`.
    generator: Any = env.np_random
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def _is_from_gymnasium(layer: Any) -> bool:
    runs_users_code = type(layer).__name__.startswith("Transform")
    package = type(layer).__module__.partition(".")[0]
    return package in ("gymnasium", "ale_py", "framework") and not runs_users_code


def _has_state(layer: Any) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")


def _unwrap(env: Env) -> Iterator[Env]:
    """The environment, then its wrappers from the inside out."""
    if isinstance(env, gym.Wrapper):
        yield from _unwrap(env.env)
    yield env


def _digest(step: Step, so_far: int) -> int:
    ends = struct.pack("d??", step.reward, step.terminated, step.truncated)
    digest = xxhash.xxh3_64(ends, seed=so_far)
    for array in step.observation.values():
        digest.update(array.data)
    return digest.intdigest()
