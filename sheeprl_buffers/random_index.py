"""The index of a ring buffer that evicts rows at random."""

import numpy as np

from .aliases import Array, Batch
from .index import MAX_ID, Arrivals, Pool, Runs, bounded, count_up
from .ring_index import RingIndex


class RandomIndex(RingIndex):
    """Each stream fills its `size` lines in order; then a new row takes any one of them.

    The row at position `p` has the id `p * size * n_envs + slot`, so ids still sort by age and
    wrap to their slots. No row is known to follow another: each is a run of its own.
    """

    eviction = "random"

    def __init__(self, size: int, n_envs: int) -> None:
        super().__init__(size, n_envs)
        self._held = np.zeros(size * n_envs, np.int64)  # the id in each slot that is filled

    @property
    def next_id(self) -> int:
        return int(self.heads.max()) * len(self._held)

    def claim(self, envs: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        steps = np.arange(count)[:, None]
        lines = self.counts[envs] + steps
        full = lines >= self.size
        lines[full] = rng.random(full.sum()) * self.size
        slots = lines * self.n_envs + envs
        ids = (self.heads[envs] + steps) * len(self._held) + slots
        np.maximum.at(self._held, slots, ids)
        kept = self._held[slots] == ids
        return ids[kept], kept

    def cut(self, env: int) -> None:
        pass

    def newest(self, envs: Array) -> Array:
        return np.full(len(envs), -1)

    def remaining(self, ids: Array) -> Array:
        slots = self.slots(ids)
        filled = slots // self.n_envs < self.counts[slots % self.n_envs]
        return (filled & (self._held[slots] == ids)).astype(np.int64)

    def starts(self, span: int, pad: bool = False) -> Pool:
        counts = self.counts
        bounds = counts.cumsum()

        def pick(ranks: Array) -> Array:
            envs = bounds.searchsorted(ranks, "right")
            return self._held[(ranks - (bounds - counts)[envs]) * self.n_envs + envs]

        return Pool(int(bounds[-1]), pick, exact=True)

    def runs(self, newest: int | None = None) -> Runs:
        stream = np.repeat(np.arange(self.n_envs), self.counts)
        ids = self._held[self._filled_slots()]
        ids = ids[np.lexsort((ids, stream))]
        age = self.heads[stream] - 1 - ids // len(self._held)
        return Runs(stream, ids, np.ones_like(ids), np.ones(len(ids), bool), age)

    def occupied(self) -> tuple[int, Array]:
        return int(self.counts.max()) * self.n_envs, np.empty(0, np.int64)

    def clear(self, next_id: int = 0) -> None:
        heads = np.full(self.n_envs, -(-max(next_id, self.next_id) // len(self._held)))
        self._set(heads, heads)

    def adopt(self, rows: Arrivals, same_streams: bool) -> Array:
        ids = super().adopt(rows, same_streams)
        self._set(self.heads, self._floors)  # without breaks, which say nothing here
        positions, envs = np.divmod(ids[ids >= 0], self.n_envs)
        slots = (positions - self._floors[envs]) * self.n_envs + envs
        self._held[slots] = ids[ids >= 0] = positions * len(self._held) + slots
        return ids

    def state(self) -> Batch:
        return super().state() | {"held": self._held[self._filled_slots()]}

    def load_state(self, state: Batch) -> None:
        super().load_state(state)
        bounded(self.heads, "heads", 0, MAX_ID // len(self._held))
        held = bounded(state["held"], "held", 0, self.next_id - 1, self.n_stored)
        bounded(self.slots(held) - self._filled_slots(), "held", 0, 0)
        self._held[self.slots(held)] = held

    def _filled_slots(self) -> Array:
        envs = np.repeat(np.arange(self.n_envs), self.counts)
        return count_up(self.counts) * self.n_envs + envs

    def _set_heads(self, heads: Array) -> None:
        super()._set_heads(heads)
        self.lockstep = False  # which would promise that the next slot is known
