"""Saving a buffer to a snapshot, and restoring it from some."""

import copy
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .aliases import Batch, PathLike, Progress, RowType
from .parts import Parts, in_turn
from .pending import PendingSave
from .relayout import Relayout, Share
from .snapshot import History, Snapshot
from .storage import row_bytes
from .writing import Cut, SnapshotWriter


class Saving(Parts):
    _saved_as: str  # the built-in class that `load` gives back

    @in_turn
    def save(
        self, path: PathLike, *, link_from: PathLike | None = None, progress: Progress | None = None
    ) -> None:
        """Write a snapshot to the folder `path`; one that is there already is replaced atomically.

        Its cost is about that of the changed rows. The rest are hard links into `link_from`, by
        default the last snapshot saved or loaded. `progress(done_bytes, total_bytes)` reports.
        """
        writer, progress = self._freeze(path, link_from), progress or (lambda done, total: None)
        writer.link(progress)
        writer.write(lambda key, slots: self._storage.read(slots, [key])[key], progress)

    @in_turn
    def begin_save(
        self, path: PathLike, *, link_from: PathLike | None = None, max_bytes: int = 2**30
    ) -> PendingSave:
        """`save` in two halves: this freezes the buffer's state, and the result's `write` saves it.

        The buffer stays in use meanwhile, and copies the rows that it overwrites before they are
        written. A call that would take those copies past `max_bytes` waits for the save to end.

        >>> import tempfile
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> from sheeprl_buffers import ReplayBuffer, load
        >>> buffer = ReplayBuffer(1)
        >>> buffer.store(x=1)
        >>> with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        ...     writing = threads.submit(buffer.begin_save(folder).write)
        ...     buffer.store(x=2)
        ...     writing.result()
        ...     load(folder).get_all_rows()
        {'x': array([1])}
        """
        if not isinstance(max_bytes, int | np.integer) or max_bytes < 0:
            raise ValueError(f"max_bytes must be a whole number from 0 up, got {max_bytes!r}.")
        return PendingSave(self._freeze(path, link_from), self._storage, int(max_bytes))

    def restore(
        self,
        path: PathLike | Iterable[PathLike],
        *,
        share: Share = (0, 1),
        progress: Progress | None = None,
    ) -> None:
        """Replace this buffer's columns and rows by a snapshot's, whatever class or size saved it.

        Into the same layout, everything carries on as if never saved. Into another, the newest rows
        that fit are kept, under new ids. A `SnapshotError` leaves the buffer's rows as they were.

        Several paths count as one snapshot with all their streams. `share=(index, count)` takes one
        of `count` near-equal parts of the rows, so that many like buffers get each row once.
        """
        paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
        if not paths or len({each.resolve() for each in paths}) < len(paths):
            raise ValueError(f"restore needs one snapshot or several different ones, got {path}.")
        match share:
            case (int() | np.integer() as part, int() | np.integer() as count) if 0 <= part < count:
                return self._restore([Snapshot(each) for each in paths], share, progress)
        raise ValueError(f"share must be (index, count) with 0 <= index < count, got {share!r}.")

    def _describe(self) -> dict[str, Any]:
        """What `load` needs, beside the layout, to build this buffer's built-in class again."""
        settings: dict[str, Any] = {"class": self._saved_as, "obs_keys": self.obs_keys}
        settings |= {"frame_stack": self._frame_stack, "validation": self._validation}
        if self.sampler:
            settings["sampler"] = {"kind": type(self.sampler).__name__, **asdict(self.sampler)}
        return settings

    def _freeze(self, path: PathLike, link_from: PathLike | None) -> SnapshotWriter:
        storage, history = self._storage, self._history
        storage.check_open()
        storage.finish_save()
        previous = history.path if link_from is None else Path(link_from).absolute()
        # The history keeps the changes until a save succeeds, so one that fails forgets none.
        for key, column in history.columns.items():
            column.changed |= storage.changed(key, column.bound)
        storage.mark_saved()
        return SnapshotWriter(self._take_cut(), history, Path(path).absolute(), previous)

    def _take_cut(self) -> Cut:
        index = self._index
        settings = {
            "buffer": self._describe(),
            "layout": index.layout,
            "generator": self._rng.bit_generator.state,
        }
        arrays: Batch = {"epoch": self._epoch.pending.copy()} if self._epoch else {}
        if priorities := self._priorities:
            settings["priorities"] = {"highest": priorities.highest, "samples": priorities.samples}
            arrays["priorities"] = priorities.values[index.occupied_slots()]
        if self._meta_fields:
            arrays |= self._meta.to_arrays(np.sort(index.names(index.runs().first)))
        tables = copy.deepcopy({**index.state(), "online": self._queue.cursors})
        return Cut(settings, dict(self._storage.types), index.occupied(), tables, arrays)

    @in_turn
    def _restore(self, snapshots: list[Snapshot], share: Share, progress: Progress | None) -> None:
        types, whole = self._check_snapshots(snapshots), len(snapshots) == share[1] == 1
        saved: Snapshot | Relayout = snapshots[0]
        if not whole or saved.index.layout != self._index.layout:
            saved = Relayout(snapshots, share, copy.deepcopy(self._index))
        Parts.clear(self)
        storage, self._history = self._storage, History()
        try:
            storage.reset(saved.index.grid[0])
            storage.create(types)
            done, total = 0, saved.n_rows * sum(map(row_bytes, types.values()))
            for key in types:
                end = done + saved.n_rows * row_bytes(types[key])
                for slots, rows in saved.rows(key):
                    storage.fill(slots, {key: rows})
                    done = min(done + rows.nbytes, end)  # the rows of patches come a second time
                    if progress:
                        progress(done, total)
        except BaseException:
            storage.reset(self._index.grid[0])
            storage.create(self._fields)
            raise
        self._index, self._queue, self._history = saved.index, saved.queue, saved.history
        self._epoch = self._epoch and saved.epoch
        self._meta.take_over(saved.meta, 0)
        if priorities := self._priorities:
            priorities.highest, priorities.samples = saved.highest, saved.samples
            priorities.start_over(saved.index, saved.rows("_priorities"))
        if whole:  # otherwise the buffers that share the rows would all have one generator
            self._rng = snapshots[0].rng

    def _check_snapshots(self, snapshots: list[Snapshot]) -> dict[str, RowType]:
        """Returns the columns, which they must agree on."""
        self._storage.check_open()
        types = next((saved.types for saved in snapshots if saved.types), self._fields)
        if types:
            self._check_columns(types)
        for saved in snapshots:
            if saved.types and saved.types != types:
                raise ValueError(f"{saved.path} has the columns {saved.types}, the others {types}.")
            if saved.meta.types != self._meta.types and (saved.meta.types or saved.index.n_stored):
                raise ValueError(
                    f"{saved.path} has the meta_fields {saved.meta.types}. Restore it into an "
                    "EpisodeBuffer that declares the same, or `load` it."
                )
            if self._index.n_stored:
                saved.verify()  # an empty buffer, with nothing to lose, is spared a second reading
        return types
