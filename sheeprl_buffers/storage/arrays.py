"""Storage: one array per column, in RAM or mapped, and a record of which rows have changed."""

import math
import mmap
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sheeprl_buffers.aliases import Array, Batch, RowType, Sample
from sheeprl_buffers.memmap import COPY_ON_WRITE, MemmapArray, wrap_mapped
from sheeprl_buffers.storage.mapping import CAN_ADVISE, Prefetcher
from sheeprl_buffers.storage.scratch import ScratchFolder, file_name
from sheeprl_buffers.system import IS_POSIX

END_FLAGS = ("terminated", "truncated")  # the columns that mark an episode's last row
# Each file is a mapping, of which Linux allows a process 65,530, and a page that each step dirties.
MAX_SPLIT = 256


class SaveHooks(NamedTuple):
    """What the storage calls while a save on another thread has yet to read its rows."""

    before_change: Callable[[Iterable[str], Array], None]  # with the keys and the slots
    finish: Callable[[], None]  # returns when the save has ended


def row_bytes(row_type: RowType) -> int:
    return row_type[0].itemsize * math.prod(row_type[1])


def consecutive(slots: Array) -> Iterator[tuple[slice, slice]]:
    """Where each range of consecutive values lies in sorted `slots`, and what it spans."""
    starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1).tolist()
    for start, stop in zip(starts, [*starts[1:], len(slots)], strict=False):
        yield slice(start, stop), slice(int(slots[start]), int(slots[stop - 1]) + 1)


