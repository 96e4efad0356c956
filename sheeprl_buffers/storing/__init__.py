"""The ways into a buffer: checking and shaping steps, and the writer that gives them their slots.

It works on a `Core`, and may import whatever `core` does.
"""

from sheeprl_buffers.storing.base import Writer
from sheeprl_buffers.storing.episodes import EpisodeWriter
from sheeprl_buffers.storing.ring import OneEnvWriter, RingWriter

__all__ = ["EpisodeWriter", "OneEnvWriter", "RingWriter", "Writer"]
