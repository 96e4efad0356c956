"""The one place that picks an implementation of `Envs` for a config."""

from collections.abc import Sequence

from framework.config.schema import Config
from framework.envs.implementations.in_process import InProcessEnvs
from framework.envs.implementations.workers import WorkerEnvs
from framework.envs.protocol import Envs
from framework.envs.watchdog import HangGuard


def make_envs(
    config: Config, indices: Sequence[int], rank: int = 0, guards: Sequence[HangGuard] = ()
) -> Envs:
    """Build the environments `indices` of a rank, each with a seed of its own.

    Args:
        guards: One for each environment, if another process watches them for hangs, as the
            learner does for an actor's.
    """
    implementation = InProcessEnvs if config.env.sync_env else WorkerEnvs
    return implementation(config, indices, rank, guards)
