"""Counting the episodes in a ring, at no cost to its adds."""

import numpy as np

from sheeprl_buffers.aliases import Allocator, Array
from sheeprl_buffers.index.ring import RingIndex
from sheeprl_buffers.storage import END_FLAGS, Storage


class EpisodeCounter:
    """A running total of each stream's episode ends, brought up to date only when it is read."""

    def __init__(self, size: int, n_envs: int, zeros: Allocator) -> None:
        self._counted = zeros("counted", (n_envs,), np.int64)  # the position that each has reached
        # The total before each position. Only differences are read, so it may start anywhere.
        self._before = zeros("ends before", (n_envs, size + 1), np.int32)

    def recount_from(self, ids: Array) -> None:
        """Note that these rows' flags are about to change."""
        positions, envs = np.divmod(ids, len(self._counted))
        np.minimum.at(self._counted, envs, positions)

    def recount_all(self) -> None:
        self._counted[:] = 0

    def count(self, index: RingIndex, storage: Storage) -> int:
        """The live rows that end an episode."""
        heads, (n_envs, lap) = index.heads, self._before.shape
        tails, envs = heads - index.counts, np.arange(n_envs)
        starts = np.maximum(self._counted, tails)
        for env in np.flatnonzero(starts < heads).tolist():
            positions, before = np.arange(starts[env], heads[env]), self._before[env]
            ends = storage.flag(index.slots(positions * n_envs + env), *END_FLAGS)
            before[(positions + 1) % lap] = before[starts[env] % lap] + ends.cumsum()
            self._counted[env] = heads[env]
        return int((self._before[envs, heads % lap] - self._before[envs, tails % lap]).sum())
