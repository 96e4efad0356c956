"""Saves and restores a batched simulator, if each of its layers says what its state is."""

import copy
from typing import Any

from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import VectorWrapper

from framework.envs.batched.make import OwnRewards
from framework.state.stateful import has_state_dict

#: For the classes without a `state_dict` that we can restore, the attributes that hold their state.
_STATE_OF: dict[type, tuple[str, ...]] = {CartPoleVectorEnv: ("state", "steps", "prev_done")}
_STATELESS_WRAPPERS = (
    "gymnasium.wrappers.vector.vectorize_",
    "gymnasium.wrappers.vector.array_conversion",
    "gymnasium.wrappers.vector.jax_to_",
    "gymnasium.wrappers.vector.numpy_to_",
)


class SimulatorState:
    """
    Attributes:
        unsaved: The classes of the layers whose state is unknown. With any, nothing is restored.
    """

    def __init__(self, env: Any) -> None:
        layers = [env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        self._base = layers[-1]
        self._layers = [layer for layer in layers if not _is_stateless(layer)]
        self.unsaved = [
            type(layer).__name__
            for layer in self._layers
            if not (has_state_dict(layer) or type(layer) in _STATE_OF)
        ]

    def capture(self) -> dict[str, Any]:
        """A copy, which later steps leave as it is."""
        layers = [
            layer.state_dict()
            if has_state_dict(layer)
            else {name: getattr(layer, name) for name in _STATE_OF[type(layer)]}
            for layer in self._layers
        ]
        generator = getattr(self._base, "_np_random", None)
        return copy.deepcopy({"layers": layers, "np_random": generator})

    def load(self, state: dict[str, Any]) -> None:
        if state["np_random"] is not None:
            self._base._np_random = state["np_random"]
        for layer, saved in zip(self._layers, state["layers"], strict=True):
            if has_state_dict(layer):
                layer.load_state_dict(saved)
            else:
                vars(layer).update(saved)


def _is_stateless(layer: Any) -> bool:
    return isinstance(layer, OwnRewards) or type(layer).__module__.startswith(_STATELESS_WRAPPERS)
