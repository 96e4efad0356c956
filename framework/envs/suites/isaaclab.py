"""Isaac Lab's tasks, named `isaaclab/<task>`."""

from functools import cache
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode
from isaaclab.app import AppLauncher

from framework.envs.suites.adapter import Adapter, check_task, override
from framework.state import randomness

_CFG = "env_cfg_entry_point"  # among the arguments with which each task is registered


class IsaacLab(Adapter):
    """A process can have only one at a time.

    Args:
        cfg: Fields to change in the task's config.
        enable_cameras: The task observes a camera.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        num_envs: int,
        seed: int = 0,
        device: str = "cpu",
        cfg: dict[str, Any] | None = None,
        enable_cameras: bool = False,
        render_mode: str | None = None,
    ) -> None:
        _launch(device, enable_cameras or bool(render_mode))
        # It can be imported only once the app runs, and it registers the tasks.
        from isaaclab_tasks.utils import parse_env_cfg

        tasks = [name for name, spec in gym.registry.items() if _CFG in spec.kwargs]
        check_task("Isaac Lab", task, tasks)
        settings = parse_env_cfg(task, device=device, num_envs=num_envs)
        override(settings, cfg or {})
        settings.seed, settings.compute_final_obs = seed, True
        with randomness.preserved():
            env: Any = gym.make(task, cfg=settings, render_mode=render_mode).unwrapped
        super().__init__(env, env.num_envs, env.single_observation_space, env.single_action_space)

    def render(self) -> Any:
        return (self.simulator.render(),)


@cache
def _launch(device: str, enable_cameras: bool) -> Any:
    """The app lives as long as the process, which closing it would end."""
    return AppLauncher(headless=True, device=device, enable_cameras=enable_cameras)
