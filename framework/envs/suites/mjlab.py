"""mjlab's tasks, named `mjlab/<task>`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import list_tasks, load_env_cfg

from framework.envs.suites.adapter import Adapter, check_task, override
from framework.state import randomness


class Mjlab(Adapter):
    """`cfg` has fields to change in the task's config."""

    # Its own autoreset would lose the final observation.
    metadata = {"autoreset_mode": AutoresetMode.DISABLED, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        num_envs: int,
        seed: int = 0,
        device: str = "cpu",
        cfg: dict[str, Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        check_task("mjlab", task, list_tasks())
        settings = load_env_cfg(task)
        override(settings, cfg or {})
        settings.scene.num_envs, settings.seed, settings.auto_reset = num_envs, seed, False
        with randomness.preserved():
            env = ManagerBasedRlEnv(settings, device, render_mode=render_mode)
        spaces = _as_gymnasium(env.single_observation_space), _as_gymnasium(env.single_action_space)
        super().__init__(env, num_envs, *spaces)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if not options:
            return super().reset(seed=seed)
        members = np.flatnonzero(options["reset_mask"])
        return self.simulator.reset(env_ids=torch.as_tensor(members, device=self.simulator.device))

    def render(self) -> Any:
        return (self.simulator.render(),)


def _as_gymnasium(space: Any) -> gym.Space[Any]:
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({name: _as_gymnasium(part) for name, part in space.spaces.items()})
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype)
