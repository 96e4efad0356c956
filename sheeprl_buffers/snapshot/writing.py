"""Writing a snapshot: link the files that still hold, write the others, commit the manifest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import Array, Batch, Progress, RowType
from sheeprl_buffers.snapshot.blocks import BlockWriter
from sheeprl_buffers.snapshot.manifest import write_manifest
from sheeprl_buffers.snapshot.patches import Patch, SavedColumn, pack, patch_bytes
from sheeprl_buffers.snapshot.reading import TABLE_BLOCK, Column, SaveRecord, block_rows, pieces
from sheeprl_buffers.storage import row_bytes
from sheeprl_buffers.system import sync_folder

Read = Callable[[str, Array], Array]  # a column's rows, by its key and their slots


@dataclass(frozen=True)
class FrozenState:
    """A copy of all of a buffer's state at one moment, but for its rows."""

    settings: dict[str, Any]  # the manifest's keys that name no files
    types: dict[str, RowType]
    occupied: tuple[int, Array]
    tables: Batch
    arrays: Batch


class SnapshotWriter:
    """`link` takes over the files that still hold, and `write` adds the rest and commits."""

    def __init__(
        self, state: FrozenState, record: SaveRecord, path: Path, previous: Path | None
    ) -> None:
        self._state, self._record, self._path, self._previous = state, record, path, previous
        self._save, self._columns = record.saves + 1, dict[str, SavedColumn]()
        bound, others = state.occupied
        self._done, self._total = (
            0,
            (bound + len(others)) * sum(map(row_bytes, state.types.values())),
        )

    def link(self, progress: Progress) -> None:
        record = self._record
        self._files = BlockWriter(self._path, self._previous, record.stamps, record.saves)
        for key, row_type in self._state.types.items():
            rows, bound = block_rows(row_type), self._state.occupied[0]
            column = self._columns[key] = SavedColumn.blank(row_type, rows, bound, self._save)
            if key in record.columns:
                column.inherit(record.columns[key], self._save)
            self._link_blocks(column, progress)
            self._link_patches(column)

    def needed(self, key: str) -> list[Array]:
        """The slots that `write` will read from a column, a file at a time."""
        column = self._columns[key]
        blocks = map(column.slots_of, self._new_blocks(column))
        return [*blocks, *self._open_episodes(column), *self._new_patches(column)]

    def write(self, read: Read, progress: Progress) -> None:
        content = self._state.settings | {
            "columns": [self._write_column(key, read, progress) for key in self._columns],
            "tables": self._write_tables(),
            "arrays": [self._write_array(*pair) for pair in self._state.arrays.items()],
            "saves": self._save,
        }
        sync_folder(self._path / "blocks")
        write_manifest(self._path, content)  # the commit
        sync_folder(self._path)
        sync_folder(self._path.parent)
        self._files.remove_others()
        record = self._record
        record.path, record.saves = self._path, self._save
        record.columns, record.stamps = self._columns, self._files.stamps

    def _link_blocks(self, column: SavedColumn, progress: Progress) -> None:
        for block in np.flatnonzero(column.block_saves < self._save).tolist():
            n_bytes = len(column.slots_of(block)) * row_bytes(column.row_type)
            if self._files.reuse(column.names[block], n_bytes):
                self._advance(n_bytes, progress)
            else:
                column.block_saves[block] = self._save

    def _link_patches(self, column: SavedColumn) -> None:
        earlier, column.patches = column.patches, []
        for patch in earlier:
            if len(slots := patch.slots[column.applies(patch)]):
                if self._files.reuse(patch.name, len(patch.slots) * patch_bytes(column.row_type)):
                    column.patches.append(patch)
                else:
                    column.changed[slots] = True

    def _new_blocks(self, column: SavedColumn) -> list[int]:
        return np.flatnonzero(column.block_saves == self._save).tolist()

    def _open_episodes(self, column: SavedColumn) -> Iterator[Array]:
        return pieces(self._state.occupied[1], column.block_rows)

    def _new_patches(self, column: SavedColumn) -> Iterator[Array]:
        slots = column.changed.nonzero()[0]
        is_linked = column.block_saves[slots // column.block_rows] < self._save
        return pieces(slots[is_linked], column.block_rows)

    def _write_column(self, key: str, read: Read, progress: Progress) -> dict[str, Any]:
        def write_block(slots: Array) -> str:
            name = self._files.write(rows := read(key, slots))
            self._advance(rows.nbytes, progress)
            return name

        column = self._columns[key]
        for block in self._new_blocks(column):
            column.names[block] = write_block(column.slots_of(block))
        names = [*column.names, *map(write_block, self._open_episodes(column))]
        for slots in self._new_patches(column):
            name = self._files.write(pack(slots, read(key, slots)))
            column.patches.append(Patch(name, self._save, slots))
            self._advance(0, progress)  # these rows were counted with their blocks
        column.changed[:] = False
        entry = Column(column.row_type, column.block_rows, names).entry(key)
        if column.patches:
            entry["block_saves"] = column.block_saves.tolist()
            entry["patches"] = [[name, save, len(slots)] for name, save, slots in column.patches]
        return entry

    def _write_tables(self) -> dict[str, Any]:
        tables = dict(sorted(self._state.tables.items()))
        joined = np.concatenate(list(tables.values())).astype("<i8")
        names = list(map(self._files.write, pieces(joined, TABLE_BLOCK)))
        return {"lengths": {key: len(table) for key, table in tables.items()}, "blocks": names}

    def _write_array(self, key: str, array: Array) -> dict[str, Any]:
        rows = block_rows(row_type := (array.dtype, array.shape[1:]))
        names = list(map(self._files.write, pieces(array, rows)))
        return Column(row_type, rows, names).entry(key) | {"length": len(array)}

    def _advance(self, n_bytes: int, progress: Progress) -> None:
        self._done += n_bytes
        progress(self._done, self._total)