def private_zeros(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The `Allocator` of a buffer that one process has to itself."""
    return np.zeros(shape, dtype)


class Storage:
    """Columns of `height * width` slots. Slot `s` is cell `[s // width, s % width]` of a grid.

    With `split`, each of up to `MAX_SPLIT` streams of a mapped column has a file of its own.
    """

    _columns: dict[str, Any]
    _stepped: Array  # the grid's lines that `write_step` has changed since the last save
    _written: Array  # the other slots that changed in every column
    _edited: Batch  # and those that changed in one column
    pending_save: SaveHooks | None = None

    def __init__(self, height: int, width: int, folder: ScratchFolder | None, split: bool) -> None:
        self.width, self.folder = width, folder
        self.split = split and folder is not None and IS_POSIX and width <= MAX_SPLIT
        # Split files lie this many rows apart in memory, so that each starts on a page.
        self._spacing = -(-height // mmap.PAGESIZE) * mmap.PAGESIZE if self.split else 0
        self._prefetcher, self.closed = Prefetcher(), False
        self.reset(height)

    def __getstate__(self) -> dict[str, Any]:
        """A reference to mapped or shared columns. A buffer's own pickle does not come here."""
        return self.__dict__ | {"_columns": {}, "_step": [], "pending_save": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._columns = {
            key: self._allocate(key, row, self.height) for key, row in self.types.items()
        }
        self._columns_changed()

    def reset(self, height: int) -> None:
        """Drop every column, and its files."""
        self.finish_save()
        self.height = height
        self.types: dict[str, RowType] = {}
        self._columns = {}
        self._step: list[tuple[str, Array, tuple[int, ...], np.dtype[Any]]] = []
        self._viewed: set[str] = set()
        self._on_disk: list[str] = []  # the mapped columns whose rows are worth prefetching
        self.mark_saved()
        if self.folder and self.folder.close.alive:
            self.folder.remove_files()

    def close(self) -> None:
        self.reset(self.height)
        self.closed = True
        if self.folder:
            self.folder.close()

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This buffer is closed, and its rows are gone. Make a new one.")

    def create(self, types: Mapping[str, RowType]) -> None:
        """Add or replace zeroed columns: all of them, or none."""
        self.check_open()
        self.finish_save()
        try:
            self._start_files(types)
            columns = {key: self._allocate(key, types[key], self.height) for key in types}
        except BaseException:
            if not self.types:
                self.reset(self.height)
            raise
        self.types.update(types)
        self._columns.update(columns)
        if self.folder and CAN_ADVISE:
            self._on_disk = [k for k, row in self.types.items() if row_bytes(row) >= mmap.PAGESIZE]
        self._columns_changed()

    def grow(self, height: int) -> None:
        """Append zeroed slots. Slots that exist keep their numbers and their values."""
        self.finish_save()
        self._step = []
        for key, row_type in self.types.items():
            if not self.folder and isinstance(self._columns[key], np.ndarray):
                try:  # in place, where no view forbids it: a copy would double the peak memory
                    self._columns[key].resize((height * self.width, *row_type[1]))
                    continue
                except ValueError:
                    pass
            column = self._allocate(key, row_type, height)
            if not self.folder or self.folder.mode in COPY_ON_WRITE:
                filled = slice(0, self.height * self.width)
                column[filled] = self._columns[key][filled]
            self._columns[key] = column
        more = height - self.height
        self._stepped = np.pad(self._stepped, (0, more))
        self._written = np.pad(self._written, (0, more * self.width))
        for key, edited in self._edited.items():
            self._edited[key] = np.pad(edited, (0, more * self.width))
        self.height = height

    def read(self, slots: Array, keys: Iterable[str] | None = None) -> Batch:
        """Copies of the rows in `slots`, each `[*slots.shape, ...]`."""
        places, columns = self._places(slots), self._columns
        return {key: columns[key].take(places, 0) for key in (columns if keys is None else keys)}

    def gather(self, slots: Array, keys: Collection[str], mask: Array | None = None) -> Sample:
        """`read` for a sample: in the storage's own kind of array, and zero where not `mask`."""
        wide = self._on_disk and [key for key in self._on_disk if key in keys]
        if wide and self._prefetcher.is_needed():
            spans = [span for _, span in consecutive(np.unique(self._places(slots)))]
            self._prefetcher.fetch([self._columns[key] for key in wide], spans)
        batch = self.read(slots, keys)
        if mask is not None:
            for rows in batch.values():
                rows[~mask] = 0
        return batch

    def to_output(self, batch: Sample) -> Sample:
        """Turn a finished sample's NumPy arrays into the storage's own kind."""
        return batch

    def from_input(self, data: Any, on_host: Container[str]) -> Any:
        """Ready a caller's values for the checks. The keys `on_host` are not columns."""
        return data

    def flag(self, slots: Array, *keys: str) -> Array:
        """Whether any of these one-value columns is set, as bools shaped like `slots`."""
        places, columns = self._places(slots), map(self._columns.get, keys)
        flags = [each.take(places, 0).reshape(slots.shape) for each in columns if each is not None]
        flag: Array = reduce(np.logical_or, flags) if flags else np.zeros(slots.shape, bool)
        return flag.astype(bool, copy=False)

    def write_step(self, line: int, data: Any) -> bool:
        """Store one step of every stream if it needs no conversion at all, and say if it did."""
        step = self._step
        if type(data) is not dict or len(data) != len(step) or not step:
            return False
        for key, _, shape, dtype in step:
            value = data.get(key)
            if type(value) is not np.ndarray or value.shape != shape:
                return False
            if value.dtype is not dtype and value.dtype != dtype:  # `is` is the quicker test
                return False
        if pending := self.pending_save:
            pending.before_change(data, line * self.width + np.arange(self.width))
        for key, grid, _, _ in step:
            grid[line] = data[key]
        self._stepped[line] = True
        return True

    def write(self, slots: Array, data: Batch) -> None:
        """Store checked values, in some columns or in all."""
        if pending := self.pending_save:
            pending.before_change(data, slots)
        if len(data) == len(self._columns):
            self._written[slots] = True
        else:
            for key in data:
                if key not in self._edited:
                    self._edited[key] = np.zeros(self.height * self.width, bool)
                self._edited[key][slots] = True
        self.fill(slots, data)

    def fill(self, slots: Array, data: Batch) -> None:
        """`write` for rows that come from a snapshot or a pickle, and so are no change."""
        places = self._places(slots)
        for key, value in data.items():
            self._columns[key][places] = value

    def move(self, source: int, target: int, count: int) -> None:
        """Copy a range of slots, in storage that is one stream wide."""
        if pending := self.pending_save:
            pending.before_change(self.types, np.arange(target, target + count))
        self._written[target : target + count] = True
        for column in self._columns.values():
            column[target : target + count] = column[source : source + count]

    def has_view(self, key: str) -> bool:
        """Whether the caller holds a view of this column, and may write to it unseen."""
        return key in self._viewed

    def view(self, key: str, env: int | None = None) -> Array | MemmapArray:
        """A writable `[height, width, ...]` view of a column, or `[height, 1, ...]` of a stream."""
        grid = self._grid(key) if env is None else self._grid(key)[:, env : env + 1]
        return self._hand_out(key, grid, env or 0, 0)

    def view_slots(self, key: str, start: int, count: int) -> Array | MemmapArray:
        """A writable `[count, ...]` view, in storage that is one stream wide."""
        column = self._columns[key]
        return self._hand_out(key, column[start : start + count], 0, start * column.strides[0])

    @property
    def can_be_read_later(self) -> bool:
        """Whether another thread may read the rows, and no row changes but through this object."""
        return not self._viewed

    def finish_save(self) -> None:
        """Wait for a pending save, before a change that it could not follow."""
        if pending := self.pending_save:
            pending.finish()

    def changed(self, key: str, bound: int) -> Array:
        """For each slot below `bound`, whether it may have changed since `mark_saved`."""
        if key in self._viewed:
            return np.ones(bound, bool)
        written = self._stepped[: -(-bound // self.width)].repeat(self.width)[:bound]
        written |= self._written[:bound]
        return written | self._edited[key][:bound] if key in self._edited else written

    def mark_saved(self) -> None:
        """Start the record of changes afresh."""
        self._stepped = np.zeros(self.height, bool)
        self._written = np.zeros(self.height * self.width, bool)
        self._edited = {}

    def _hand_out(self, key: str, view: Array, file: int, offset: int) -> Array | MemmapArray:
        self.finish_save()
        self._viewed.add(key)  # for good: there is no telling when the caller writes to it
        if not self.folder or not view.flags.c_contiguous:
            return view
        path = self.folder.path / self._files(key)[file]
        return wrap_mapped(MemmapArray, view, path, offset, self.folder.mode)

    def _start_files(self, types: Mapping[str, RowType]) -> None:
        if self.folder:
            self.folder.create([name for key in types for name in self._files(key)])

    def _files(self, key: str) -> list[str]:
        name = file_name(key)
        return [f"env_{env}/{name}" for env in range(self.width)] if self.split else [name]

    def _allocate(self, key: str, row_type: RowType, height: int) -> Any:
        dtype, shape = row_type
        size = row_bytes(row_type)
        if not self.folder or not size:
            return np.zeros(((self._spacing or height) * self.width, *shape), dtype)
        file_bytes = size * height * (1 if self.split else self.width)
        # Large pages are slow to read in, so they are only for a file that will stay in the cache.
        large_pages = size < mmap.PAGESIZE and file_bytes <= 2**30
        memory = self.folder.map(self._files(key), file_bytes, self._spacing * size, large_pages)
        return memory.view(dtype).reshape(-1, *shape)

    def _places(self, slots: Array) -> Array:
        if not self.split or self.width == 1:
            return slots
        lines = slots // self.width
        return (slots - lines * self.width) * self._spacing + lines

    def _grid(self, key: str) -> Array:
        column, shape = self._columns[key], self.types[key][1]
        if self.split:
            by_stream = column.reshape(self.width, len(column) // self.width, *shape)
            return by_stream[:, : self.height].swapaxes(0, 1)
        return column.reshape(self.height, self.width, *shape)

    def _columns_changed(self) -> None:
        self._step = [
            (key, self._grid(key), (1, self.width, *shape), np.dtype(dtype.str))
            for key, (dtype, shape) in self.types.items()
        ]


class ProxyStorage(Storage):
    """Storage whose columns only imitate arrays: they have `take`, and get and set by index."""

    option: str  # the one that asked for it

    @property
    def can_be_read_later(self) -> bool:
        return False  # a call to CUDA from another thread would break the capture of a graph

    def view(self, key: str, env: int | None = None) -> Array:
        raise ValueError(f"With {self.option}, {key!r} has no view. Use `get` and `update`.")

    def view_slots(self, key: str, start: int, count: int) -> Array:
        rows = self.read(np.arange(start, start + count), [key])[key]
        rows.flags.writeable = False  # so that an edit fails, and is not lost in silence
        return rows

    def _columns_changed(self) -> None:
        pass
