"""The parts that a buffer is made of, and how they reach other processes."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np

from .aliases import PathLike, Seed, private_zeros
from .draws import Epoch, OnlineQueue, WithoutReplacement
from .end_count import EndCount
from .index import Index
from .meta import MetaTable
from .options import Options
from .priorities import Priorities, Prioritized
from .scratch import ScratchFolder
from .snapshot import History
from .storage import Storage

if TYPE_CHECKING:
    from .shared import Ledger

Method = TypeVar("Method", bound=Callable[..., Any])
_SMALL_PARTS = ("_index", "_queue", "_epoch", "_meta", "_rng")


def in_turn(method: Method) -> Method:
    """Make a method of a shared buffer hold the lock, and see what other processes have done."""

    @wraps(method)
    def locked(self: "Parts", /, *arguments: Any, **options: Any) -> Any:
        if self._ledger is None:
            return method(self, *arguments, **options)
        with self._turn():
            return method(self, *arguments, **options)

    return cast(Method, locked)


class Parts(Options):
    """Owns the storage, the generator and the samplers' state."""

    _validating = False
    _split_files = False
    _storage: Storage
    _priorities: Priorities | None
    _ends: EndCount | None  # only a ring that keeps its rows in order has one
    _ledger: "Ledger | None"  # only a shared buffer has one

    def __init__(self, index: Index, seed: Seed, /, *settings: Any, **options: Any) -> None:
        super().__init__(index, *settings, **options)
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._queue, self._history = OnlineQueue(index.n_envs), History()
        self._epoch = Epoch() if isinstance(self.sampler, WithoutReplacement) else None
        self._meta = MetaTable(self._meta_fields)
        self._open(self._rows_dir)
        self._storage.create(self._fields)
        self._commit()

    @in_turn
    def clear(self) -> None:
        """Forget every row, and keep the columns and their files."""
        self._index.clear()
        self._commit()
        self._meta = MetaTable(self._meta_fields)
        if self._ledger:
            self._ledger.own_heads.clear()
        if self._ends:
            self._ends.recount_all()
        if self._priorities:
            self._priorities.start_over(self._index)

    def close(self) -> None:
        """Free the rows, and remove the mapped files. Snapshots are not affected.

        Other processes that have a shared buffer keep its rows.
        """
        self._index.clear()
        self._priorities = self._ends = self._ledger = None
        if not self._storage.closed:
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        storage, slots = self._storage, self._index.occupied_slots()
        state = self._portable_state() | {"_ledger": None, "_validating": False}
        # Copied, so that not even `copy.copy` gives two buffers one index.
        state |= {name: copy.deepcopy(state[name]) for name in _SMALL_PARTS}
        if priorities := self._priorities:
            state["_priorities"] = priorities.values[slots], priorities.highest, priorities.samples
        return state | {"_storage": (storage.types, storage.read(slots))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _history=History())  # an old pickle's has other fields
        self._open(None)
        (types, rows), slots = state["_storage"], self._index.occupied_slots()
        self._storage.create(types)
        self._storage.fill(slots, rows)
        if priorities := self._priorities:
            values, priorities.highest, priorities.samples = state["_priorities"]
            priorities.start_over(self._index, [(slots, values)])
        self._commit()

    def _portable_state(self) -> dict[str, Any]:
        """The attributes, without those that a copy or another process makes for itself."""
        self._storage.check_open()
        return self.__dict__ | {"_priorities": None, "_ends": None, "_history": History()}

    def _open(self, folder: PathLike | None) -> None:
        """Make the empty parts that are as large as the buffer. No `folder` means a private one."""
        grid, self._ledger = self._index.grid, None
        files = ScratchFolder(folder, self._memmap_mode) if "memmap" in self._chosen else None
        # Imported here, as they need torch, h5py and POSIX.
        if self._rows_device is not None:
            from .device import DeviceStorage

            self._storage = DeviceStorage(*grid, self._rows_device)
        elif "hdf5_dir" in self._chosen:
            from .hdf5 import Hdf5Storage

            self._storage = Hdf5Storage(grid[0], ScratchFolder(folder, "r+"), self._compression)
        elif "shared" in self._chosen:
            from .shared import Ledger, SharedMemory, SharedStorage

            self._ledger = Ledger(SharedMemory())
            self._storage = SharedStorage(*grid, files, self._split_files, self._ledger.memory)
        else:
            self._storage = Storage(*grid, files, self._split_files)
        self._open_tables()

    def _open_tables(self) -> None:
        index, zeros, self._priorities, self._ends = self._index, private_zeros, None, None
        if self._ledger:
            zeros = self._ledger.memory.zeros
            ForkingPickler.register(type(self), _hand_over)
        if index.in_order and not index.by_episode:
            self._ends = EndCount(index.size, index.n_envs, zeros)
        if isinstance(self.sampler, Prioritized):
            self._priorities = Priorities(self.sampler, math.prod(index.grid), zeros, self._storage)

    def _turn(self) -> AbstractContextManager[None]:
        return self._ledger.turn(self._catch_up, self._counters) if self._ledger else nullcontext()

    def _commit(self) -> None:
        """Tell other processes now, in case this one dies before its turn ends."""
        if self._ledger:
            self._ledger.commit(self._counters())

    def _counters(self) -> tuple[Any, ...]:
        if priorities := self._priorities:
            priorities.settle()
        progress = priorities and (priorities.highest, priorities.samples)
        return self._index, self._queue, self._rng.bit_generator.state, progress

    def _catch_up(self, counters: tuple[Any, ...], after_a_death: bool) -> None:
        self._index, self._queue, self._rng.bit_generator.state, progress = counters
        if priorities := self._priorities:
            priorities.highest, priorities.samples = progress
            priorities.settle(everything=after_a_death)


def by_reference(buffer: Parts) -> tuple[Any, ...]:
    """How to pickle a mapped or shared buffer so that it attaches to the same rows."""
    return _attach, (type(buffer), buffer._portable_state())


def _hand_over(buffer: Parts) -> Any:
    """How `multiprocessing` pickles a buffer: a shared one by reference, any other by value."""
    return by_reference(buffer) if buffer._ledger else buffer.__reduce_ex__(4)


def _attach(cls: type[Parts], state: dict[str, Any]) -> Parts:
    buffer = cls.__new__(cls)
    buffer.__dict__.update(state)
    if buffer._ledger:
        buffer._open_tables()
    return buffer
