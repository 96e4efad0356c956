"""An environment's spaces as an agent sees them, and as a checkpoint stores them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from framework.config.schema import EnvConfig
from framework.errors import ConfigError
from framework.spaces.actions import Actions, with_bounds
from framework.spaces.masks import ActionMask
from framework.spaces.observations import MASK, Observations


class Spaces:
    """What an agent builds its networks for.

    Attributes:
        observations: Each key's shape: `(features,)` for float32 vectors, and
            `(height, width, channels)` for uint8 images. Stacked frames share the last axis.
        critic_observations: The same for `env.critic_keys`, which only batches have.
        actions: The layout of the flat action vector.
        action_mask: None, unless `env.action_mask` is set. Then `act` and batches get the column
            `action_mask`, bool `[..., sum(actions.categories)]`, and no choice is all false.
    """

    def __init__(
        self, observation_space: gym.Space[Any], action_space: gym.Space[Any], config: EnvConfig
    ) -> None:
        if config.action_bounds:
            action_space = with_bounds(action_space, *config.action_bounds)
        self.observation_space, self.action_space = observation_space, action_space
        self.frame_stack = config.frame_stack
        self.preprocess = Observations(observation_space, config)
        self.actions = Actions(action_space)
        self.action_mask = _action_mask(observation_space, self.actions, config)
        shapes, of_critic = self.preprocess.shapes, self.preprocess.critic_keys
        stacked = {key: (*s[:-1], s[-1] * config.frame_stack) for key, s in shapes.items()}
        self.observations = {key: stacked[key] for key in stacked if key not in of_critic}
        self.critic_observations = {key: stacked[key] for key in of_critic}
        #: The shape and type of all that a row holds of an observation, with frames not stacked.
        self.columns: dict[str, tuple[tuple[int, ...], type[np.generic]]] = {
            key: (shape, np.uint8 if len(shape) == 3 else np.float32)
            for key, shape in shapes.items()
        }
        if self.action_mask:
            self.columns[MASK] = (self.action_mask.size,), np.bool_

    def state_dict(self) -> dict[str, Any]:
        """Both spaces as plain data."""
        return {
            "observations": _describe(self.observation_space),
            "actions": _describe(self.action_space),
        }

    @staticmethod
    def from_state_dict(state: dict[str, Any], config: EnvConfig) -> "Spaces":
        """Rebuild what `state_dict` gave, with no environment."""
        return Spaces(rebuild_space(state["observations"]), rebuild_space(state["actions"]), config)

    def describe_observations(self) -> str:
        """Each key with its shape, for messages."""
        actor, critic = (
            ", ".join(f"{key} {list(shape)}" for key, shape in shapes.items())
            for shapes in (self.observations, self.critic_observations)
        )
        return f"{actor}, and for the critic {critic}" if critic else actor

    def __str__(self) -> str:
        """All that decides whether weights made for one also work for another."""
        masked = ", masked" if self.action_mask else ""
        return f"observations {self.describe_observations()}; actions {self.actions}{masked}"


def _action_mask(space: gym.Space[Any], actions: Actions, config: EnvConfig) -> ActionMask | None:
    if not config.action_mask:
        return None
    if config.action_repeat > 1:
        raise ConfigError(
            "'env.action_mask' cannot go with env.action_repeat, as an action may no longer be "
            "legal when it is repeated. Repeat it in a wrapper that knows the rules."
        )
    return ActionMask(config.action_mask, space, actions)


_ARGUMENTS: dict[type[gym.Space[Any]], tuple[str, ...]] = {
    spaces.Box: ("low", "high", "dtype"),
    spaces.Discrete: ("n", "start", "dtype"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Dict: ("spaces",),
    spaces.Tuple: ("spaces",),
    spaces.OneOf: ("spaces",),
    spaces.Text: ("max_length", "min_length", "character_list"),
}


def _describe(value: Any) -> Any:
    """A space as plain data, so that a policy loads without its environment."""
    if isinstance(value, gym.Space):
        for cls, names in _ARGUMENTS.items():
            if isinstance(value, cls):
                arguments = {name: _describe(getattr(value, name)) for name in names}
                return {"kind": cls.__name__, "arguments": arguments}
        return {"kind": None, "arguments": {}}
    if isinstance(value, dict):
        return [(key, _describe(item)) for key, item in value.items()]  # the order matters
    if isinstance(value, tuple):
        return tuple(_describe(item) for item in value)
    return value.name if isinstance(value, np.dtype) else value


def rebuild_space(description: dict[str, Any]) -> gym.Space[Any]:
    cls: Any = {cls.__name__: cls for cls in _ARGUMENTS}.get(description["kind"], gym.Space)
    arguments = dict(description["arguments"])
    if cls is spaces.Dict:
        return spaces.Dict([(key, rebuild_space(item)) for key, item in arguments["spaces"]])
    if "spaces" in arguments:
        return cls([rebuild_space(item) for item in arguments["spaces"]])
    if cls is spaces.Text:
        arguments["charset"] = "".join(arguments.pop("character_list"))
    return cls(**arguments)
