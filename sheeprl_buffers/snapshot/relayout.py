"""Moving rows between layouts: another kind of index, size or number of environments."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.index import IncomingRows, Index, joined_ranges
from sheeprl_buffers.sampling import OnlineQueue
from sheeprl_buffers.snapshot.reading import SaveRecord, Snapshot
from sheeprl_buffers.storage import END_FLAGS, MetaTable

Share = tuple[int, int]  # which part, of how many


class Relayout:
    """A share of some snapshots' rows, which reads as one snapshot in the layout of `index`."""

    def __init__(self, snapshots: Sequence[Snapshot], share: Share, index: Index) -> None:
        self.index, self.queue, self.meta = index, OnlineQueue(index.n_envs), MetaTable({})
        self.record = SaveRecord()

        same_streams = len(snapshots) == share[1] == 1 and snapshots[0].index.n_envs == index.n_envs
        slots = [saved.index.slots(saved.index.live_ids()) for saved in snapshots]
        # Each snapshot's streams, runs and episodes are numbered on from those before it.
        parts, n_streams, n_runs, n_episodes = [], 0, 0, 0
        for saved, live in zip(snapshots, slots, strict=True):
            stream, run, *others, number = _incoming_rows(saved, live, same_streams)
            shifted = number + n_episodes * (number >= 0)
            parts.append((stream + n_streams, run + n_runs, *others, shifted))
            self.meta.merge(saved.meta, n_episodes)
            n_streams, n_runs = n_streams + saved.index.n_envs, n_runs + len(run)
            n_episodes += int(number.max(initial=-1)) + 1
        rows = IncomingRows(*map(np.concatenate, zip(*parts, strict=True)))
        mine, ids = _own_part(rows, share, index), np.full(len(rows.run), -1)
        index.clear(max(saved.index.next_id for saved in snapshots))
        ids[mine] = index.fill_from(IncomingRows(*(field[mine] for field in rows)), same_streams)
        self.queue.skip_all(index)
        self.n_rows = index.n_stored

        self._moves = {saved: np.full(saved.n_slots, -1) for saved in snapshots}  # slot to slot
        bounds = np.cumsum([len(old) for old in slots])
        for saved, old, new in zip(snapshots, slots, np.split(ids, bounds), strict=False):
            index.inherit_interleaving(saved.index)
            kept = index.remaining(new) > 0
            self._moves[saved][old[kept]] = index.slots(new[kept])

    @property
    def sampler_state(self) -> dict[str, Any]:
        """Priorities follow their rows. An epoch lists old ids, so it is left behind."""
        states = {
            saved: saved.sampler_state for saved in self._moves if "priorities" in saved.arrays
        }
        if not states:
            return {}
        highest = max(state["highest"] for state in states.values())
        by_slot = np.full(math.prod(self.index.grid), highest, np.float32)
        for saved, state in states.items():
            slots = self._moves[saved][saved.index.occupied_slots()]
            by_slot[slots[slots >= 0]] = state["priorities"][slots >= 0]
        return {
            "highest": highest,
            "samples": max(state["samples"] for state in states.values()),
            "priorities": by_slot[self.index.occupied_slots()],
        }

    def rows(self, key: str) -> Iterator[tuple[Array, Array]]:
        for saved, moved in self._moves.items():
            for slots, rows in saved.rows(key):
                if (kept := moved[slots] >= 0).any():
                    yield moved[slots[kept]], rows[kept]


def _own_part(rows: IncomingRows, share: Share, target: Index) -> slice:
    """A part is one stretch of the rows, since each cut costs the windows across it."""
    places = np.arange(len(rows.run))
    if target.by_episode:  # an episode that fits stays whole, and goes where its middle lies
        lasts, lengths = rows.episodes()
        middles = np.repeat(lasts - lengths // 2, lengths)
        places = np.where(np.repeat(lengths <= target.size, lengths), middles, places)
    part, count = share
    return slice(*(places * count).searchsorted([part * len(places), (part + 1) * len(places)]))


def _incoming_rows(saved: Snapshot, slots: Array, same_streams: bool) -> IncomingRows:
    source, runs = saved.index, saved.index.runs()
    ends, lasts = saved.flag(slots, END_FLAGS), runs.length.cumsum() - 1
    ends_stream = np.diff(runs.stream, append=-1) != 0
    joined = np.zeros(len(lasts), bool)  # whether a run follows on from the one before it
    if source.by_episode:
        # Each episode is a run of its own here, but whole ones can follow each other in a ring.
        begins = saved.flag(slots, ("is_first",))[lasts[:-1] + 1]
        joined[1:] = (ends[lasts] & ~ends_stream)[:-1] & (begins | ("is_first" not in saved.types))
    continues = np.zeros(len(slots), bool)
    continues[lasts] = same_streams & ends_stream & ~runs.closed
    numbers = source.episode_numbers(runs.first) if source.by_episode else np.full(len(lasts), -1)
    return IncomingRows(
        stream=np.repeat(runs.stream, runs.length),
        run=np.repeat((~joined).cumsum(), runs.length),
        age=np.repeat(runs.age + runs.length - 1, runs.length) - joined_ranges(runs.length),
        ends_episode=ends,
        continues=continues,
        number=np.repeat(numbers, runs.length),
    )
