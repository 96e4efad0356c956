"""Which ids to draw. Rows are seen only through an index, so this serves every class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from .aliases import Array
from .errors import NotEnoughData
from .index import Index, Pool, count_up

Test = Callable[[Array], Array]  # which of these ids may be drawn
_GOLDEN = (5**0.5 - 1) / 2
_SIFT_AT_ONCE = 2**15  # a test may look at a long window for each id


def below(rng: np.random.Generator, bound: int | Array, count: int | tuple[int, ...]) -> Array:
    """Uniform integers. Faster than `rng.integers`, and each takes exactly one step of `rng`."""
    return (rng.random(count) * bound).astype(np.int64)


def by_weight(rng: np.random.Generator, weights: Array, count: int) -> Array:
    """Places in `weights`, each with a chance in proportion to its weight."""
    bounds = weights.cumsum(dtype=np.float64)
    return bounds[:-1].searchsorted(rng.random(count) * bounds[-1], "right")


def held_out(names: Array, fraction: float) -> Array:
    """Multiples of the golden ratio spread evenly, so any stretch of episodes has its share."""
    return (names + 1) * _GOLDEN % 1 < fraction


def draw(
    rng: np.random.Generator, pool: Pool, tests: Sequence[Test], count: int, wanted: str
) -> Array:
    """`count` of the pool's ids that pass `tests`, with replacement. Without any, all are legal.

    Drawing again where a candidate is illegal costs the same however full the buffer is. Only when
    that has taken as many draws as there are candidates are they all listed.
    """
    if pool.size and not tests:
        return pool.pick(below(rng, pool.size, count))
    tree, found, drawn = pool.tree, np.empty(0, np.int64), 0
    tries = count + count // (64 if tree else 8) + 4  # a tree's draws cost more, and fail less
    while drawn < pool.size:
        ranks = tree.find(rng.random(tries)) if tree else below(rng, pool.size, tries)
        ids = sift(pool.pick(ranks), tests)
        found = np.concatenate([found, ids]) if drawn else ids
        if len(found) >= count:
            return found[:count]
        drawn += tries
        tries = min((count - len(found) + 4) * 2 * drawn // (len(found) + 1), pool.size)
    ranks = np.flatnonzero(tree.leaves) if tree else np.arange(pool.size)
    ids = pool.pick(ranks)
    legal = sift(ids, tests)
    if not len(legal):
        give_up(rng, drawn, wanted + " with a priority above zero" * bool(tree))
    if tree:
        return legal.take(by_weight(rng, tree.leaves[ranks[np.isin(ids, legal)]], count))
    return legal.take(below(rng, len(legal), count))


def take_back(rng: np.random.Generator, drawn: int) -> None:
    assert isinstance(rng.bit_generator, np.random.PCG64)
    rng.bit_generator.advance(-drawn % 2**128)


def give_up(rng: np.random.Generator, drawn: int, wanted: str) -> NoReturn:
    take_back(rng, drawn)  # so that a refused sample changes nothing
    raise NotEnoughData(f"The buffer holds no {wanted} yet. Add more steps before sampling.")


def sift(ids: Array, tests: Sequence[Test]) -> Array:
    """The ids that are not -1 and pass every test. A test sees only what passed those before it."""
    if len(ids) > _SIFT_AT_ONCE:
        return np.concatenate([sift(half, tests) for half in np.array_split(ids, 2)])
    ids = ids[ids >= 0]
    for test in tests:
        ids = ids[test(ids)]
    return ids


@dataclass(frozen=True)
class WithoutReplacement:
    """Draw by epochs: every row that can be drawn when an epoch begins comes once, in random order.

    A batch that ends one epoch is filled from the next. `sample` gains `_ids`.

    >>> from sheeprl_buffers import ReplayBuffer
    >>> buffer = ReplayBuffer(8, sampler=WithoutReplacement())
    >>> buffer.add({"x": np.arange(4)[:, None]})
    >>> sorted(buffer.sample(4)["x"][0].tolist())
    [0, 1, 2, 3]
    """


class Epoch:
    def __init__(self) -> None:
        self.pending: Array = np.empty(0, np.int64)  # the ids that have yet to be drawn

    def draw(
        self, rng: np.random.Generator, index: Index, tests: Sequence[Test], count: int, wanted: str
    ) -> Array:
        """The next `count` ids that pass `tests`; the others lose their turn."""
        found, pending, reach = np.empty(0, np.int64), self.pending, count
        while len(found) < count:
            if not len(pending):
                ids = sift(index.live_ids(), tests)
                if not len(ids):
                    give_up(rng, 0, wanted)
                pending = ids[rng.random(len(ids)).argsort()]
            legal = sift(pending[:reach], tests)[: count - len(found)]
            found = np.append(found, legal)
            if len(found) == count:
                reach = int((pending[:reach] == legal[-1]).argmax()) + 1
            pending = pending[reach:]
            reach = min(reach * 2, _SIFT_AT_ONCE + count)
        self.pending = pending
        return found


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
        self, index: Index, starts: Array, length: int, span: int, pad: bool, tests: Sequence[Test]
    ) -> int:
        """Replace the first of `starts` by new windows of `length` rows, which need `span` rows.

        Returns how many it replaced.
        """
        served = 0
        while served < len(starts):
            new = self._advance(index, len(starts) - served, length, span, pad)
            if not len(new):
                break
            new = sift(new, tests)
            starts[served : served + len(new)] = new
            served += len(new)
        return served

    def _advance(self, index: Index, count: int, length: int, span: int, pad: bool) -> Array:
        runs = index.runs_from(self.cursors, count)
        done = np.maximum(self.cursors[runs.stream] - runs.first, 0) // index.stride
        left = runs.length - done
        whole = np.maximum(left - span + length, 0) // length
        with_tail = np.maximum(-((span - length - left) // length), 1) * (left > 0)
        closed_only = index.by_episode and not pad  # as `EpisodeBuffer.sample` asks
        n_windows = np.where(runs.closed, with_tail, 0 if closed_only else whole)

        listed = np.minimum(n_windows, count)
        run, nth = np.repeat(np.arange(len(listed)), listed), count_up(listed)
        runs, offsets = runs.select(run), done[run] + nth * length
        ends = np.where(runs.closed & (nth == n_windows[run] - 1), runs.length, offsets + length)
        oldest = (runs.first + offsets * index.stride).argsort()[:count]
        np.maximum.at(self.cursors, runs.stream[oldest], (runs.first + ends * index.stride)[oldest])
        offsets = np.minimum(offsets, np.maximum(runs.length - span, 0))
        return (runs.first + offsets * index.stride)[oldest]
