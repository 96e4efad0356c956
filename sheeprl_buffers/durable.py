"""Saving, restoring and closing a buffer."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import snapshot
from .aliases import Array, Batch, PathLike, Progress
from .meta import MetaTable
from .parts import Parts, in_turn
from .relayout import relayout
from .sampling import Epoch, OnlineQueue
from .snapshot import History, Snapshot


class Durable(Parts):
    @in_turn
    def save(
        self, path: PathLike, *, link_from: PathLike | None = None, progress: Progress | None = None
    ) -> None:
        """Write a snapshot to the folder `path`; one that is there already is replaced atomically.

        Only changed blocks are written. The rest are hard links into `link_from`, by default where
        this buffer last saved or loaded. `progress(done_bytes, total_bytes)` follows each block.
        """
        self._storage.check_open()
        index, history = self._index, self._history
        header = {"buffer": self._describe(), "generator": self._rng.bit_generator.state}
        arrays: Batch = {"epoch": self._epoch.pending} if self._epoch else {}
        if priorities := self._priorities:
            header["priorities"] = {"highest": priorities.highest, "samples": priorities.samples}
            arrays["priorities"] = priorities.values[index.occupied_slots()]
        if self._meta.types:
            arrays |= self._meta.to_arrays(np.sort(index.names(index.runs().first)))
        if link_from is not None:
            history = replace(history, path=Path(link_from).absolute())
        parts = self._storage, index, self._queue, arrays
        self._history = snapshot.save(Path(path).absolute(), header, *parts, history, progress)
        self._storage.mark_saved()

    def restore(self, path: PathLike, *, progress: Progress | None = None) -> None:
        """Replace this buffer's columns and rows by a snapshot's, whatever class or size saved it.

        Into the same layout, everything carries on as if never saved. Into another, the newest rows
        that fit are kept, under new ids. A `SnapshotError` leaves the buffer's rows as they were.
        """
        self._restore(Snapshot(path), progress)

    @in_turn
    def clear(self) -> None:
        """Forget every row, and keep the columns and their files."""
        self._index.clear()
        self._commit()
        if self._ledger:
            self._ledger.own_heads.clear()
        self._meta = MetaTable(self._meta.types)
        if self._priorities:
            self._priorities.reset(math.prod(self._index.grid))

    def close(self) -> None:
        """Free the rows, and remove the mapped files. Snapshots are not affected.

        Other processes that have a shared buffer keep its rows.
        """
        self._index.clear()
        self._priorities = self._ledger = None
        if not self._storage.closed:
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> dict[str, Any]:
        """What `load` needs, beside the layout, to build this buffer's built-in class again."""
        return self._options.describe()

    @in_turn
    def _restore(self, saved: Snapshot, progress: Progress | None) -> None:
        self._storage.check_open()
        if saved.types:
            self._options.check_columns(saved.types)
        if saved.meta.types != self._meta.types and (saved.meta.types or saved.index.n_stored):
            raise ValueError(
                f"{saved.path} has the meta_fields {saved.meta.types}. Restore it into an "
                "EpisodeBuffer that declares the same, or `load` it."
            )
        if self._index.n_stored:
            saved.verify()  # an empty buffer has nothing to lose, and is spared a second reading
        index, queue, moved = saved.index, saved.queue, None
        if snapshot.describe(index) != snapshot.describe(self._index):
            index, queue = copy.deepcopy(self._index), OnlineQueue(self._index.n_envs)
            moved = relayout(saved, index)
            queue.skip_all(index)

        Durable.clear(self)
        self._history = History()
        self._fill_storage(saved, index.grid[0], moved, progress)
        self._index, self._queue, self._rng = index, queue, saved.rng
        self._meta = saved.meta if saved.meta.types else self._meta
        values = saved.arrays.get("priorities", np.empty(0))
        slots = saved.index.occupied_slots()[: len(values)] if len(values) else np.empty(0, int)
        if moved is None:
            self._history = saved.history
        else:
            slots, values = moved[slots][moved[slots] >= 0], values[moved[slots] >= 0]
        self._set_priorities(slots, values, saved.highest, saved.samples)
        if self._epoch:
            self._epoch = saved.epoch if moved is None else Epoch()

    def _fill_storage(
        self, saved: Snapshot, height: int, moved: Array | None, progress: Progress | None
    ) -> None:
        storage = self._storage
        try:
            storage.reset(height)
            storage.create(saved.types or self._options.fields)
            for key, slots, rows in saved.all_rows(progress):
                if moved is not None:
                    kept = moved[slots] >= 0
                    slots, rows = moved[slots[kept]], rows[kept]
                storage.fill(slots, {key: rows})
        except BaseException:
            storage.reset(self._index.grid[0])
            storage.create(self._options.fields)
            raise
