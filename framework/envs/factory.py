"""The one place that picks an implementation of `Envs` for a config."""

from collections.abc import Sequence

from framework.config.schema import Config
from framework.envs.protocol import Envs
from framework.envs.vector import Environments
from framework.envs.watchdog import Pulse


def make_envs(
    config: Config, indices: Sequence[int], rank: int = 0, pulses: Sequence[Pulse] = ()
) -> Envs:
    """Build the environments `indices` of a rank, each with a seed of its own.

    Args:
        pulses: One for each environment, if another process watches them for hangs, as the
            learner does for an actor's.
    """
    return Environments(config, indices, rank, pulses)
