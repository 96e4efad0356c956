"""A batched task of our own, written in tensor operations that run on any device."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

Info = dict[str, Tensor]


class PointMass(VectorEnv[Tensor, Tensor, Any]):
    """Push a mass to the middle of a table, and keep it there. It starts at rest, anywhere.

    A member observes its position and velocity. A step pays up to 1, the more the nearer to the
    middle, and falling off the table terminates. Nothing in a step waits for the device: every
    member draws a new start, and `where` gives it to those whose episode has ended.
    """

    EDGE, DT = 1.5, 0.1
    metadata = {  # noqa: RUF012
        "autoreset_mode": AutoresetMode.SAME_STEP,
        "render_modes": ["rgb_array"],
        "render_fps": 1 / DT,
    }

    def __init__(
        self,
        num_envs: int,
        device: str = "cpu",
        max_episode_steps: int = 50,
        render_mode: str | None = None,
    ) -> None:
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = Box(-np.inf, np.inf, (4,))
        self.single_action_space = Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._device, self._limit = torch.device(device), max_episode_steps
        self._generator = torch.Generator(device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, Info]:
        if seed is not None:
            self._generator.manual_seed(seed)
        self._state = self._draw_starts()
        self._steps = torch.zeros(self.num_envs, dtype=torch.long, device=self._device)
        return self._state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Info]:
        velocity = 0.9 * self._state[:, 2:] + 3 * self.DT * actions
        position = self._state[:, :2] + self.DT * velocity
        final, steps = torch.cat([position, velocity], 1), self._steps + 1
        distance = position.norm(dim=1)
        terminated, truncated = distance > self.EDGE, steps >= self._limit
        ended = terminated | truncated
        self._state = torch.where(ended[:, None], self._draw_starts(), final)
        self._steps = steps.masked_fill(ended, 0)
        info = {"final_obs": final, "success": distance < 0.1}
        return self._state, 1 - distance / self.EDGE, terminated, truncated, info

    def render(self) -> Any:
        """One frame, of the first member: the mass is red, and the middle green."""
        axis = torch.linspace(-self.EDGE, self.EDGE, 64)
        pixels = torch.cartesian_prod(axis, axis).view(64, 64, 2)
        mass, middle = (pixels - self._state[0, :2].cpu()).norm(dim=2), pixels.norm(dim=2)
        channels = torch.stack([mass < 0.1, middle < 0.1, middle > self.EDGE], 2)
        return (channels.numpy() * np.uint8(255),)

    def state_dict(self) -> dict[str, Any]:
        generators = {self._device.type: self._generator.get_state()}
        return {"state": self._state, "steps": self._steps, "generators": generators}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state, self._steps = (state[key].to(self._device) for key in ("state", "steps"))
        if self._device.type in state["generators"]:  # another kind of device has another format
            self._generator.set_state(state["generators"][self._device.type])

    def _draw_starts(self) -> Tensor:
        starts = torch.zeros(self.num_envs, 4, device=self._device)
        starts[:, :2].uniform_(-1, 1, generator=self._generator)
        return starts
