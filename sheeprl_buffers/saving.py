"""Saving a buffer to a snapshot, and restoring it from some."""

import copy
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .aliases import Batch, PathLike, Progress, RowType
from .blocks import BlockWriter
from .manifest import write_manifest
from .parts import Parts, in_turn
from .relayout import Relayout, Share
from .snapshot import TABLE_BLOCK, Column, History, Snapshot, block_rows, cut
from .storage import row_bytes
from .system import sync_folder


class Saving(Parts):
    _saved_as: str  # the built-in class that `load` gives back

    @in_turn
    def save(
        self, path: PathLike, *, link_from: PathLike | None = None, progress: Progress | None = None
    ) -> None:
        """Write a snapshot to the folder `path`; one that is there already is replaced atomically.

        Only changed blocks are written. The rest are hard links into `link_from`, by default where
        this buffer last saved or loaded. `progress(done_bytes, total_bytes)` follows each block.
        """
        self._storage.check_open()
        path, last = Path(path).absolute(), self._history
        previous = last.path if link_from is None else Path(link_from).absolute()
        writer = BlockWriter(path, previous, last.stamps, last.saves)
        history = History(path, last.saves + 1, stamps=writer.stamps)
        content = {
            "buffer": self._describe(),
            "layout": self._index.layout,
            "generator": self._rng.bit_generator.state,
            "columns": self._write_columns(writer, history, progress),
            "tables": self._write_tables(writer),
            "arrays": self._write_arrays(writer),
            "saves": history.saves,
        }
        if priorities := self._priorities:
            content["priorities"] = {"highest": priorities.highest, "samples": priorities.samples}
        sync_folder(path / "blocks")
        write_manifest(path, content)  # the commit
        sync_folder(path)
        sync_folder(path.parent)
        writer.remove_others()
        self._history = history
        self._storage.mark_saved()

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

    def _write_columns(
        self, writer: BlockWriter, history: History, progress: Progress | None
    ) -> list[dict[str, Any]]:
        storage, occupied, known = self._storage, self._index.occupied(), self._history.names
        entries, done = [], 0
        total = (occupied[0] + len(occupied[1])) * sum(map(row_bytes, storage.types.values()))
        for key, row_type in storage.types.items():
            column, size = Column(row_type, block_rows(row_type), []), row_bytes(row_type)
            for span, slots in cut(occupied, column.block_rows):
                name = span and not storage.changed(key, *span) and known.get((key, span))
                if not name or not writer.reuse(name, len(slots) * size):
                    name = writer.write(storage.read(slots, [key])[key])
                history.names[key, span] = name
                column.names.append(name)
                done += len(slots) * size
                if progress:
                    progress(done, total)
            entries.append(column.entry(key))
        return entries

    def _write_tables(self, writer: BlockWriter) -> dict[str, Any]:
        tables = dict(sorted({**self._index.state(), "online": self._queue.cursors}.items()))
        names = writer.write_all(np.concatenate(list(tables.values())).astype("<i8"), TABLE_BLOCK)
        return {"lengths": {key: len(table) for key, table in tables.items()}, "blocks": names}

    def _write_arrays(self, writer: BlockWriter) -> list[dict[str, Any]]:
        """What the options keep beside the columns."""
        index, entries = self._index, []
        arrays: Batch = {"epoch": self._epoch.pending} if self._epoch else {}
        if self._priorities:
            arrays["priorities"] = self._priorities.values[index.occupied_slots()]
        if self._meta_fields:
            arrays |= self._meta.to_arrays(np.sort(index.names(index.runs().first)))
        for key, array in arrays.items():
            rows = block_rows(row_type := (array.dtype, array.shape[1:]))
            column = Column(row_type, rows, writer.write_all(array, rows))
            entries.append(column.entry(key) | {"length": len(array)})
        return entries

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
                for slots, rows in saved.rows(key):
                    storage.fill(slots, {key: rows})
                    done += rows.nbytes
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
