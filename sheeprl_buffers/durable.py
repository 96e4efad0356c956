"""The life of a buffer's parts: made, saved, restored, pickled and closed."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import snapshot
from .aliases import PathLike, Progress, RowType, Seed
from .index import Index
from .relayout import relayout
from .sampling import OnlineQueue
from .scratch import ScratchFolder, check_mode
from .snapshot import History, Snapshot
from .storage import Storage


class Durable:
    """Owns the storage, index, generator and online queue that a `Buffer` works on."""

    _split_files = False

    def __init__(
        self, index: Index, memmap: bool, memmap_dir: PathLike | None, memmap_mode: str, seed: Seed
    ) -> None:
        if memmap:
            check_mode(memmap_mode)
            if memmap_dir is None:
                raise ValueError("memmap=True needs a memmap_dir to keep the files in.")
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._index, self._queue, self._history = index, OnlineQueue(index.n_envs), History()
        folder = ScratchFolder(memmap_dir, memmap_mode) if memmap else None
        self._storage = Storage(*index.grid, folder, self._split_files)

    def save(
        self, path: PathLike, *, link_from: PathLike | None = None, progress: Progress | None = None
    ) -> None:
        """Write a snapshot to the folder `path`; one that is there already is replaced atomically.

        Only changed blocks are written. The rest are hard links into `link_from`, by default where
        this buffer last saved or loaded. `progress(done_bytes, total_bytes)` follows each block.
        """
        self._storage.check_open()
        header = {"buffer": self._options(), "generator": self._rng.bit_generator.state}
        history = self._history
        if link_from is not None:
            history = replace(history, path=Path(link_from).absolute())
        self._history = snapshot.save(
            Path(path).absolute(),
            header,
            self._storage,
            self._index,
            self._queue,
            history,
            progress,
        )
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

    def close(self) -> None:
        """Free the rows, and remove the mapped files. Snapshots are not affected."""
        self._index.clear()
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        storage = self._storage
        storage.check_open()
        bound, others = self._index.occupied()
        slots = np.append(np.arange(bound), others)
        rows = storage.types, storage.read(slots), storage.folder and storage.folder.mode
        # Copied, so that not even `copy.copy` gives two buffers one index.
        parts = {name: copy.deepcopy(getattr(self, name)) for name in ("_index", "_queue", "_rng")}
        return self.__dict__ | parts | {"_storage": rows, "_history": History()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        types, rows, mode = state["_storage"]
        folder = ScratchFolder(None, mode) if mode else None
        self._storage = Storage(*self._index.grid, folder, self._split_files)
        self._storage.create(types)
        bound, others = self._index.occupied()
        self._storage.fill(np.append(np.arange(bound), others), rows)

    def _options(self) -> dict[str, Any]:
        """What `load` needs, beside the layout, to build this buffer's built-in class again."""
        raise NotImplementedError

    def _check_columns(self, types: Mapping[str, RowType]) -> None:
        """Refuse columns that this class cannot work with."""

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

        self._index.clear()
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
