"""The episode index: whole episodes, evicted oldest first or at random."""

import warnings
from typing import Any

import numpy as np

from sheeprl_buffers import checks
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

Move = tuple[int, int | None, int]  # from slot, to slot or to nowhere, rows
FIRST, STREAM, NUMBER, SLOT, LENGTH = range(5)  # of `_episodes`
START = 1  # of `_finished`, beside FIRST


class _Table:
    """Columns of integers that take new entries in constant amortized time."""

    def __init__(self, columns: Array) -> None:
        self._count = columns.shape[1]
        self._memory = np.zeros((len(columns), self._count * 3 // 2 + 8), np.int64)
        self.columns[:] = columns

    @property
    def columns(self) -> Array:
        return self._memory[:, : self._count]

    @property
    def full(self) -> bool:
        return self._count == self._memory.shape[1]

    def append(self, *entry: int) -> None:
        self._memory[:, self._count] = entry
        self._count += 1


class EpisodeIndex(Index):
    """Every episode is contiguous in storage, and its ids are `serial * size + step`.

    Slots are laid out as `[ring of size][spill][lane of env 0][lane of env 1]...`. An open episode
    grows in its environment's lane and moves to the ring when it ends, keeping its ids. One that
    would wrap around runs on into the spill instead. Lanes and spill widen when needed.

    Random eviction leaves holes. The ring is then a quarter larger and never wraps: when its end is
    reached, the episodes are moved together.
    """

    by_episode = True
    skipped: list[str]  # why, for each episode that the user has not been told of
    moves: list[Move]  # what has yet to be done to the rows, in order
    _unserved: int  # only a shortcut: the online queue has served the finished ones before this

    def __init__(self, size: int, n_envs: int, eviction: str, minimum: int) -> None:
        super().__init__(size, n_envs, eviction)
        checks.check_positive(minimum_episode_length=minimum)
        if minimum > size:
            raise ValueError(f"minimum_episode_length={minimum} exceeds buffer_size={size}.")
        self.minimum, self.lane = int(minimum), min(self.size, 64)
        self._ring = self.size + self.size // 4 if eviction == "random" else self.size
        self._next_first = self._next_number = 0
        self.clear()

    @property
    def layout(self) -> dict[str, Any]:
        return super().layout | {"minimum": self.minimum}

    @property
    def grid(self) -> tuple[int, int]:
        return self.height_for(self.lane), 1

    @property
    def n_finished(self) -> int:
        return int(self._finished.columns.shape[1]) - self._oldest

    @property
    def open_lengths(self) -> Array:
        return self._episodes.columns[LENGTH].take(self._open)

    @property
    def n_stored(self) -> int:
        return self.finished_rows + int(self.open_lengths.sum())

    @property
    def next_id(self) -> int:
        return self._next_first

    def height_for(self, lane: int) -> int:
        return self._ring + (self.n_envs + 1) * lane

    def lane_for(self, length: int) -> int:
        """The lane width that an episode of this length calls for."""
        return self.lane if length <= self.lane else min(self.size, max(length, self.lane * 3 // 2))

    def widen(self, lane: int) -> None:
        """Spread the lanes out. The last moves first, so that none is overwritten."""
        known, self.lane = self._episodes.columns, lane
        old = known[SLOT, self._open].tolist()
        new = known[SLOT, self._open] = self._ring + (np.arange(self.n_envs) + 1) * lane
        self.moves += reversed([*zip(old, new.tolist(), self.open_lengths.tolist(), strict=True)])

    def extend(self, envs: Array, steps: int) -> tuple[Array, Array, Array]:
        """Lengthen open episodes. Returns which `envs` keep the rows, and their slots and ids."""
        for env in envs[(self.open_lengths[envs] + steps > self.size) & ~self._skipping[envs]]:
            self.skipped.append(f"more than buffer_size={self.size}")
            self._drop(self._open[env])
            self._begin(env)
            self._skipping[env] = True
        kept = ~self._skipping[envs]
        known, entries = self._episodes.columns, self._open[envs[kept]]
        lengths = known[LENGTH][entries]
        known[LENGTH][entries] = lengths + steps
        places = lengths + np.arange(steps)[:, None]
        return kept, known[SLOT][entries] + places, known[FIRST][entries] + places

    def extend_all(self) -> tuple[Array, Array] | None:
        """`extend` by one step of every stream, if nothing else has to happen: slots and ids."""
        known, entries = self._episodes.columns, self._open[None]
        lengths = known[LENGTH][entries]
        if lengths.max() >= self.lane or self._skipping.any():
            return None
        known[LENGTH][entries] = lengths + 1
        return known[SLOT][entries] + lengths, known[FIRST][entries] + lengths

    def finish(self, env: int, rng: np.random.Generator | None = None) -> None:
        """End an environment's open episode. Without `rng`, it is the oldest that make room."""
        entry = self._episodes.columns[:, self._open[env]]
        first, *_, slot, length = entry.tolist()
        self._skipping[env] = False
        if length >= self.minimum:
            while self.finished_rows + length > self.size:
                self._evict(int(rng.random() * self.n_finished) if rng else 0)
            if self.eviction == "random" and self._written + length > self._ring:
                self._close_holes()
            if self._finished.full:
                self._set_finished(self._live_finished())
            self._finished.append(first, self._written)
            entry[SLOT] = self._written % self._ring
            self.moves.append((slot, self._written % self._ring, length))
            self._written += length
            self.finished_rows += length
        elif length:
            self.skipped.append(f"{length}, under minimum_episode_length={self.minimum},")
            self._drop(self._open[env])
        if length:
            self._begin(env)

    def warn_of_skipped(self) -> None:
        if skipped := self.skipped:
            self.skipped = []
            warnings.warn(
                f"Skipped {len(skipped)} episode(s): one had {skipped[0]} rows.", stacklevel=4
            )

    def finished(self) -> Array:
        """The first slot and the length of each finished episode, oldest first: `[2, episodes]`."""
        return self._episodes.columns[SLOT:, self._entries(self._live_finished()[FIRST])]

    def slots(self, ids: Array) -> Array:
        known, entries = self._episodes.columns, self._entries(ids)
        return known[SLOT][entries] + ids - known[FIRST][entries]

    def remaining(self, ids: Array) -> Array:
        known, entries = self._episodes.columns, self._entries(ids)
        left = known[FIRST][entries] + known[LENGTH][entries] - ids
        return np.where((entries >= 0) & (left > 0), left, 0)

    def newest(self, envs: Array) -> Array:
        first, *_, length = self._episodes.columns[:, self._open[envs]]
        return np.where(length > 0, first + length - 1, -1)

    def episode_numbers(self, ids: Array) -> Array:
        return self._episodes.columns[NUMBER][self._entries(ids)]

    def skipping(self, envs: Array) -> Array:
        return self._skipping[envs]

    def begins(self, ids: Array, span: int, pad: bool = False) -> Array:
        return self.remaining(ids) >= (np.where(ids % self.size, span, 1) if pad else span)

    def is_finished(self, ids: Array) -> Array:
        """Whether the episodes of these live rows have ended."""
        return self._episodes.columns[SLOT][self._entries(ids)] < self._ring + self.lane

    def starts(self, span: int) -> Candidates:
        """The ring's slots in use, where a hole's id is dead, and then the open rows."""
        first, start = self._live_finished()
        in_use = self._written - int(start[0]) if len(start) else 0
        open_first, *_, length = self._episodes.columns[:, self._open]
        bounds = in_use + length.cumsum()

        def pick(ranks: Array) -> Array:
            ids = ranks + (open_first + length - bounds)[bounds.searchsorted(ranks, "right")]
            if not in_use:
                return ids
            places = ranks + start[0]
            episodes = start.searchsorted(places, "right") - 1
            steps = np.minimum(places - start[episodes], self.size - 1)
            return np.where(ranks < in_use, first[episodes] + steps, ids)

        return Candidates(int(bounds[-1]), pick)

    def episodes(self, include_open: bool = False) -> Candidates:
        """The first rows of the episodes, however short."""
        finished, opened = self._live_finished()[FIRST], self._episodes.columns[FIRST][self._open]

        def pick(ranks: Array) -> Array:
            ids = opened.take(ranks - len(finished), mode="clip")
            ids[ranks < len(finished)] = finished[ranks[ranks < len(finished)]]
            return ids

        return Candidates(len(finished) + include_open * self.n_envs, pick)

    def runs(self, newest: int | None = None) -> Runs:
        runs = self._runs(self._live_finished()[:, -(newest or 0) :], include_open=True)
        return runs.select(runs.stream.argsort(kind="stable"))

    def runs_from(self, cursors: Array, limit: int) -> Runs:
        finished, reach = self._finished.columns, limit
        self._unserved = max(self._unserved, self._oldest)
        while self._unserved < finished.shape[1]:
            runs = self._runs(finished[:, self._unserved :][:, :reach], include_open=False)
            waiting = runs.last(1) >= cursors[runs.stream]
            self._unserved += int(waiting.argmax()) if waiting.any() else len(waiting)
            if waiting.any():
                break
            reach *= 4
        rest = finished[:, self._unserved :]
        return self._runs(rest[:, :limit], include_open=rest.shape[1] <= limit)

    def occupied(self) -> tuple[int, Array]:
        lanes, lengths = self._episodes.columns[SLOT:, self._open]
        bound = int(self.finished().sum(axis=0).max(initial=0))
        return bound, np.repeat(lanes, lengths) + joined_ranges(lengths)

    def clear(self, next_id: int = 0) -> None:
        serials = -(-max(next_id, self._next_first) // self.size) + np.arange(self.n_envs)
        nothing, zeros = np.empty(0, np.int64), np.zeros(self.n_envs, np.int64)
        self.load_state(
            {"serials": serials, "streams": nothing, "lengths": zeros, "skipping": zeros}
            | {"counters": np.array([0, serials[-1] + 1, self.lane])}
            | {"names": self._next_number + np.arange(self.n_envs + 1)}
        )

    def fill_from(self, rows: IncomingRows, same_streams: bool) -> Array:
        lasts, lengths = rows.episodes()
        stays_open = rows.continues[lasts] & ~rows.ends_episode[lasts]
        self.widen(self.lane_for(int(lengths[lengths <= self.size].max(initial=0))))
        ids = np.full(len(rows.stream), -1)
        shift = (
            int(rows.number.max(initial=-1)) + 1
        )  # new numbers must not repeat those that arrive
        self._episodes.columns[NUMBER] += shift
        self._next_number += shift
        for episode in np.lexsort((-rows.age[lasts], stays_open)):
            last, length = int(lasts[episode]), int(lengths[episode])
            env = int(rows.stream[last]) % self.n_envs
            first = self._episodes.columns[FIRST, self._open[env]]
            if self.extend(np.array([env]), length)[0].all():
                ids[last + 1 - length : last + 1] = first + np.arange(length)
                if rows.number[last] >= 0:
                    self._episodes.columns[NUMBER, self._open[env]] = rows.number[last]
            if not stays_open[episode]:
                self.finish(env)
        self.moves = []
        self.warn_of_skipped()
        return ids

    def state(self) -> Batch:
        entries = np.append(self._entries(self._live_finished()[FIRST]), self._open)
        first, stream, number, slot, length = self._episodes.columns[:, entries]
        placed = {"slots": slot[: self.n_finished]} if self.eviction == "random" else {}
        return placed | {
            "names": np.append(number, self._next_number),
            "serials": first // self.size,
            "streams": stream[: self.n_finished],
            "lengths": length,
            "skipping": self._skipping.astype(np.int64),
            "counters": np.array([self._written, self._next_first // self.size, self.lane]),
        }

    def load_state(self, state: Batch) -> None:
        written, serial, lane = in_range(state["counters"], "counters", 0, MAX_ID, 3).tolist()
        stream = in_range(state["streams"], "streams", 0, self.n_envs - 1)
        done, envs = len(stream), np.arange(self.n_envs)
        first = in_range(state["serials"], "serials", 0, serial - 1, done + self.n_envs) * self.size
        length = in_range(state["lengths"], "lengths", 0, lane, done + self.n_envs)
        rows = sum(in_range(length[:done], "lengths", self.minimum, lane).tolist())
        overfull = self.eviction == "random" and written > self._ring
        overfull |= rows > min(written, self.size)
        if overfull or not 0 < lane <= self.size or serial * self.size > MAX_ID:
            raise ValueError("the episodes do not fit the buffer")
        if len(np.unique(first)) < len(first):
            raise ValueError("two episodes share a serial number")
        start = written - rows + length[:done].cumsum() - length[:done]
        if "slots" in state:
            start = in_range(state["slots"], "slots", 0, self._ring, done)
            in_range(np.diff(start, append=written) - length[:done], "slots", 0, self._ring)
        numbers = state.get("names", np.append(first // self.size, serial))
        numbers = in_range(numbers, "names", 0, MAX_ID, len(first) + 1)
        slot = np.append(start % self._ring, self._ring + (envs + 1) * lane)
        self._episodes = _Table(
            np.stack([first, np.append(stream, envs), numbers[:-1], slot, length])[
                :, first.argsort()
            ]
        )
        self._open = self._entries(first[done:])
        self._set_finished(np.stack([first[:done], start]))
        self._skipping = in_range(state["skipping"], "skipping", 0, 1, self.n_envs).astype(bool)
        self._written: int = written  # rows that ever entered the ring
        self._next_first, self._next_number, self.lane = serial * self.size, int(numbers[-1]), lane
        self.finished_rows: int = rows
        self.skipped, self.moves = [], []

    def _entries(self, ids: Array) -> Array:
        """Where in `_episodes`, which is sorted by first id, the episodes of these rows are."""
        return self._episodes.columns[FIRST].searchsorted(ids, "right") - 1

    def _live_finished(self) -> Array:
        return self._finished.columns[:, self._oldest :]

    def _set_finished(self, columns: Array) -> None:
        self._finished = _Table(columns)  # in the order of their ends
        self._oldest = self._unserved = 0

    def _begin(self, env: int) -> None:
        if self._episodes.full:
            known = self._episodes.columns
            needed = known[LENGTH] > 0
            needed[self._open] = True
            self._episodes = _Table(known[:, needed])
            self._open = self._entries(known[FIRST][self._open])
        self._open[env] = self._episodes.columns.shape[1]
        self._episodes.append(
            self._next_first, env, self._next_number, self._ring + (env + 1) * self.lane, 0
        )
        self._next_number += 1
        self._next_first += self.size

    def _evict(self, rank: int) -> None:
        finished = self._live_finished()
        self.finished_rows -= self._drop(self._entries(finished[FIRST, rank]))
        finished[:, 1 : rank + 1] = finished[:, :rank]
        self._oldest += 1

    def _close_holes(self) -> None:
        finished, (old, lengths) = self._live_finished(), self.finished()
        new = lengths.cumsum() - lengths
        finished[START] = self._episodes.columns[SLOT, self._entries(finished[FIRST])] = new
        self._written = self.finished_rows
        self.moves += map(tuple, np.stack([old, new, lengths], 1)[old != new].tolist())

    def _drop(self, entry: Array) -> int:
        slot, length = self._episodes.columns[[SLOT, LENGTH], entry].tolist()
        self._episodes.columns[LENGTH, entry] = 0
        self.moves.append((slot, None, length))
        return int(length)

    def _runs(self, finished: Array, include_open: bool) -> Runs:
        entries = np.append(
            self._entries(finished[FIRST]), self._open[: include_open * self.n_envs]
        )
        first, stream, *_, length = self._episodes.columns[:, entries]
        closed, age = np.arange(len(entries)) < finished.shape[1], np.zeros_like(length)
        age[closed] = self.lane + self._written - finished[START] - length[closed]
        return Runs(stream, first, length, closed, age).select(length > 0)
