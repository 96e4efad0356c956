"""ManiSkill's tasks, named `maniskill/<task>`."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode
from mani_skill.utils.registration import REGISTERED_ENVS
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from framework.envs.suites.adapter import Adapter, check_task


class ManiSkill(Adapter):
    """`options` go to the task, such as `obs_mode`, `control_mode` and `max_episode_steps`.

    Args:
        ignore_terminations: Play on after a success. Each step pays, so an agent whose episodes
            end at a success can earn more by putting it off.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        num_envs: int,
        device: str = "cpu",
        ignore_terminations: bool = True,
        **options: Any,
    ) -> None:
        check_task("ManiSkill", task, REGISTERED_ENVS)
        if device.startswith("cuda"):  # or else each rank would simulate on the first GPU
            options = {"sim_backend": f"physx_{device}", "render_backend": device} | options
        env = gym.make(task, num_envs=num_envs, **options)
        batch = ManiSkillVectorEnv(env, auto_reset=True, ignore_terminations=ignore_terminations)
        super().__init__(batch, num_envs, batch.single_observation_space, batch.single_action_space)
