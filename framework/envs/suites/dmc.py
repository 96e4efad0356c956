"""The DeepMind Control Suite as Gymnasium environments, named `dmc/<domain>_<task>`."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from dm_control import suite
from gymnasium import spaces

from framework.envs.suites.opengl import choose_backend
from framework.errors import ConfigError
from framework.spaces.observations import Arrays


class Control(gym.Env[Any, Any]):
    """`size` is the side of a rendered frame. `camera` is by default the one that papers use."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        domain: str,
        task: str,
        size: int = 256,
        camera: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if render_mode or task == "escape":  # which sends its terrain to the renderer
            choose_backend(required=True)
        self._env = suite.load(domain, task, {"random": 0})  # `lqr` draws its model here
        self._size, self.render_mode = size, render_mode
        self._camera = (2 if domain == "quadruped" else 0) if camera is None else camera
        self.metadata = self.metadata | {"render_fps": 1 / self._env.control_timestep()}
        actions = self._env.action_spec()
        self.action_space = spaces.Box(actions.minimum, actions.maximum, actions.shape, np.float64)
        sizes = {key: math.prod(spec.shape) for key, spec in self._env.observation_spec().items()}
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in sizes.items()}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, Any]:
        super().reset(seed=seed)
        # Checkpoints hold `np_random`, so each episode has to follow from it.
        self._env.task.random.seed(self.np_random.integers(2**32))
        return _vectors(self._env.reset()), {}

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        result = self._env.step(action)
        terminated = result.last() and result.discount == 0
        return _vectors(result), result.reward, terminated, result.last() and not terminated, {}

    def render(self) -> Any:
        try:
            return self._env.physics.render(self._size, self._size, self._camera)
        except ValueError as error:
            raise ConfigError(f"'env.kwargs.size' or 'env.kwargs.camera': {error}") from None

    def close(self) -> None:
        self._env.physics.free()


def _vectors(result: Any) -> Arrays:
    return {key: np.array(value, np.float32).ravel() for key, value in result.observation.items()}


for _domain, _task in suite.ALL_TASKS:
    _names = {"domain": _domain, "task": _task}
    gym.register(f"dmc/{_domain}_{_task}", f"{__name__}:Control", kwargs=_names)
