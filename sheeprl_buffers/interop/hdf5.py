"""HDF5 files for other programs, out and in. Importing this module imports h5py.

The files that it writes are its own, so it does not lock them, which some file systems refuse.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import Array, Batch, PathLike
from sheeprl_buffers.core import Core
from sheeprl_buffers.index import Runs
from sheeprl_buffers.snapshot.reading import block_rows
from sheeprl_buffers.storage import row_bytes
from sheeprl_buffers.storage.hdf5 import CHUNK_BYTES, column_key, dataset_name, h5py
from sheeprl_buffers.storing import Writer, copying

_RUN_TABLES = ("env", "length", "broken", "age")
_MAX_RATIO = 10_000  # of data to the file that holds it; gzip reaches about 1,000
_FORMAT = ("v110", "v110")  # the oldest with checksums on all of a file's structure


def export_rows(core: Core, path: PathLike, compression: str | None) -> None:
    """Write the live rows. A file at `path` is replaced only on success."""
    core.storage.check_open()
    runs, ids = copying.runs_to_copy(core), core.index.live_ids()
    meta, columns = core.read_meta(runs.first), copying.rows_to_copy(core, ids[:0])
    partial = Path(f"{path}.partial")
    try:
        with h5py.File(partial, "w", libver=_FORMAT, locking=False) as file:
            tables = runs.stream, runs.length, runs.closed, runs.age
            for name, table in zip(_RUN_TABLES, tables, strict=True):
                _create(file, f"runs/{name}", len(table), table)[:] = table
            for key, values in meta.items():
                _create(file, f"meta/{dataset_name(key)}", len(values), values)[:] = values
            group, datasets = file.create_group("rows", track_order=True), {}
            for key, rows in columns.items():
                datasets[key] = _create(group, dataset_name(key), len(ids), rows, compression)
            for piece in _pieces(slice(0, len(ids)), columns):
                for key, rows in copying.rows_to_copy(core, ids[piece]).items():
                    datasets[key][piece] = rows
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def import_rows(writer: Writer, path: PathLike) -> None:
    """Add a file's rows. It is read twice, so that one that is damaged adds nothing."""
    core = writer.core
    types = core.storage.types
    for _, rows, _ in _read(path):
        _, types = copying.check_copied(core, rows, types)
    sources: dict[int, int] = {}  # which of the file's streams each environment is taking
    for stream, rows, broken in _read(path):
        env = stream % core.n_envs
        steps, types = copying.check_copied(core, rows, types)
        core.create_columns(types)
        if sources.get(env) != stream and core.index.newest(np.array([env])) >= 0:
            writer.end_run(env)
        writer.append(steps, np.array([env]))
        sources[env] = stream
        if broken:
            writer.end_run(env)


def _read(path: PathLike) -> Iterator[tuple[int, Batch, bool]]:
    """Pieces of a file, oldest run first: the environment, the rows, and if a break follows.

    Raises:
        OSError: The file cannot be opened, or its rows cannot be read.
        ValueError: It is damaged in another way, or has another layout.
    """
    try:
        with h5py.File(path, "r") as file:
            columns, meta = _datasets(file, "rows"), _datasets(file, "meta")
            runs = _read_runs(file, columns, meta)
            for run, span in runs.oldest_first():
                for piece in _pieces(span, columns):
                    rows = {key: column[piece] for key, column in columns.items()}
                    for key, values in meta.items():
                        shape = piece.stop - piece.start, *values.shape[1:]
                        rows[key] = np.broadcast_to(values[run], shape)
                    is_broken = bool(runs.closed[run] and piece.stop == span.stop)
                    yield int(runs.stream[run]), rows, is_broken
    except (KeyError, RuntimeError, TypeError, ValueError) as error:  # h5py raises them all
        raise ValueError(f"Cannot read {path}: {error}") from None


def count_rows(file: Any) -> int:
    """The rows of an open file in the layout of `export_rows`."""
    return max(map(len, _datasets(file, "rows").values()), default=0)


def check_stored(dataset: Any) -> None:
    """Refuse a dataset that is larger than its files can hold. HDF5 would make up the rest."""
    own = Path(dataset.file.filename)
    names = [name for name, _, _ in dataset.external or ()]
    names += [each.file_name for each in dataset.virtual_sources()] if dataset.is_virtual else []
    room = sum(path.stat().st_size for path in {own, *(own.parent / name for name in names)})
    if dataset.chunks:
        needed = math.prod(-(-n // c) for n, c in zip(dataset.shape, dataset.chunks, strict=True))
        is_written = dataset.id.get_num_chunks() >= needed
    else:
        is_written = dataset.is_virtual or dataset.id.get_storage_size() >= dataset.nbytes
    # A small dataset may well rest on its fill value, as flags that are never set do.
    if max([dataset.nbytes, *(dataset.shape or ())]) > room * (_MAX_RATIO if is_written else 1):
        raise ValueError(
            f"'{dataset.name[1:]}' declares the shape {list(dataset.shape)}, and the file does not "
            "hold that much data."
        )


def _create(group: Any, name: str, n_rows: int, like: Array, compression: str | None = None) -> Any:
    """A dataset for such rows, in chunks of whole rows that each have a checksum."""
    shape, size = like.shape[1:], row_bytes((like.dtype, like.shape[1:]))
    layout = {}
    if n_rows and size:
        chunks = (min(max(CHUNK_BYTES // size, 1), n_rows), *shape)
        layout = {"chunks": chunks, "fletcher32": True, "compression": compression}
    return group.create_dataset(name, (n_rows, *shape), like.dtype, **layout)


def _datasets(file: Any, name: str) -> dict[str, Any]:
    """A group's arrays by key, or none if there is no such group."""
    if name not in file:
        return {}
    if not isinstance(group := file[name], h5py.Group):
        raise ValueError(f"'{name}' must be a group.")
    datasets = {}
    for member in group:
        dataset = datasets[column_key(member)] = group[member]
        if not getattr(dataset, "shape", None) or dataset.dtype.kind not in "biufc":
            raise ValueError(f"'{name}/{member}' must be an array of numbers.")
        check_stored(dataset)
    return datasets


def _read_runs(file: Any, columns: Mapping[str, Any], meta: Mapping[str, Any]) -> Runs:
    n_rows = {len(column) for column in columns.values()}
    tables = np.array([[0], [max(n_rows, default=0)], [0], [0]])
    if "runs" in file:
        given = _datasets(file, "runs")
        if set(_RUN_TABLES) - set(given):
            raise ValueError(f"give the group 'runs' all of {_RUN_TABLES}, or omit it.")
        if {given[name].shape for name in _RUN_TABLES} != {(given["length"].size,)}:
            raise ValueError("the tables in 'runs' must each have one number for each run.")
        tables = np.array([given[name][:] for name in _RUN_TABLES], np.int64)
    env, length, broken, age = tables
    if "rows" not in file or n_rows - {sum(length.tolist())} or (length < 0).any():
        raise ValueError("it needs a group 'rows' whose datasets all have the runs' rows.")
    if any(len(values) < len(length) for values in meta.values()):
        raise ValueError("the datasets in 'meta' must each have a value for each run.")
    runs = Runs(env, length.cumsum() - length, length, broken, age)
    return runs if columns else runs._replace(length=0 * length)


def _pieces(span: slice, columns: Mapping[str, Any]) -> Iterator[slice]:
    """`span` cut so that no column's piece is larger than a block."""
    step = min((block_rows((c.dtype, c.shape[1:])) for c in columns.values()), default=1)
    return (slice(at, min(at + step, span.stop)) for at in range(span.start, span.stop, step))
