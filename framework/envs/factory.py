"""The one place that picks an implementation of `Envs` for a config."""

from collections.abc import Sequence

import torch

from framework.config.schema import Config
from framework.envs.batched.make import is_batched
from framework.envs.implementations.batched import BatchedEnvs
from framework.envs.implementations.in_process import InProcessEnvs
from framework.envs.implementations.workers import WorkerEnvs
from framework.envs.protocol import Envs
from framework.envs.watchdog import HangGuard
from framework.errors import ConfigError
from framework.spaces import Spaces


def make_batched_envs(config: Config, rank: int, device: torch.device) -> BatchedEnvs | None:
    """Build a rank's batched simulator, if the config names one."""
    if not is_batched(config.env):
        if config.env.autoreset_mode:
            raise ConfigError("'env.autoreset_mode' is for a batched simulator. See env.vector.")
        return None
    if config.actors.count:
        raise ConfigError(
            "'actors.count' cannot go with a batched simulator, which steps all its members in "
            "one call. To run several, use ranks: fabric.devices."
        )
    return BatchedEnvs(config, rank, device)


def make_envs(
    config: Config,
    spaces: Spaces,
    indices: Sequence[int],
    rank: int = 0,
    guards: Sequence[HangGuard] = (),
) -> Envs:
    """Build the plain environments `indices` of a rank, each with a seed of its own.

    Args:
        guards: One for each environment, if another process watches them for hangs, as the
            learner does for an actor's.
    """
    if config.env.sync_env:
        return InProcessEnvs(config, indices, rank, guards)
    return WorkerEnvs(config, spaces, indices, rank, guards)
