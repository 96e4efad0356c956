"""Rejection sampling: draw candidates, and draw again in place of those that a filter refuses."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.errors import NotEnoughData
from sheeprl_buffers.index import Candidates, EpisodeIndex
from sheeprl_buffers.sampling.sum_tree import SumTree

Filter = Callable[[Array], Array]  # which of these ids may be drawn
FILTER_AT_ONCE = 2**15  # a filter may look at a long window for each id


def random_below(
    rng: np.random.Generator, bound: int | Array, count: int | tuple[int, ...]
) -> Array:
    """Uniform integers. Faster than `rng.integers`, and each takes exactly one step of `rng`."""
    return (rng.random(count) * bound).astype(np.int64)


def by_weight(rng: np.random.Generator, weights: Array, count: int) -> Array:
    """Places in `weights`, each with a chance in proportion to its weight."""
    bounds = weights.cumsum(dtype=np.float64)
    return bounds[:-1].searchsorted(rng.random(count) * bounds[-1], "right")


def draw(
    rng: np.random.Generator,
    candidates: Candidates,
    filters: Sequence[Filter],
    count: int,
    wanted: str,
    tree: SumTree | None = None,
) -> Array:
    """Draw `count` ids that pass `filters`, with replacement: evenly, or by the leaves of `tree`.

    Drawing again where a candidate is illegal costs the same however full the buffer is. Only when
    that has taken as many draws as there are candidates are they all listed.
    """
    if candidates.size and not filters:
        return candidates.pick(random_below(rng, candidates.size, count))
    found, drawn = np.empty(0, np.int64), 0
    tries = count + count // (64 if tree else 8) + 4  # a tree's draws cost more, and fail less
    while drawn < candidates.size:
        ranks = tree.find(rng.random(tries)) if tree else random_below(rng, candidates.size, tries)
        ids = passing(candidates.pick(ranks), filters)
        found = np.concatenate([found, ids]) if drawn else ids
        if len(found) >= count:
            return found[:count]
        drawn += tries
        tries = min((count - len(found) + 4) * 2 * drawn // (len(found) + 1), candidates.size)
    ranks = np.flatnonzero(tree.leaves) if tree else np.arange(candidates.size)
    ids = candidates.pick(ranks)
    legal = passing(ids, filters)
    if not len(legal):
        raise_not_enough(rng, drawn, wanted + " with a priority above zero" * bool(tree))
    if tree:
        return legal.take(by_weight(rng, tree.leaves[ranks[np.isin(ids, legal)]], count))
    return legal.take(random_below(rng, len(legal), count))


def rewind(rng: np.random.Generator, drawn: int) -> None:
    """Undo the drawing of that many numbers."""
    assert isinstance(rng.bit_generator, np.random.PCG64)
    rng.bit_generator.advance(-drawn % 2**128)


def raise_not_enough(rng: np.random.Generator, drawn: int, wanted: str) -> NoReturn:
    rewind(rng, drawn)  # so that a refused sample changes nothing
    raise NotEnoughData(f"The buffer holds no {wanted} yet. Add more steps before sampling.")


def passing(ids: Array, filters: Sequence[Filter]) -> Array:
    """The ids that are not -1 and pass every filter. A filter sees what passed the earlier ones."""
    if len(ids) > FILTER_AT_ONCE:
        return np.concatenate([passing(half, filters) for half in np.array_split(ids, 2)])
    ids = ids[ids >= 0]
    for accepts in filters:
        ids = ids[accepts(ids)]
    return ids


def starts_favouring_ends(index: EpisodeIndex, span: int) -> Candidates:
    """The starts of `span` rows, with each episode's last one `span` more times."""
    rows, episodes = index.starts(span), index.episodes(include_open=True)

    def pick(ranks: Array) -> Array:
        ids, extra = np.empty_like(ranks), ranks >= rows.size
        firsts = episodes.pick((ranks[extra] - rows.size) // span)
        ids[extra] = firsts + np.maximum(index.remaining(firsts) - span, 0)
        ids[~extra] = rows.pick(ranks[~extra])
        return ids

    return Candidates(rows.size + span * episodes.size, pick)
