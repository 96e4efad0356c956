"""Sources of batches: the `Source` protocol, its kinds, and `make_source`, which picks one.

It may import `collect` and what that may import.
"""

import torch

from framework.agent import Agent, Rollouts, Sequences
from framework.config.schema import Config
from framework.report.metrics import Stopwatch
from framework.training.sources.protocol import Source
from framework.training.sources.replay import SequenceSource, TransitionSource
from framework.training.sources.rollouts import RolloutSource
from sheeprl_buffers import Buffer

__all__ = ["Source", "make_source"]


def make_source(
    config: Config,
    agent: Agent,
    buffer: Buffer,
    device: torch.device,
    watch: Stopwatch,
    is_ragged: bool = False,
) -> Source:
    """The source of what `agent.learns_from` describes.

    With `is_ragged`, some environments may add two rows in one step.
    """
    match agent.learns_from:
        case Rollouts() as rollouts:
            return RolloutSource(rollouts, config, agent, buffer, device, watch, is_ragged)
        case Sequences() as sequences:
            return SequenceSource(sequences, config, agent, buffer, device, watch)
        case transitions:
            return TransitionSource(transitions, config, agent, buffer, device, watch)
