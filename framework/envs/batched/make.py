"""Builds a batched simulator from its config, with its wrappers."""

import inspect
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from framework.config.schema import EnvConfig
from framework.config.targets import instantiate, locate, parameters
from framework.envs.given import find_factory
from framework.envs.make import creator_arguments, find_spec, load_creator
from framework.errors import ConfigError

_INTERFACE = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


def is_batched(config: EnvConfig) -> bool:
    """Whether the config asks for a batched simulator, or names a factory that takes `num_envs`."""
    if config.vector or not config.make:
        return config.vector
    return "num_envs" in config.make or "num_envs" in parameters(find_factory(config))[0]


class OwnRewards(VectorWrapper):
    """Keeps the simulator's latest rewards, beneath any wrapper that clips or rescales them."""

    rewards: Any = None

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.rewards = torch.as_tensor(result[1]).clone()
        return result


def make_simulator(config: EnvConfig, seed: int, device: torch.device, render: bool) -> Any:
    """Ask for a simulator of `config.num_envs` members, without its wrappers.

    A factory that names `seed`, `device` or `max_episode_steps` among its parameters gets ours.
    """
    _refuse_unbatched_keys(config)
    spec = find_spec(config)
    if not (entry_point := spec.entry_point if config.make else spec.vector_entry_point):
        raise ConfigError(
            f"'env.vector': {config.id} has no batched simulator of its own. With "
            "env.vector=False, env.num_envs plain ones are stepped, in processes of their own if "
            "env.sync_env=False. env.make takes a factory of a batched one."
        )
    creator = load_creator(entry_point)
    named, takes_more = parameters(creator)
    takes_limit = "max_episode_steps" in named or (takes_more and not config.make)
    if config.max_episode_steps and not takes_limit:
        raise ConfigError(
            f"'env.max_episode_steps': a batched simulator keeps its own time limit, and "
            f"{config.id} has no parameter of that name."
        )
    offered = {"seed": seed, "device": str(device)}
    ours: dict[str, Any] = {name: value for name, value in offered.items() if name in named}
    if limit := config.max_episode_steps or spec.max_episode_steps:
        ours["max_episode_steps"] = limit
    size = {"num_envs": config.num_envs}  # last, as an evaluation has its own
    if "num_envs" not in named and not takes_more:
        raise ConfigError(f"'env.vector': {config.id} must take num_envs, to make a batch of them.")
    chosen = creator_arguments(creator, config, render, given=[*spec.kwargs, *ours, *size])
    return _checked(creator(**spec.kwargs | ours | chosen | size), config)


def wrap_simulator(simulator: Any, config: EnvConfig) -> tuple[Any, OwnRewards | None]:
    """Returns the outermost layer and, if there are wrappers, the one that has the true rewards."""
    if not config.wrappers:
        return simulator, None
    if not isinstance(simulator, VectorEnv):
        raise ConfigError(
            f"'env.wrappers' needs a gymnasium.vector.VectorEnv, and {config.id} made a "
            f"{type(simulator).__name__}."
        )
    simulator = own_rewards = OwnRewards(simulator)
    for i, wrapper in enumerate(config.wrappers):
        simulator = instantiate(wrapper, f"env.wrappers.{i}", simulator)
    return simulator, own_rewards


def _refuse_unbatched_keys(config: EnvConfig) -> None:
    """Refuse what is done to each plain environment, before a simulator takes minutes to load."""
    for key, is_set, instead in [
        ("sync_env=False", not config.sync_env, "It steps all its members in one call."),
        ("action_repeat", config.action_repeat > 1, "Use its own frame skip, in env.kwargs."),
        ("pixels", config.pixels, "Let it observe its own cameras, through env.kwargs."),
    ]:
        if is_set:
            raise ConfigError(f"'env.{key}' cannot go with a batched simulator. {instead}")
    for i, wrapper in enumerate(config.wrappers):
        cls = locate(wrapper.get("_target_"), f"env.wrappers.{i}._target_")
        if inspect.isclass(cls) and issubclass(cls, gym.Wrapper):
            has_twin = hasattr(gym.wrappers.vector, cls.__name__)
            twin = f"gymnasium.wrappers.vector.{cls.__name__}" if has_twin else "a VectorWrapper"
            raise ConfigError(
                f"'env.wrappers.{i}': {cls.__name__} wraps one environment, and {config.id} is a "
                f"batched simulator. Use {twin}, or remove it with '~env.wrappers.{i}'."
            )


def _checked(simulator: Any, config: EnvConfig) -> Any:
    kind = type(simulator).__name__
    if missing := [name for name in _INTERFACE if not hasattr(simulator, name)]:
        raise ConfigError(
            f"{config.id} made a {kind}, which lacks {', '.join(missing)}. A batched simulator "
            "needs the interface of gymnasium.vector.VectorEnv."
        )
    return simulator
