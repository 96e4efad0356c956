"""The life of a buffer's parts: made, saved, restored, pickled and closed."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import checks, snapshot
from .aliases import Array, Batch, PathLike, Progress, RowType, Seed
from .index import Index
from .options import Options
from .priorities import Priorities
from .relayout import relayout
from .sampling import OnlineQueue
from .scratch import ScratchFolder
from .snapshot import History, Snapshot
from .storage import Storage

_SMALL_PARTS = ("_index", "_queue", "_rng")


class Durable:
    """Owns the storage, index, generator and samplers' state that a `Buffer` works on."""

    _split_files = False
    _priorities: Priorities | None

    def __init__(self, index: Index, options: Options, seed: Seed) -> None:
        self._options, self._index = options, index
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._queue, self._history = OnlineQueue(index.n_envs), History()
        self._open_storage(options.memmap_dir)

    def save(
        self, path: PathLike, *, link_from: PathLike | None = None, progress: Progress | None = None
    ) -> None:
        """Write a snapshot to the folder `path`; one that is there already is replaced atomically.

        Only changed blocks are written. The rest are hard links into `link_from`, by default where
        this buffer last saved or loaded. `progress(done_bytes, total_bytes)` follows each block.
        """
        self._storage.check_open()
        header = {"buffer": self._describe(), "generator": self._rng.bit_generator.state}
        arrays: Batch = {}
        history = self._history
        if priorities := self._priorities:
            header["priorities"] = {"highest": priorities.highest, "samples": priorities.samples}
            arrays["priorities"] = priorities.values[self._index.occupied_slots()]
        if link_from is not None:
            history = replace(history, path=Path(link_from).absolute())
        parts = self._storage, self._index, self._queue, arrays
        self._history = snapshot.save(Path(path).absolute(), header, *parts, history, progress)
        self._storage.mark_saved()

    def restore(self, path: PathLike, *, progress: Progress | None = None) -> None:
        """Replace this buffer's columns and rows by a snapshot's, whatever class or size saved it.

        Into the same layout, everything carries on as if never saved. Into another, the newest rows
        that fit are kept, under new ids. A `SnapshotError` leaves the buffer's rows as they were.
        """
        self._restore(Snapshot(path), progress)

    def clear(self) -> None:
        """Forget every row, and keep the columns and their files."""
        self._index.clear()
        if self._priorities:
            self._priorities.reset(math.prod(self._index.grid))

    def close(self) -> None:
        """Free the rows, and remove the mapped files. Snapshots are not affected."""
        self._index.clear()
        self._storage.close()
        self._priorities = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        storage, slots = self._storage, self._index.occupied_slots()
        storage.check_open()
        # Copied, so that not even `copy.copy` gives two buffers one index.
        state = self.__dict__ | {name: copy.deepcopy(getattr(self, name)) for name in _SMALL_PARTS}
        if priorities := self._priorities:
            state["_priorities"] = priorities.values[slots], priorities.highest, priorities.samples
        return state | {"_storage": (storage.types, storage.read(slots)), "_history": History()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open_storage(None)
        (types, rows), slots = state["_storage"], self._index.occupied_slots()
        self._storage.create(types)
        self._storage.fill(slots, rows)
        if state["_priorities"]:
            self._set_priorities(slots, *state["_priorities"])

    def _open_storage(self, folder: PathLike | None) -> None:
        """Make the empty parts that are as large as the buffer. No `folder` means a private one."""
        options, grid = self._options, self._index.grid
        if options.device is not None:
            from .device import DeviceStorage

            self._storage: Storage = DeviceStorage(*grid, options.device)
        else:
            files = ScratchFolder(folder, options.memmap_mode) if options.memmap else None
            self._storage = Storage(*grid, files, self._split_files)
        self._priorities = Priorities(options.sampler, math.prod(grid)) if options.sampler else None

    def _set_priorities(self, slots: Array, values: Array, highest: float, samples: int) -> None:
        """Give the live rows these priorities, or the highest if their slot is not listed."""
        if priorities := self._priorities:
            index, ids = self._index, self._index.live_ids()
            by_slot = np.full(math.prod(index.grid), highest, np.float32)
            by_slot[slots] = values
            priorities.reset(len(by_slot))
            priorities.highest, priorities.samples = highest, samples
            priorities.put(index.slots(ids), ids, by_slot[index.slots(ids)])

    def _describe(self) -> dict[str, Any]:
        """What `load` needs, beside the layout, to build this buffer's built-in class again."""
        return self._options.describe()

    def _check_columns(self, types: Mapping[str, RowType]) -> None:
        """Refuse columns that this class cannot work with."""
        if self._options.frame_stack:
            checks.require_scalars(types, ["is_first"], "frame_stack")
            checks.require(types, self._options.obs_keys, "frame_stack, which stacks obs_keys,")

    def _restore(self, saved: Snapshot, progress: Progress | None) -> None:
        storage = self._storage
        storage.check_open()
        if saved.types:
            self._check_columns(saved.types)
        if self._index.n_stored:
            saved.verify()  # an empty buffer has nothing to lose, and is spared a second reading
        index, queue, moved = saved.index, saved.queue, None
        if snapshot.describe(index) != snapshot.describe(self._index):
            index, queue = copy.deepcopy(self._index), OnlineQueue(self._index.n_envs)
            moved = relayout(saved, index)
            queue.skip_all(index)

        Durable.clear(self)
        self._history = History()
        try:
            storage.reset(index.grid[0])
            storage.create(saved.types)
            for key, slots, rows in saved.all_rows(progress):
                if moved is not None:
                    kept = moved[slots] >= 0
                    slots, rows = moved[slots[kept]], rows[kept]
                storage.fill(slots, {key: rows})
        except BaseException:
            storage.reset(self._index.grid[0])
            raise
        self._index, self._queue, self._rng = index, queue, saved.rng
        if moved is None:
            self._history = saved.history
        values = saved.arrays.get("priorities", np.empty(0))
        slots = saved.index.occupied_slots()[: len(values)]
        if moved is not None:
            slots, values = moved[slots][moved[slots] >= 0], values[moved[slots] >= 0]
        self._set_priorities(slots, values, saved.highest, saved.samples)
