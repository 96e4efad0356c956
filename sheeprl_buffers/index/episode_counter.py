"""Counting the episodes in a ring, at no cost to its adds."""

import numpy as np

from sheeprl_buffers.aliases import Allocator, Array
from sheeprl_buffers.index.base import joined_ranges
from sheeprl_buffers.index.ring import RingIndex
from sheeprl_buffers.storage import END_FLAGS, Storage

_COUNT_AT_ONCE = 2**16  # rows, so that a first count of a large ring takes little memory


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
        while (lengths := np.clip(heads - starts, 0, _COUNT_AT_ONCE // n_envs + 1)).any():
            streams, steps = envs.repeat(lengths), joined_ranges(lengths)
            positions = starts[streams] + steps
            ends = storage.flag(index.slots(positions * n_envs + streams), *END_FLAGS)
            totals = ends.cumsum()
            totals -= (totals - ends)[np.arange(len(steps)) - steps]  # each stream's own
            totals += self._before[envs, starts % lap][streams]
            self._before[streams, (positions + 1) % lap] = totals
            self._counted[:] = starts = starts + lengths
        return int((self._before[envs, heads % lap] - self._before[envs, tails % lap]).sum())
