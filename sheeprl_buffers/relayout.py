"""Moving rows between layouts: another kind of index, size or number of environments."""

from collections.abc import Iterator, Sequence

import numpy as np

from .aliases import Array
from .draws import Epoch, OnlineQueue
from .index import Arrivals, Index, count_up
from .meta import MetaTable
from .neighbours import END_FLAGS
from .snapshot import History, Snapshot

Share = tuple[int, int]  # which part, of how many


class Relayout:
    """A share of some snapshots' rows, which reads as one snapshot in the layout of `index`."""

    def __init__(self, snapshots: Sequence[Snapshot], share: Share, index: Index) -> None:
        self.index, self.queue, self.meta = index, OnlineQueue(index.n_envs), MetaTable({})
        self.epoch, self.history = Epoch(), History()
        self.highest = max(saved.highest for saved in snapshots)
        self.samples = max(saved.samples for saved in snapshots)

        same_streams = len(snapshots) == share[1] == 1 and snapshots[0].index.n_envs == index.n_envs
        slots = [saved.index.slots(saved.index.live_ids()) for saved in snapshots]
        parts, n_streams, n_runs, n_names = [], 0, 0, 0  # each snapshot's are numbered on from here
        for saved, live in zip(snapshots, slots, strict=True):
            stream, run, *others, name = _arrivals(saved, live, same_streams)
            parts.append((stream + n_streams, run + n_runs, *others, name + n_names * (name >= 0)))
            self.meta.take_over(saved.meta, n_names)
            n_streams, n_runs = n_streams + saved.index.n_envs, n_runs + len(run)
            n_names += int(name.max(initial=-1)) + 1
        rows = Arrivals(*map(np.concatenate, zip(*parts, strict=True)))
        mine, ids = _own_part(rows, share, index), np.full(len(rows.run), -1)
        index.clear(max(saved.index.next_id for saved in snapshots))
        ids[mine] = index.adopt(Arrivals(*(field[mine] for field in rows)), same_streams)
        self.queue.skip_all(index)
        self.n_rows = index.n_stored

        self._moves = {saved: np.full(saved.n_slots, -1) for saved in snapshots}  # slot to slot
        bounds = np.cumsum([len(old) for old in slots])
        for saved, old, new in zip(snapshots, slots, np.split(ids, bounds), strict=False):
            index.inherit_tangle(saved.index)
            kept = index.remaining(new) > 0
            self._moves[saved][old[kept]] = index.slots(new[kept])

    def rows(self, key: str) -> Iterator[tuple[Array, Array]]:
        for saved, moved in self._moves.items():
            for slots, rows in saved.rows(key):
                if (kept := moved[slots] >= 0).any():
                    yield moved[slots[kept]], rows[kept]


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
    ends, lasts = saved.flag(slots, END_FLAGS), runs.length.cumsum() - 1
    ends_stream = np.diff(runs.stream, append=-1) != 0
    joined = np.zeros(len(lasts), bool)  # whether a run follows on from the one before it
    if source.by_episode:
        # Each episode is a run of its own here, but whole ones can follow each other in a ring.
        begins = saved.flag(slots, ("is_first",))[lasts[:-1] + 1]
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
