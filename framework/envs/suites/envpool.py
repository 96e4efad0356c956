"""EnvPool's tasks, named `envpool/<task>`."""

import warnings
from functools import partial
from typing import Any

import envpool
from gymnasium.vector import AutoresetMode

from framework.envs.suites.adapter import Adapter, check_task
from framework.errors import ConfigError


class EnvPool(Adapter):
    """`options` go to `envpool.make`."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, task: str, num_envs: int, seed: int = 0, **options: Any) -> None:
        check_task("EnvPool", task, envpool.list_all_envs())
        self._make = partial(envpool.make, task, "gymnasium", num_envs=num_envs, **options)
        try:
            pool = self._build(seed)
        except TypeError as error:
            raise ConfigError(f"'env.kwargs' does not suit EnvPool's {task}: {error}") from None
        self._unused_seed: int | None = seed
        super().__init__(pool, num_envs, pool.observation_space, pool.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # A pool takes a seed only when it is built.
        if seed is not None and seed != self._unused_seed:
            self.simulator.close()
            self.simulator = self._build(seed)
        self._unused_seed = None
        return self.simulator.reset()

    def _build(self, seed: int) -> Any:
        pool = self._make(seed=seed % 2**31)
        with warnings.catch_warnings():  # it makes its spaces once, with warnings of no use
            warnings.filterwarnings("ignore", ".*precision lowered")
            _ = pool.observation_space, pool.action_space
        return pool
