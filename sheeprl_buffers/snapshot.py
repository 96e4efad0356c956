"""Snapshots: a buffer's parts as a manifest and blocks, and back. See docs/snapshot-format.md."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import blocks, checks, manifest
from .aliases import Array, Batch, PathLike, Progress, RowType
from .episode_index import EpisodeIndex
from .errors import SnapshotError
from .index import EVICTIONS, MAX_ID, Index, bounded
from .meta import MetaTable
from .random_index import RandomIndex
from .ring_index import RingIndex
from .sampling import Epoch, OnlineQueue
from .storage import Storage, row_bytes
from .system import sync_folder

MAX_ENVS = 2**20
MAX_SLOTS = 2**40
MAX_COLUMN_BYTES = 2**50
MAX_BLOCK_BYTES = 2**30
MAX_TABLE_ENTRIES = 2**27
_TABLE_BLOCK = 2**18  # entries
_DTYPE = re.compile(r"[<>|][biufc]\d{1,2}")
_SIGNS_OF_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, MemoryError)

Span = tuple[int, int]


@dataclass
class History:
    """What the last save or load learned. It describes rows, so it holds if that folder is gone."""

    path: Path | None = None
    saves: int = 0
    names: dict[tuple[str, Span | None], str] = field(default_factory=dict)  # of unchanged blocks
    stamps: dict[str, blocks.Stamp] = field(default_factory=dict)


class Column(NamedTuple):
    row_type: RowType
    block_rows: int
    names: list[str]


def column_bytes(occupied: tuple[int, Array], types: dict[str, RowType]) -> int:
    return (occupied[0] + len(occupied[1])) * sum(map(row_bytes, types.values()))


def block_rows(row_type: RowType) -> int:
    return min(max(blocks.BLOCK_BYTES // max(row_bytes(row_type), 1), 1), blocks.BLOCK_ROWS)


def cut(occupied: tuple[int, Array], block_rows: int) -> Iterator[tuple[Span | None, Array]]:
    """The slots of each block, and their span if they are a plain range."""
    bound, others = occupied
    for start in range(0, bound, block_rows):
        span = start, min(start + block_rows, bound)
        yield span, np.arange(*span)
    for start in range(0, len(others), block_rows):
        yield None, others[start : start + block_rows]


def describe(index: Index) -> dict[str, Any]:
    """The layout: two buffers with the same one can exchange their state slot for slot."""
    minimum = {"minimum": index.minimum} if isinstance(index, EpisodeIndex) else {}
    layout = {"kind": index.kind, "size": index.size, "n_envs": index.n_envs, **minimum}
    return layout | {"eviction": index.eviction}


def save(
    path: Path,
    header: dict[str, Any],
    storage: Storage,
    index: Index,
    queue: OnlineQueue,
    arrays: Batch,
    history: History,
    progress: Progress | None,
) -> History:
    """Write the blocks, and commit them with the manifest. `history.path` is where to link from.

    `arrays` are what the options keep beside the columns.
    """
    previous = history.path and history.path / "blocks"
    writer = blocks.BlockWriter(path / "blocks", previous, history.stamps, history.saves)
    saved = History(path, history.saves + 1, stamps=writer.stamps)
    occupied, columns, done = index.occupied(), [], 0
    total = column_bytes(occupied, storage.types)
    for key, row_type in storage.types.items():
        size, names = row_bytes(row_type), []
        for span, slots in cut(occupied, block_rows(row_type)):
            name = span and not storage.changed(key, *span) and history.names.get((key, span))
            if not name or not writer.reuse(name, len(slots) * size):
                name = writer.write(storage.read(slots, [key])[key])
            saved.names[key, span] = name
            names.append(name)
            done += len(slots) * size
            if progress:
                progress(done, total)
        columns.append(_entry(key, row_type, names))

    tables = dict(sorted({**index.state(), "online": queue.cursors}.items()))
    joined = np.concatenate(list(tables.values())).astype("<i8")
    names = [
        writer.write(joined[at : at + _TABLE_BLOCK]) for at in range(0, len(joined), _TABLE_BLOCK)
    ]
    content = {
        "layout": describe(index),
        "columns": columns,
        "arrays": [_write_array(writer, key, array) for key, array in arrays.items()],
        "tables": {
            "lengths": {name: len(table) for name, table in tables.items()},
            "blocks": names,
        },
        "saves": saved.saves,
    }
    sync_folder(path / "blocks")
    manifest.write_manifest(path, header | content)
    sync_folder(path)
    sync_folder(path.parent)
    writer.remove_others()
    return saved


def _entry(key: str, row_type: RowType, names: list[str]) -> dict[str, Any]:
    dtype, shape = row_type
    rows = block_rows(row_type)
    return {"key": key, "dtype": dtype.str, "shape": shape, "block_rows": rows, "blocks": names}


def _write_array(writer: blocks.BlockWriter, key: str, array: Array) -> dict[str, Any]:
    row_type = array.dtype, array.shape[1:]
    rows = block_rows(row_type)
    names = [writer.write(array[at : at + rows]) for at in range(0, len(array), rows)]
    return _entry(key, row_type, names) | {"length": len(array)}


class Snapshot:
    """An opened snapshot. All but the columns' blocks has been read and checked."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        content = manifest.read_manifest(self.path)
        try:
            self.history = History(self.path, _number(content["saves"], 0, MAX_ID))
            self.options: dict[str, Any] = {**content["buffer"]}
            self.index = _empty_index(**content["layout"])
            tables = self._read_tables(**content["tables"])
            self.index.load_state(tables)
            self.queue = OnlineQueue(self.index.n_envs)
            self.queue.cursors = bounded(tables["online"], "online", 0, MAX_ID, self.index.n_envs)
            self.rng = np.random.Generator(np.random.PCG64(0))
            self.rng.bit_generator.state = content["generator"]
            self.columns = self._parse_columns(content["columns"])
            self.arrays = {e["key"]: self._read_array(e) for e in content.get("arrays", [])}
            self._parse_priorities(content.get("priorities"))
            self.meta, self.epoch = MetaTable.from_arrays(self.arrays), Epoch()
            pending = self.arrays.get("epoch", self.epoch.pending)
            self.epoch.pending = bounded(checks.as_ids(pending).ravel(), "epoch", 0, MAX_ID)
        except _SIGNS_OF_DAMAGE as error:
            raise self.invalid(error) from error
        self.types = {key: column.row_type for key, column in self.columns.items()}
        self.n_bytes = column_bytes(self._occupied, self.types)

    def invalid(self, error: Exception) -> SnapshotError:
        return SnapshotError(
            f"{self.path / manifest.FILE} describes no valid buffer: {error!r:.200}"
        )

    def rows(self, key: str) -> Iterator[tuple[Array, Array]]:
        """The slots and the verified rows of each block of a column."""
        (dtype, shape), block_rows, names = self.columns[key]
        for name, (span, slots) in zip(names, cut(self._occupied, block_rows), strict=True):
            data = self._read_block(name, len(slots) * row_bytes((dtype, shape)))
            self.history.names[key, span] = name
            yield slots, np.frombuffer(data, dtype).reshape(len(slots), *shape)

    def verify(self) -> None:
        for key in self.columns:
            for _ in self.rows(key):
                pass

    def _read_block(self, name: str, n_bytes: int) -> bytes:
        path = self.path / "blocks" / name
        data = blocks.read_block(path, n_bytes)
        with suppress(OSError):
            self.history.stamps[name] = blocks.stamp(path)
        return data

    def _read_tables(self, lengths: dict[str, int], blocks: list[str]) -> Batch:
        sizes = {name: _number(lengths[name], 0, MAX_TABLE_ENTRIES) for name in sorted(lengths)}
        total = _number(sum(sizes.values()), 1, MAX_TABLE_ENTRIES)
        starts = range(0, total, _TABLE_BLOCK)
        data = b"".join(
            self._read_block(name, 8 * min(_TABLE_BLOCK, total - start))
            for start, name in zip(starts, _names(blocks), strict=True)
        )
        joined = np.frombuffer(data, "<i8").astype(np.int64)
        return dict(zip(sizes, np.split(joined, np.cumsum([*sizes.values()])[:-1]), strict=True))

    def _read_array(self, entry: dict[str, Any]) -> Array:
        (dtype, shape), rows, names = _column(entry)
        length = _number(entry["length"], 0, MAX_TABLE_ENTRIES)
        data = bytearray()
        for start, name in zip(range(0, length, rows), names, strict=True):
            data += self._read_block(name, min(rows, length - start) * row_bytes((dtype, shape)))
        return np.frombuffer(data, dtype).reshape(length, *shape)

    def _parse_priorities(self, counters: dict[str, Any] | None) -> None:
        self.highest, self.samples = 1.0, 0
        if counters is not None or "priorities" in self.arrays:
            counters, (bound, others) = counters or {}, self._occupied
            checks.as_priorities(self.arrays["priorities"], (bound + len(others),))
            self.highest = max(float(checks.as_priorities(counters["highest"], ())), 1.0)
            self.samples = _number(counters["samples"], 0, MAX_ID)

    def _parse_columns(self, entries: list[dict[str, Any]]) -> dict[str, Column]:
        columns = {entry["key"]: _column(entry) for entry in entries}
        if len(columns) < len(entries) or not all(type(key) is str for key in columns):
            raise ValueError("the keys must be distinct strings")
        # Checked before `occupied` is asked for, which allocates by the index's word.
        room = min(
            (column.block_rows * len(column.names) for column in columns.values()), default=0
        )
        _number(self.index.n_stored, 0, room)
        bound, others = self._occupied = self.index.occupied()
        for key, (row_type, block_rows, names) in columns.items():
            _number(math.prod(self.index.grid) * row_bytes(row_type), 0, MAX_COLUMN_BYTES)
            if len(names) != -(-bound // block_rows) - (-len(others) // block_rows):
                raise ValueError(f"the blocks of {key!r} do not cover its rows")
        return columns


def _number(value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is not a whole number from {low} to {high}")
    return value


def _names(names: list[str]) -> list[str]:
    if type(names) is not list or not all(map(blocks.NAME.fullmatch, names)):
        raise ValueError("a block's name is not a checksum")
    return names


def _column(entry: dict[str, Any]) -> Column:
    if not _DTYPE.fullmatch(entry["dtype"]) or len(entry["shape"]) > 30:
        raise ValueError(f"{entry['key']!r} has an unknown dtype or too many dimensions")
    dtype = np.dtype(entry["dtype"])
    shape = tuple(_number(size, 0, MAX_BLOCK_BYTES) for size in entry["shape"])
    block_rows = _number(entry["block_rows"], 1, blocks.BLOCK_ROWS)
    _number(block_rows * dtype.itemsize * math.prod(filter(None, shape)), 0, MAX_BLOCK_BYTES)
    return Column((dtype, shape), block_rows, _names(entry["blocks"]))


def _empty_index(
    kind: str, size: int, n_envs: int, minimum: int | None = None, eviction: str = "oldest"
) -> Index:
    checks.check_choice(EVICTIONS, eviction=eviction)
    _number(n_envs, 1, MAX_ENVS)
    _number(size, 1, MAX_SLOTS // n_envs)
    if kind == RingIndex.kind:
        return (RandomIndex if eviction == "random" else RingIndex)(size, n_envs)
    if kind == EpisodeIndex.kind:
        return EpisodeIndex(size, n_envs, _number(minimum, 1, size), eviction)
    raise ValueError(f"unknown kind of index {kind!r:.40}")
