"""Moving rows between layouts: another kind of index, size or number of environments."""

import math

import numpy as np

from .aliases import Array
from .index import Arrivals, Index, count_up
from .neighbours import END_FLAGS
from .snapshot import Snapshot


def relayout(snapshot: Snapshot, target: Index) -> Array:
    """Fill `target` from the snapshot's index. Returns each saved slot's new one, or -1."""
    source = snapshot.index
    runs = source.runs()
    slots = source.slots(runs.ids(source.stride))
    n_slots = max(source.occupied()[0], int(slots.max(initial=0)) + 1)
    ends = _flag(snapshot, n_slots, END_FLAGS)[slots]
    lasts = runs.length.cumsum() - 1
    ends_stream = np.diff(runs.stream, append=-1) != 0

    joined = np.zeros(len(lasts), bool)  # whether a run follows on from the one before it
    if source.pads:
        # Each episode is a run of its own here, but whole ones can follow each other in a ring.
        begins = _flag(snapshot, n_slots, ("is_first",))[slots[lasts[:-1] + 1]]
        joined[1:] = (ends[lasts] & ~ends_stream)[:-1] & (
            begins | ("is_first" not in snapshot.types)
        )

    same_streams = source.n_envs == target.n_envs
    goes_on = np.zeros(len(slots), bool)
    goes_on[lasts] = same_streams & ends_stream & ~runs.closed
    ages = np.repeat(runs.age + runs.length - 1, runs.length) - count_up(runs.length)
    stream, run = np.repeat(runs.stream, runs.length), np.repeat((~joined).cumsum(), runs.length)

    target.clear(source.next_id)
    names = np.repeat(source.names(runs.first), runs.length) if source.pads else None
    ids = target.adopt(Arrivals(stream, run, ages, ends, goes_on, names, same_streams))
    target.inherit_tangle(source)
    kept = target.remaining(ids) > 0
    moved = np.full(n_slots, -1)
    moved[slots[kept]] = target.slots(ids[kept])
    return moved


def _flag(snapshot: Snapshot, n_slots: int, keys: tuple[str, ...]) -> Array:
    flag = np.zeros(n_slots, bool)
    for key in keys:
        if key in snapshot.types and math.prod(snapshot.types[key][1]) == 1:
            for slots, rows in snapshot.rows(key):
                flag[slots] |= rows.reshape(-1) != 0
    return flag
