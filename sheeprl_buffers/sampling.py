"""Samplers: which rows to draw. They see rows only through an index, so they serve every class."""

import numpy as np

from .aliases import Array, Batch
from .errors import NotEnoughData
from .index import Index, Pool, count_up
from .storage import Storage

END_FLAGS = ("terminated", "truncated")


def below(rng: np.random.Generator, bound: int | Array, count: int) -> Array:
    """Uniform integers. Faster than `rng.integers`, and each takes exactly one step of `rng`."""
    return (rng.random(count) * bound).astype(np.int64)


def draw(rng: np.random.Generator, pool: Pool, count: int, wanted: str) -> Array:
    """`count` ids, uniform over the pool's legal candidates, with replacement.

    Drawing again where a candidate is illegal costs the same however full the buffer is. Only when
    that has taken as many draws as there are candidates are they all listed.
    """
    if pool.exact and pool.size:
        return pool.pick(below(rng, pool.size, count))
    found, drawn, tries = np.empty(0, np.int64), 0, count + count // 4 + 8
    while drawn < pool.size:
        ids = pool.pick(below(rng, pool.size, tries))
        found = np.concatenate([found, ids[ids >= 0]])
        if len(found) >= count:
            return found[:count]
        drawn, tries = drawn + tries, tries * 4
    ids = pool.pick(np.arange(pool.size))
    legal = ids[ids >= 0]
    if not len(legal):
        assert isinstance(rng.bit_generator, np.random.PCG64)
        rng.bit_generator.advance(-drawn % 2**128)
        raise NotEnoughData(f"The buffer holds no {wanted} yet. Add more steps before sampling.")
    chosen: Array = legal[below(rng, len(legal), count)]
    return chosen


def transition_starts(pairs: Pool, index: Index, storage: Storage) -> Pool:
    """Of rows that have a next one, those from which a transition leads to it."""

    def pick(ranks: Array) -> Array:
        ids = pairs.pick(ranks)
        legal = ids >= 0
        starts = ids[legal]
        legal[legal] = _leads_on(storage, index.slots(starts), index.slots(starts + index.stride))
        return np.where(legal, ids, -1)

    return Pool(pairs.size, pick)


def n_step_targets(
    index: Index, storage: Storage, starts: Array, n_step: int, gamma: float
) -> tuple[Array, Batch]:
    """The slots that the transitions from `starts` end at, and their returns and discounts.

    A window is cut short at its episode's end and at its run's. Only termination stops the
    bootstrap, and it does so even where the row is truncated as well.
    """
    if n_step == 1:
        lasts = index.slots(starts + index.stride)
        returns, discounts = storage.read(lasts, ["rewards"])["rewards"], np.float64(gamma)
    else:
        steps, room = np.arange(n_step + 1)[:, None], index.remaining(starts) - 1
        slots = index.slots(starts + np.minimum(steps, room) * index.stride)
        taken = (steps[1:] <= room) & _leads_on(storage, slots[:-1], slots[1:])
        taken = np.logical_and.accumulate(taken)
        rewards = storage.read(slots[1:], ["rewards"])["rewards"].reshape(taken.shape)
        returns = (np.where(taken, rewards, 0) * float(gamma) ** steps[:-1]).sum(axis=0)
        n_taken = taken.sum(axis=0)
        lasts, discounts = slots[n_taken, np.arange(len(starts))], float(gamma) ** n_taken
    return lasts, {
        "rewards": returns.astype(np.float32).reshape(-1, 1),
        "_discounts": (discounts * ~storage.flag(lasts, "terminated")).astype(np.float32)[:, None],
    }


def _leads_on(storage: Storage, slots: Array, next_slots: Array) -> Array:
    return ~(storage.flag(slots, *END_FLAGS) | storage.flag(next_slots, "is_first"))


class OnlineQueue:
    """Serves each stream's new rows once, as windows laid end to end, oldest first.

    It is only a cursor per stream, so adding costs nothing and the window length may vary. The tail
    of a closed run is served as the run's last full window.
    """

    def __init__(self, n_envs: int) -> None:
        self.cursors: Array = np.zeros(n_envs, np.int64)  # the lowest id not yet served

    def skip_all(self, index: Index) -> None:
        runs = index.runs()
        np.maximum.at(self.cursors, runs.stream, runs.last(index.stride) + index.stride)

    def serve(
        self, index: Index, starts: Array, length: int, span: int, pad: bool, closed_only: bool
    ) -> None:
        """Replace the first of `starts` by new windows of `length` rows, which need `span` rows."""
        served = 0
        while served < len(starts):
            new = self._advance(index, len(starts) - served, length, span, closed_only)
            if not len(new):
                return
            new = new[index.remaining(new) >= (1 if pad else span)]
            starts[served : served + len(new)] = new
            served += len(new)

    def _advance(
        self, index: Index, count: int, length: int, span: int, closed_only: bool
    ) -> Array:
        runs = index.runs_from(self.cursors, count)
        done = np.maximum(self.cursors[runs.stream] - runs.first, 0) // index.stride
        left = runs.length - done
        whole = np.maximum(left - span + length, 0) // length
        with_tail = np.maximum(-((span - length - left) // length), 1) * (left > 0)
        n_windows = np.where(runs.closed, with_tail, 0 if closed_only else whole)

        listed = np.minimum(n_windows, count)
        run, nth = np.repeat(np.arange(len(listed)), listed), count_up(listed)
        runs, offsets = runs.select(run), done[run] + nth * length
        ends = np.where(runs.closed & (nth == n_windows[run] - 1), runs.length, offsets + length)
        oldest = (runs.first + offsets * index.stride).argsort()[:count]
        np.maximum.at(self.cursors, runs.stream[oldest], (runs.first + ends * index.stride)[oldest])
        offsets = np.minimum(offsets, np.maximum(runs.length - span, 0))
        starts: Array = (runs.first + offsets * index.stride)[oldest]
        return starts
