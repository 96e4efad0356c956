"""Captures and loads the state of an environment and its wrappers, which are its *layers*.

A layer's state comes from its `state_dict`, or from the attributes that we know a wrapper to have.
If the user wrote any layer, `attributes` also records everything else that the layers can reach.
"""

import copy
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from operator import attrgetter
from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from framework.envs.restore.attributes import AttributeRecorder
from framework.envs.restore.user_code import KNOWN_PACKAGES, package_of
from framework.envs.wrappers import STATE_OF_WRAPPERS, Env
from framework.state.randomness import PrivateGlobals, derive
from framework.state.stateful import has_state_dict

_MOMENTS = ("mean", "var", "count")
# The attributes that hold all the state of each.
_STATE_OF_KNOWN_WRAPPERS: dict[type, tuple[str, ...]] = {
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


class LayerState:
    """Reads and writes the state of one environment's layers.

    Attributes:
        needs_replay: Whether some layer declares no state, so that `load` cannot restore it all.
        globals: The global generators that the user's layers draw from. It is None if all layers
            are Gymnasium's or ours, as those never draw from any.
        attributes: The recorder of undeclared state. It is None in the same case, as those layers
            keep nothing between episodes that is not listed here.
    """

    def __init__(self, env: Env, private: PrivateGlobals, seed: int) -> None:
        self._base = env.unwrapped
        self._layers: list[Any] = list(_unwrap(env))
        self._readers = {
            f"{i}:{type(layer).__name__}": _reader(layer) for i, layer in enumerate(self._layers)
        }
        self._emulator = getattr(self._base, "ale", None)  # Atari keeps its own generator
        self.needs_replay = not all(
            has_state_dict(layer) or type(layer) in _STATE_OF_KNOWN_WRAPPERS
            for layer in self._layers
        )
        self.globals = None if all(map(_hides_no_state, self._layers)) else private
        self.attributes: AttributeRecorder | None = None
        if self.globals:
            seed_spaces(env, seed)
            self.attributes = AttributeRecorder(
                self._layers, list(filter(has_state_dict, self._layers))
            )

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
        """Load what `capture` gave, and return the attributes that still differ from it."""
        for key, layer in zip(self._readers, self._layers, strict=True):
            saved = copy.deepcopy(state["layers"].get(key))
            if saved is not None and has_state_dict(layer):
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
        self.attributes.restore(state["attributes"])
        return self.attributes.differences(state["attributes"], plain_only=not self.needs_replay)

    def load_before_reset(self, state: dict[str, Any]) -> None:
        """Load a state from just before a reset, the only moment when an emulator's is whole."""
        self.load(state)
        if self._emulator is not None:
            self._emulator.restoreState(type(self._emulator.cloneState())(state["emulator"]))


def seed_spaces(env: Env, seed: int) -> None:
    """Give each layer seeded spaces. Gymnasium seeds none, and a class may share one among all."""
    names = "action_space", "observation_space"
    for i, (layer, name) in enumerate(product(_unwrap(env), names)):
        space = getattr(layer, name)
        if is_shared := space is getattr(type(layer), name, None):
            setattr(layer, name, space := copy.deepcopy(space))
        if is_shared or space._np_random is None:
            space.seed(derive(seed, "spaces", i))


def _reader(layer: Any) -> Callable[[], Any]:
    if has_state_dict(layer):
        return lambda: copy.deepcopy(layer.state_dict())
    if getters := {
        name: attrgetter(name) for name in _STATE_OF_KNOWN_WRAPPERS.get(type(layer), ())
    }:
        return lambda: {name: copy.copy(get(layer)) for name, get in getters.items()}
    return lambda: None


def _generator_of(env: Env) -> Any:
    # Older environments replace `np_random` with a `RandomState`.
    generator: Any = env.np_random
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def _hides_no_state(layer: Any) -> bool:
    runs_users_code = type(layer).__name__.startswith("Transform")
    return package_of(type(layer)) in KNOWN_PACKAGES and not runs_users_code


def _unwrap(env: Env) -> Iterator[Env]:
    """The environment, then its wrappers from the inside out."""
    if isinstance(env, gym.Wrapper):
        yield from _unwrap(env.env)
    yield env
