"""The indexes of rings: each stream keeps `size` rows, the newest or a random choice."""

import copy
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.index.base import (
    MAX_ID,
    Candidates,
    IncomingRows,
    Index,
    Runs,
    in_range,
    joined_ranges,
)


class RingIndex(Index):
    """A stream's row at position `p` has the id `p * n_envs + env`; its slot is that, wrapped.

    Positions only rise. A stream's head is `clock + lead[env]`, so while environments move in
    lockstep, every lead is zero and a step is one integer addition.
    """

    floors: Array  # the positions at which the streams began
    _even_from: int  # once the tail passes it, the streams are alike and without breaks

    def __init__(self, size: int, n_envs: int, eviction: str) -> None:
        super().__init__(size, n_envs, eviction)
        self.stride = self.n_envs
        self._band = 2 * MAX_ID // self.n_envs  # a break is kept as `env * band + position`
        self._set(np.zeros(n_envs, np.int64), np.zeros(n_envs, np.int64))

    @property
    def grid(self) -> tuple[int, int]:
        return self.size, self.n_envs

    @property
    def heads(self) -> Array:
        return self.clock + self._lead

    @property
    def counts(self) -> Array:
        return np.minimum(self.heads - self.floors, self.size)

    @property
    def n_stored(self) -> int:
        return self.filled_slots() or int(self.counts.sum())

    @property
    def next_id(self) -> int:
        return int(self.heads.max()) * self.n_envs

    def allocate_ids(self, envs: Array, count: int, rng: np.random.Generator) -> tuple[Array, Any]:
        """The ids for `[count, envs]` new rows, and which of those rows they are for."""
        steps = np.arange(max(count - self.size, 0), count)[:, None]
        return (self.heads[envs] + steps) * self.n_envs + envs, slice(-self.size, None)

    def drop_overwritten(self, envs: Array, count: int) -> bool:
        """Drop the rows that `count` new ones will overwrite, and say if there were any."""
        heads, floors = self.heads[envs], self.floors.copy()
        if (heads + count - floors[envs] <= self.size).all():
            return False
        floors[envs] = np.maximum(floors[envs], heads + min(count - self.size, 0))
        self.floors, self._lowest_floor = floors, int(floors.min())
        self._even_from = max(self._even_from, int(floors.max()))
        return True

    def advance(self, envs: Array, steps: int) -> None:
        if len(envs) == self.n_envs:
            self.clock += steps
        else:
            heads = self.heads
            heads[envs] += steps
            self._set_heads(heads)

    def add_break(self, env: int) -> None:
        """Put a break between a stream's newest row and its next."""
        heads = self.heads
        self._set(heads, self.floors, np.append(self._breaks[:-1], env * self._band + heads[env]))

    def only(self, env: int) -> "RingIndex":
        """A copy to read from, in which all other streams are empty."""
        alone, others = copy.copy(self), np.arange(self.n_envs) != env
        alone._set(self.heads, np.where(others, self.heads, self.floors), self._breaks[:-1])
        alone.lockstep = False
        return alone

    def newest(self, envs: Array) -> Array:
        heads = self.heads[envs]
        goes_on = (self.counts[envs] > 0) & ~self._is_break(envs, heads)
        return np.where(goes_on, (heads - 1) * self.n_envs + envs, -1)

    def slots(self, ids: Array) -> Array:
        return ids % (self.size * self.n_envs)

    def filled_slots(self) -> int:
        """How many slots from the first on are the live rows, or 0 if it is not that simple."""
        tail = self._even_tail()
        if tail is None or (self.clock - tail < self.size and tail % self.size):
            return 0
        return (self.clock - tail) * self.n_envs

    def begins(self, ids: Array, span: int, pad: bool = False) -> Array:
        if (tail := self._even_tail()) is None:
            return super().begins(ids, span, pad)
        return (ids >= tail * self.n_envs) & (ids < (self.clock - span + 1) * self.n_envs)

    def remaining(self, ids: Array) -> Array:
        positions = ids // self.n_envs
        if (tail := self._even_tail()) is not None:
            return np.where(positions >= tail, np.maximum(self.clock - positions, 0), 0)
        envs = ids - positions * self.n_envs
        left = self.heads[envs] - positions
        alive = (left > 0) & (left <= self.counts[envs])
        if len(self._breaks) > 1:
            marks = envs * self._band + positions
            following = self._breaks.take(self._breaks.searchsorted(marks, "right"), mode="clip")
            left = np.minimum(left, following - marks)
        return np.where(alive, left, 0)

    def starts(self, span: int) -> Candidates:
        n_envs = self.n_envs
        if self.lockstep:
            tail = max(self._lowest_floor, self.clock - self.size)
            size = max(self.clock - tail - span + 1, 0) * n_envs
            return Candidates(
                size, lambda ranks: ranks + tail * n_envs, exact=tail >= self._even_from
            )
        counts = self.counts
        tails = self.heads - counts
        return Candidates.of_streams(
            np.maximum(counts - span + 1, 0),
            lambda envs, places: (tails[envs] + places) * n_envs + envs,
            exact=len(self._breaks) == 1,
        )

    def runs(self, newest: int | None = None) -> Runs:
        heads, breaks = self.heads, self._breaks[:-1]
        tails = np.arange(self.n_envs) * self._band + heads - self.counts
        stream, position = np.divmod(np.union1d(tails, breaks), self._band)
        first = position * self.n_envs + stream
        length = self.remaining(first)
        end = position + length
        closed = self._is_break(stream, end)
        return Runs(stream, first, length, closed, heads[stream] - end).select(length > 0)

    def occupied(self) -> tuple[int, Array]:
        origin = self._lowest_floor // self.size * self.size
        return min(int(self.heads.max()) - origin, self.size) * self.n_envs, np.empty(0, np.int64)

    def clear(self, next_id: int = 0) -> None:
        laps = -(-max(next_id, self.next_id) // (self.size * self.n_envs))
        heads = np.full(self.n_envs, laps * self.size)  # a whole lap on, so the next slot is 0
        self._set(heads, heads)
        self.interleaved = False

    def fill_from(self, rows: IncomingRows, same_streams: bool) -> Array:
        if same_streams:
            stream_end = rows.stream.searchsorted(rows.stream, "right")
            kept = np.flatnonzero(stream_end - np.arange(len(stream_end)) <= self.size)
            envs = rows.stream[kept]
        else:
            kept = np.sort(rows.age.argsort(kind="stable")[: self.size * self.n_envs])
            envs = np.arange(len(kept)) * self.n_envs // max(len(kept), 1)
        # Streams are lined up at their heads, so that they carry on in lockstep.
        counts = np.bincount(envs, minlength=self.n_envs)
        heads = self.heads + counts.max()
        positions = (heads - counts)[envs] + joined_ranges(counts)
        last_of_run = np.diff(rows.run[kept], append=-1) != 0
        last_of_stream = np.diff(envs, append=-1) != 0
        broken = (last_of_run | last_of_stream) & ~rows.continues[kept]
        self._set(heads, heads - counts, (envs * self._band + positions + 1)[broken])
        ids = np.full(len(rows.stream), -1)
        ids[kept] = positions * self.n_envs + envs
        return ids

    def state(self) -> Batch:
        envs, positions = np.divmod(self._breaks[:-1], self._band)
        return {
            "heads": self.heads,
            "floors": self.floors,
            "breaks": positions * self.n_envs + envs,
            "tangled": np.array([self.interleaved], np.int64),
        }

    def load_state(self, state: Batch) -> None:
        heads = in_range(state["heads"], "heads", 0, MAX_ID // self.n_envs, self.n_envs)
        floors = in_range(state["floors"], "floors", 0, MAX_ID, self.n_envs)
        in_range(heads - floors, "floors", 0, MAX_ID)
        positions, envs = np.divmod(in_range(state["breaks"], "breaks", 0, MAX_ID), self.n_envs)
        self._set(heads, floors, envs * self._band + positions)
        self.interleaved = bool(np.any(state.get("tangled", 0)))

    def _is_break(self, envs: Array, positions: Array) -> Array:
        marks = envs * self._band + positions
        return self._breaks[self._breaks.searchsorted(marks)] == marks

    def _even_tail(self) -> int | None:
        """The oldest live position, if all streams have the same ones and no breaks."""
        tail = max(self._lowest_floor, self.clock - self.size)
        return tail if self.lockstep and tail >= self._even_from else None

    def _set(self, heads: Array, floors: Array, breaks: Array | None = None) -> None:
        breaks = np.empty(0, np.int64) if breaks is None else np.unique(breaks)
        self._set_heads(heads)
        self.floors, self._lowest_floor = floors, int(floors.min())
        self._breaks = np.append(breaks, np.iinfo(np.int64).max)  # so that a search always lands
        self._even_from = int((breaks % self._band).max(initial=floors.max()))

    def _set_heads(self, heads: Array) -> None:
        self.clock = int(heads.min())
        self._lead: Array = heads - self.clock
        self.lockstep = self.in_order and not self._lead.any()  # so the next slots are known


class RandomIndex(RingIndex):
    """Each stream fills its `size` lines in order; then a new row takes any one of them.

    The row at position `p` has the id `p * size * n_envs + slot`, so ids still sort by age and
    wrap to their slots. No row is known to follow another: each is a run of its own.
    """

    in_order = False

    def __init__(self, size: int, n_envs: int) -> None:
        super().__init__(size, n_envs, "random")
        self._held = np.zeros(self.size * self.n_envs, np.int64)  # the id in each filled slot

    @property
    def next_id(self) -> int:
        return int(self.heads.max()) * len(self._held)

    def allocate_ids(
        self, envs: Array, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        steps = np.arange(count)[:, None]
        lines = self.counts[envs] + steps
        full = lines >= self.size
        lines[full] = rng.random(full.sum()) * self.size
        slots = lines * self.n_envs + envs
        ids = (self.heads[envs] + steps) * len(self._held) + slots
        np.maximum.at(self._held, slots, ids)
        kept = self._held[slots] == ids
        return ids[kept], kept

    def add_break(self, env: int) -> None:
        pass

    def newest(self, envs: Array) -> Array:
        return np.full(len(envs), -1)

    def remaining(self, ids: Array) -> Array:
        slots = self.slots(ids)
        filled = slots // self.n_envs < self.counts[slots % self.n_envs]
        return (filled & (self._held[slots] == ids)).astype(np.int64)

    def starts(self, span: int) -> Candidates:
        grid = self._held.reshape(self.grid)
        return Candidates.of_streams(self.counts, lambda envs, lines: grid[lines, envs], exact=True)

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

    def fill_from(self, rows: IncomingRows, same_streams: bool) -> Array:
        ids = super().fill_from(rows, same_streams)
        self._set(self.heads, self.floors)  # without breaks, which say nothing here
        positions, envs = np.divmod(ids[ids >= 0], self.n_envs)
        slots = (positions - self.floors[envs]) * self.n_envs + envs
        self._held[slots] = ids[ids >= 0] = positions * len(self._held) + slots
        return ids

    def state(self) -> Batch:
        return super().state() | {"held": self._held[self._filled_slots()]}

    def load_state(self, state: Batch) -> None:
        super().load_state(state)
        in_range(self.heads, "heads", 0, MAX_ID // len(self._held))
        held = in_range(state["held"], "held", 0, self.next_id - 1, self.n_stored)
        in_range(self.slots(held) - self._filled_slots(), "held", 0, 0)
        self._held[self.slots(held)] = held

    def _filled_slots(self) -> Array:
        envs = np.repeat(np.arange(self.n_envs), self.counts)
        return joined_ranges(self.counts) * self.n_envs + envs
