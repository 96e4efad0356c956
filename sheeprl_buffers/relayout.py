"""Moving rows between layouts: another kind of index, size or number of environments."""

import math
from collections.abc import Sequence

import numpy as np

from .aliases import Array
from .index import Arrivals, Index, count_up
from .meta import MetaTable
from .neighbours import END_FLAGS
from .snapshot import Snapshot

Share = tuple[int, int]  # which part, of how many


def relayout(
    snapshots: Sequence[Snapshot], share: Share, target: Index, meta: MetaTable
) -> list[Array]:
    """Fill `target` and `meta` with a share of the snapshots' rows, taken as one buffer's.

    Returns, for each snapshot, the new slot of each saved one, or -1.
    """
    same_streams = len(snapshots) == share[1] == 1 and snapshots[0].index.n_envs == target.n_envs
    slots, parts = [], []
    n_streams = n_runs = n_names = 0  # so far: each snapshot's are numbered on from there
    for saved in snapshots:
        slots.append(saved.index.slots(saved.index.live_ids()))
        stream, run, *others, name = _arrivals(saved, slots[-1], same_streams)
        parts.append((stream + n_streams, run + n_runs, *others, name + n_names * (name >= 0)))
        meta.take_over(saved.meta, n_names)
        n_streams, n_runs = n_streams + saved.index.n_envs, n_runs + len(run)
        n_names += int(name.max(initial=-1)) + 1
    rows = Arrivals(*map(np.concatenate, zip(*parts, strict=True)))
    mine, ids = _own_part(rows, share, target), np.full(len(rows.run), -1)
    target.clear(max(saved.index.next_id for saved in snapshots))
    ids[mine] = target.adopt(Arrivals(*(field[mine] for field in rows)), same_streams)

    moved, bounds = [], np.cumsum([len(old) for old in slots])
    for saved, old, new in zip(snapshots, slots, np.split(ids, bounds), strict=False):
        target.inherit_tangle(saved.index)
        kept = target.remaining(new) > 0
        moved.append(np.full(saved.n_slots, -1))
        moved[-1][old[kept]] = target.slots(new[kept])
    return moved


def _own_part(rows: Arrivals, share: Share, target: Index) -> slice:
    """A part is one stretch of the rows, since each cut costs the windows across it."""
    places = np.arange(len(rows.run))
    if target.by_episode:  # an episode that fits stays whole, and goes where its middle lies
        lasts, lengths = rows.episodes()
        middles = np.repeat(lasts - lengths // 2, lengths)
        places = np.where(np.repeat(lengths <= target.size, lengths), middles, places)
    part, count = share
    return slice(*(places * count).searchsorted([part * len(places), (part + 1) * len(places)]))


def _arrivals(saved: Snapshot, slots: Array, same_streams: bool) -> Arrivals:
    source, runs = saved.index, saved.index.runs()
    ends, lasts = _flag(saved, slots, END_FLAGS), runs.length.cumsum() - 1
    ends_stream = np.diff(runs.stream, append=-1) != 0
    joined = np.zeros(len(lasts), bool)  # whether a run follows on from the one before it
    if source.by_episode:
        # Each episode is a run of its own here, but whole ones can follow each other in a ring.
        begins = _flag(saved, slots, ("is_first",))[lasts[:-1] + 1]
        joined[1:] = (ends[lasts] & ~ends_stream)[:-1] & (begins | ("is_first" not in saved.types))
    goes_on = np.zeros(len(slots), bool)
    goes_on[lasts] = same_streams & ends_stream & ~runs.closed
    names = source.names(runs.first) if source.by_episode else np.full(len(lasts), -1)
    return Arrivals(
        stream=np.repeat(runs.stream, runs.length),
        run=np.repeat((~joined).cumsum(), runs.length),
        age=np.repeat(runs.age + runs.length - 1, runs.length) - count_up(runs.length),
        ends_episode=ends,
        goes_on=goes_on,
        name=np.repeat(names, runs.length),
    )


def _flag(saved: Snapshot, live: Array, keys: tuple[str, ...]) -> Array:
    flag = np.zeros(saved.n_slots, bool)
    for key in keys:
        if key in saved.types and math.prod(saved.types[key][1]) == 1:
            for slots, rows in saved.rows(key):
                flag[slots] |= rows.reshape(-1) != 0
    return flag[live]
