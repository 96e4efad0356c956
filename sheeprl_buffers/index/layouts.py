"""Which index a layout calls for."""

from sheeprl_buffers.index.base import Index
from sheeprl_buffers.index.episodes import EpisodeIndex
from sheeprl_buffers.index.ring import RandomIndex, RingIndex


def empty_index(kind: str, size: int, n_envs: int, eviction: str, minimum: int = 1) -> Index:
    """An index without rows. The arguments are the keys of `Index.layout`."""
    if kind == "episodes":
        return EpisodeIndex(size, n_envs, eviction, minimum)
    return RandomIndex(size, n_envs) if eviction == "random" else RingIndex(size, n_envs, eviction)
