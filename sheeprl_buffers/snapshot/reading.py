"""The layout of a snapshot, and the checked reading of one. See docs/snapshot-format.md."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch, PathLike, RowType
from sheeprl_buffers.errors import SnapshotError
from sheeprl_buffers.index import MAX_ID, Index, empty_index, in_range
from sheeprl_buffers.sampling import OnlineQueue
from sheeprl_buffers.snapshot import blocks, manifest
from sheeprl_buffers.snapshot.patches import Patch, SavedColumn, patch_bytes, unpack
from sheeprl_buffers.storage import MetaTable, row_bytes

MAX_ENVS = 2**20
MAX_SLOTS = 2**40
MAX_COLUMN_BYTES = 2**50
MAX_BLOCK_BYTES = 2**30
MAX_TABLE_ENTRIES = 2**27
TABLE_BLOCK = 2**18  # entries
_DTYPE = re.compile(r"[<>|][biufc]\d{1,2}")
_SIGNS_OF_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, MemoryError)


@dataclass
class SaveRecord:
    """What the last save or load learned. It describes rows, so it holds if that folder is gone."""

    path: Path | None = None
    saves: int = 0
    columns: dict[str, SavedColumn] = field(default_factory=dict)
    stamps: blocks.Stamps = field(default_factory=dict)


class Column(NamedTuple):
    row_type: RowType
    block_rows: int
    names: list[str]

    def entry(self, key: str) -> dict[str, Any]:
        """As the manifest has it."""
        (dtype, shape), rows, names = self
        return {"key": key, "dtype": dtype.str, "shape": shape, "block_rows": rows, "blocks": names}

    @classmethod
    def parse(cls, entry: dict[str, Any]) -> "Column":
        if not _DTYPE.fullmatch(entry["dtype"]) or len(entry["shape"]) > 30:
            raise ValueError(f"{entry['key']!r} has an unknown dtype or too many dimensions")
        dtype = np.dtype(entry["dtype"])
        shape = tuple(_number(size, 0, MAX_BLOCK_BYTES) for size in entry["shape"])
        block_rows = _number(entry["block_rows"], 1, blocks.BLOCK_ROWS)
        _number(block_rows * dtype.itemsize * math.prod(filter(None, shape)), 0, MAX_BLOCK_BYTES)
        return cls((dtype, shape), block_rows, _names(entry["blocks"]))


def block_rows(row_type: RowType) -> int:
    return min(max(blocks.BLOCK_BYTES // max(row_bytes(row_type), 1), 1), blocks.BLOCK_ROWS)


def pieces(array: Array, length: int) -> Iterator[Array]:
    return (array[start : start + length] for start in range(0, len(array), length))


class Snapshot:
    """An opened snapshot. All but the columns' blocks has been read and checked."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        content = manifest.read_manifest(self.path)
        with self.checking():
            self.record = SaveRecord(self.path, _number(content["saves"], 0, MAX_ID))
            self.options: dict[str, Any] = {**content["buffer"]}
            self.index = _empty_index(**content["layout"])
            tables = self._read_tables(**content["tables"])
            self.index.load_state(tables)
            self.queue = OnlineQueue(self.index.n_envs)
            self.queue.cursors = in_range(tables["online"], "online", 0, MAX_ID, self.index.n_envs)
            self.rng = np.random.Generator(np.random.PCG64(0))
            self.rng.bit_generator.state = content["generator"]
            self.columns = self._parse_columns(content["columns"])
            self._patches = {each["key"]: self._parse_patches(each) for each in content["columns"]}
            self.arrays = {
                entry["key"]: self._read_array(Column.parse(entry), entry["length"])
                for entry in content.get("arrays", [])
            }
            self.sampler_state = self._parse_sampler_state(content)
            self.meta = MetaTable.from_arrays(self.arrays)
        self.types = {key: column.row_type for key, column in self.columns.items()}
        bound, others = self._occupied
        self.n_rows, self.n_slots = bound + len(others), int(others.max(initial=bound)) + 1

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Inside, an error that a wrong value can cause is the manifest's fault."""
        try:
            yield
        except _SIGNS_OF_DAMAGE as error:
            path = self.path / manifest.FILE
            raise SnapshotError(f"{path} describes no valid buffer: {error!r:.200}") from error

    def rows(self, key: str) -> Iterator[tuple[Array, Array]]:
        """The slots and the verified rows of each file of a column, if it was saved.

        A slot that a patch overrides comes again, and its last row is the right one.
        """
        if key in self.columns:
            yield from self._column_rows(key)

    def flag(self, live: Array, keys: tuple[str, ...]) -> Array:
        """Whether any of these one-number columns is set, for each of the slots."""
        flag = np.zeros(self.n_slots, bool)
        for key in keys:
            if key in self.types and math.prod(self.types[key][1]) == 1:
                is_set = np.zeros(self.n_slots, bool)
                for slots, rows in self.rows(key):
                    is_set[slots] = rows.reshape(-1) != 0
                flag |= is_set
        return flag[live]

    def verify(self) -> None:
        for key in self.columns:
            for _ in self.rows(key):
                pass

    def _column_rows(self, key: str) -> Iterator[tuple[Array, Array]]:
        (row_type, block_rows, names), (bound, others) = self.columns[key], self._occupied
        block_saves, patches = self._patches[key]
        count, unchanged = len(block_saves), np.zeros(bound, bool)
        column = SavedColumn(row_type, block_rows, names[:count], block_saves, [], unchanged)
        blocks = chain(map(column.slots_of, range(count)), pieces(others, block_rows))
        for name, slots in zip(names, blocks, strict=True):
            data = self._read_block(name, len(slots) * row_bytes(row_type))
            yield slots, np.frombuffer(data, row_type[0]).reshape(len(slots), *row_type[1])
        for name, save, length in patches:
            slots, rows = unpack(self._read_block(name, length * patch_bytes(row_type)), row_type)
            with self.checking():
                column.patches.append(Patch(name, save, in_range(slots, "patches", 0, MAX_ID)))
            applies = column.applies(column.patches[-1])
            yield slots[applies], rows[applies]
        self.record.columns[key] = column

    def _read_block(self, name: str, n_bytes: int) -> bytes:
        path = self.path / "blocks" / name
        data = blocks.read_block(path, n_bytes)
        with suppress(OSError):
            self.record.stamps[name] = blocks.stamp(path)
        return data

    def _read_tables(self, lengths: dict[str, int], blocks: list[str]) -> Batch:
        sizes = {name: _number(lengths[name], 0, MAX_TABLE_ENTRIES) for name in sorted(lengths)}
        total = _number(sum(sizes.values()), 1, MAX_TABLE_ENTRIES)
        column = Column((np.dtype("<i8"), ()), TABLE_BLOCK, _names(blocks))
        joined = self._read_array(column, total).astype(np.int64)
        return dict(zip(sizes, np.split(joined, np.cumsum([*sizes.values()])[:-1]), strict=True))

    def _read_array(self, column: Column, length: int) -> Array:
        (dtype, shape), rows, names = column
        length, data = _number(length, 0, MAX_TABLE_ENTRIES), bytearray()
        for start, name in zip(range(0, length, rows), names, strict=True):
            data += self._read_block(name, min(rows, length - start) * row_bytes((dtype, shape)))
        return np.frombuffer(data, dtype).reshape(length, *shape)

    def _parse_sampler_state(self, content: dict[str, Any]) -> dict[str, Any]:
        state = {**content.get("sampler", {}), **(content.get("priorities") or {}), **self.arrays}
        if content.get("priorities") is not None or "priorities" in self.arrays:
            bound, others = self._occupied
            checks.as_priorities(self.arrays["priorities"], (bound + len(others),))
            state["highest"] = max(float(checks.as_priorities(state["highest"], ())), 1.0)
            state["samples"] = _number(state["samples"], 0, MAX_ID)
        if "epoch" in state:
            state["epoch"] = in_range(checks.as_ids(state["epoch"]).ravel(), "epoch", 0, MAX_ID)
        return state

    def _parse_columns(self, entries: list[dict[str, Any]]) -> dict[str, Column]:
        columns = {entry["key"]: Column.parse(entry) for entry in entries}
        if len(columns) < len(entries):
            raise ValueError("two columns have one key")
        # Checked before `occupied` is asked for, which allocates by the index's word.
        room = [column.block_rows * len(column.names) for column in columns.values()]
        _number(self.index.n_stored, 0, min(room, default=0))
        bound, others = self._occupied = self.index.occupied()
        for key, (row_type, block_rows, names) in columns.items():
            checks.check_column_key(key)
            _number(math.prod(self.index.grid) * row_bytes(row_type), 0, MAX_COLUMN_BYTES)
            if len(names) != -(-bound // block_rows) - (-len(others) // block_rows):
                raise ValueError(f"the blocks of {key!r} do not cover its rows")
        return columns

    def _parse_patches(self, entry: dict[str, Any]) -> tuple[Array, list[tuple[str, int, int]]]:
        """The save that wrote each block below the bound, and each patch's name, save and rows."""
        block_rows, saves = self.columns[entry["key"]].block_rows, self.record.saves
        count = -(-self._occupied[0] // block_rows)
        patches = [
            (_names([name])[0], _number(save, 1, saves), _number(length, 1, block_rows))
            for name, save, length in entry.get("patches", [])
        ]
        written = entry["block_saves"] if patches else [0] * count
        written = np.array([_number(save, 0, saves) for save in written], np.int64)
        return in_range(written, "block_saves", 0, saves, count), patches


def _number(value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is not a whole number from {low} to {high}")
    return value


def _names(names: list[str]) -> list[str]:
    if type(names) is not list or not all(map(blocks.NAME.fullmatch, names)):
        raise ValueError("a block's name is not a checksum")
    return names


def _empty_index(
    kind: str, size: int, n_envs: int, minimum: int | None = None, eviction: str = "oldest"
) -> Index:
    checks.check_choice(("ring", "episodes"), kind=kind)
    _number(size, 1, MAX_SLOTS // _number(n_envs, 1, MAX_ENVS))
    minimum = _number(minimum, 1, size) if kind == "episodes" else 1
    return empty_index(kind, size, n_envs, eviction, minimum)
