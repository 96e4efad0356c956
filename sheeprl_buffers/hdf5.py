"""HDF5: live storage, and files for other programs. Importing this module imports h5py."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from .aliases import Array, Batch, PathLike, RowType
from .index import Runs, stretches
from .scratch import ScratchFolder
from .snapshot import block_rows
from .storage import ForeignStorage, row_bytes

try:
    import h5py  # type: ignore[import-untyped]
except ImportError as error:
    raise ImportError("HDF5 needs h5py: pip install 'sheeprl-buffers[hdf5]'.") from error

LIVE_FILE = "columns.h5"
_RUN_TABLES = ("env", "length", "broken", "age")
_CHUNK_BYTES = 2**15  # a sample unpacks a whole chunk for each window


class Hdf5Column:
    """A dataset that reads and writes any slots, where h5py wants them sorted and distinct."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def take(self, slots: Array, axis: int) -> Array:
        unique, places = np.unique(slots, return_inverse=True)
        rows = np.empty((len(unique), *self.dataset.shape[1:]), self.dataset.dtype)
        for among_rows, in_file in stretches(unique):
            rows[among_rows] = self.dataset[in_file]
        return rows.take(places.reshape(slots.shape), 0)

    def __getitem__(self, span: slice) -> Any:
        return self.dataset[span]

    def __setitem__(self, slots: Array | slice, rows: Array) -> None:
        if isinstance(slots, slice):
            self.dataset[slots] = rows
            return
        unique, places = np.unique(slots, return_index=True)
        shape = self.dataset.shape[1:]
        rows = np.broadcast_to(rows, slots.shape + shape).reshape(slots.size, *shape)
        for among_rows, in_file in stretches(unique):
            self.dataset[in_file] = rows[places[among_rows]].astype(self.dataset.dtype)


class Hdf5Storage(ForeignStorage):
    option = "hdf5_dir"

    def __init__(self, height: int, folder: ScratchFolder, compression: str | None) -> None:
        self._scratch, self._compression = folder, compression
        self._file: Any = None
        super().__init__(height, 1, folder, split=False)

    def reset(self, height: int) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
        super().reset(height)

    def _start_files(self, types: Mapping[str, RowType]) -> None:
        if types:
            self._scratch.create([LIVE_FILE])
            self._file = h5py.File(self._scratch.path / LIVE_FILE, "w")

    def _allocate(self, key: str, row_type: RowType, height: int) -> Any:
        dtype, shape = row_type
        if not row_bytes(row_type):
            return np.zeros((height, *shape), dtype)
        if _name(key) not in self._file:
            chunks = (max(_CHUNK_BYTES // row_bytes(row_type), 1), *shape)
            layout = {"maxshape": (None, *shape), "chunks": chunks}
            self._file.create_dataset(
                _name(key), (0, *shape), dtype, compression=self._compression, **layout
            )
        self._file[_name(key)].resize(height, axis=0)
        return Hdf5Column(self._file[_name(key)])


def write(
    path: PathLike,
    runs: Runs,
    meta: Batch,
    ids: Array,
    read: Callable[[Array], Batch],
    compression: str | None,
) -> None:
    """Export the rows that `read(ids)` gives. A file at `path` is replaced only on success."""
    partial, columns = Path(f"{path}.partial"), read(ids[:0])
    try:
        with h5py.File(partial, "w") as file:
            tables = runs.stream, runs.length, runs.closed, runs.age
            for name, table in zip(_RUN_TABLES, tables, strict=True):
                file[f"runs/{name}"] = table
            for key, values in meta.items():
                file[f"meta/{_name(key)}"] = values
            group, datasets = file.create_group("rows", track_order=True), {}
            for key, rows in columns.items():
                layout = _name(key), (len(ids), *rows.shape[1:]), rows.dtype
                datasets[key] = group.create_dataset(*layout, compression=compression)
            for piece in _pieces(slice(0, len(ids)), columns):
                for key, rows in read(ids[piece]).items():
                    datasets[key][piece] = rows
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike) -> Iterator[tuple[int, Batch, bool]]:
    """Pieces of a file, oldest run first: the environment, the rows, and if a break follows."""
    with h5py.File(path, "r") as file:
        columns, meta = (
            {_key(name): dataset for name, dataset in file.get(group, {}).items()}
            for group in ("rows", "meta")
        )
        if "runs" in file and set(_RUN_TABLES) - set(file["runs"]):
            raise ValueError(f"{path}: give the group 'runs' all of {_RUN_TABLES}, or omit it.")
        tables = [file[f"runs/{name}"][:] for name in _RUN_TABLES] if "runs" in file else None
        n_rows = {len(column) for column in columns.values()}
        env, length, broken, age = tables or np.array([[0], [max(n_rows, default=0)], [0], [0]])
        if "rows" not in file or n_rows - {length.sum()}:
            raise ValueError(f"{path} needs a group 'rows' whose datasets all have the runs' rows.")
        for run, span in Runs(env, length.cumsum() - length, length, broken, age).oldest_first():
            for piece in _pieces(span, columns):
                rows = {key: column[piece] for key, column in columns.items()}
                for key, values in meta.items():
                    shape = piece.stop - piece.start, *values.shape[1:]
                    rows[key] = np.broadcast_to(values[run], shape)
                yield int(env[run]), rows, bool(broken[run] and piece.stop == span.stop)


def _name(key: str) -> str:
    """HDF5 reads slashes and a lone dot as a path, and has no empty name."""
    return {"": "%", ".": "%2E"}.get(key) or quote(key, safe=" ", errors="surrogatepass")


def _key(name: str) -> str:
    return "" if name == "%" else unquote(name, errors="surrogatepass")


def _pieces(span: slice, columns: Mapping[str, Any]) -> Iterator[slice]:
    """`span` cut so that no column's piece is larger than a block."""
    step = min((block_rows((c.dtype, c.shape[1:])) for c in columns.values()), default=1)
    return (slice(at, min(at + step, span.stop)) for at in range(span.start, span.stop, step))
