"""What the adapters of other projects' batched simulators share."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from framework.errors import ConfigError, suggest
from framework.state import randomness


class Adapter(VectorEnv[Any, Any, Any]):
    """Gives `simulator` the interface of Gymnasium's `VectorEnv`. The spaces are one member's."""

    def __init__(
        self, simulator: Any, num_envs: int, observations: gym.Space[Any], actions: gym.Space[Any]
    ) -> None:
        self.simulator, self.num_envs = simulator, num_envs
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, num_envs)
        self.action_space = batch_space(actions, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is None:
            return self.simulator.reset()
        # Isaac Lab and mjlab seed the global generators, from which the agent draws too.
        with randomness.preserved():
            return self.simulator.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        return self.simulator.step(actions)

    def render(self) -> Any:
        return self.simulator.render()

    def close_extras(self, **options: Any) -> None:
        self.simulator.close()


def check_task(suite: str, task: str, tasks: Collection[str]) -> None:
    if task not in tasks:
        raise ConfigError(f"'env.id': {suite} has no task '{task}'. {suggest(task, tasks)}")


def override(cfg: Any, values: Mapping[str, Any], key: str = "env.kwargs.cfg") -> None:
    """Set fields of a task's own config, whose parts are objects or dicts."""
    fields = cfg if isinstance(cfg, dict) else getattr(cfg, "__dict__", {})
    for name, value in values.items():
        if name not in fields:
            hint = suggest(name, fields)
            raise ConfigError(f"'{key}.{name}' is no field of the task's config. {hint}")
        if isinstance(value, Mapping):
            override(fields[name], value, f"{key}.{name}")
        else:
            fields[name] = value
