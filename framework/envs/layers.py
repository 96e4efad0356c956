"""The state of an environment and its wrappers, which are its layers."""

import copy
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from operator import attrgetter
from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from framework.envs.attributes import Attributes
from framework.envs.wrappers import STATE_OF_WRAPPERS, Env
from framework.state.randomness import PrivateGlobals, derive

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


class Layers:
    """The state that an environment and its wrappers give away."""

    def __init__(self, env: Env, private: PrivateGlobals, seed: int) -> None:
        self._base = env.unwrapped
        self._layers: list[Any] = list(_unwrap(env))
        self._readers = {
            f"{i}:{type(layer).__name__}": _reader(layer) for i, layer in enumerate(self._layers)
        }
        self._emulator = getattr(self._base, "ale", None)  # Atari keeps its own generator
        #: Whether `load` alone restores everything.
        self.complete = all(_has_state(layer) or type(layer) in _KNOWN for layer in self._layers)
        #: The global generators of these layers. Gymnasium's own layers never draw from any.
        self.globals = None if all(map(_is_from_gymnasium, self._layers)) else private
        #: Nor do they keep anything from one episode to the next that `_KNOWN` does not list.
        self.attributes: Attributes | None = None
        if self.globals:
            seed_spaces(env, seed)
            self.attributes = Attributes(self._layers, list(filter(_has_state, self._layers)))

    def capture(self) -> dict[str, Any]:
        state = {
            "layers": {key: read() for key, read in self._readers.items()},
            "generator": _generator_of(self._base).state,
        }
        if self.globals:
            state["globals"] = self.globals.state_dict()
        if self._emulator is not None:
            state["emulator"] = self._emulator.cloneState(include_rng=True).serialize()
        if self.attributes:
            state["attributes"] = self.attributes.record()
        return state

    def load(self, state: dict[str, Any]) -> list[str]:
        """Returns the attributes that still differ."""
        for key, layer in zip(self._readers, self._layers, strict=True):
            saved = copy.deepcopy(state["layers"].get(key))
            if saved is not None and _has_state(layer):
                layer.load_state_dict(saved)
            elif saved:
                for name, value in saved.items():
                    *path, last = name.split(".")
                    setattr(reduce(getattr, path, layer), last, value)
        _generator_of(self._base).state = state["generator"]
        if self.globals and "globals" in state:
            self.globals.load_state_dict(state["globals"])
        if not (self.attributes and "attributes" in state):
            return []
        self.attributes.put_back(state["attributes"])
        return self.attributes.differences(state["attributes"], plain_only=self.complete)

    def rewind(self, state: dict[str, Any]) -> None:
        """Load a state from just before a reset, the only moment when an emulator's is whole."""
        self.load(state)
        if self._emulator is not None:
            self._emulator.restoreState(type(self._emulator.cloneState())(state["emulator"]))


def seed_spaces(env: Env, seed: int) -> None:
    """Gymnasium seeds no space, and all environments of a class may share one."""
    names = "action_space", "observation_space"
    for i, (layer, name) in enumerate(product(_unwrap(env), names)):
        space = getattr(layer, name)
        if is_shared := space is getattr(type(layer), name, None):
            setattr(layer, name, space := copy.deepcopy(space))
        if is_shared or space._np_random is None:
            space.seed(derive(seed, "spaces", i))


def _reader(layer: Any) -> Callable[[], Any]:
    if _has_state(layer):
        return lambda: copy.deepcopy(layer.state_dict())
    if getters := {name: attrgetter(name) for name in _KNOWN.get(type(layer), ())}:
        return lambda: {name: copy.copy(get(layer)) for name, get in getters.items()}
    return lambda: None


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
