"""Sharing a buffer between processes, which hold one lock for each call. Needs POSIX."""

import fcntl
import math
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sheeprl_buffers.aliases import Array, RowType
from sheeprl_buffers.storage.arrays import Storage
from sheeprl_buffers.storage.scratch import ScratchFolder

_VERSION, _BUSY = range(2)


class SharedMemory:
    """Files without a path: the kernel frees them with their last process, however that ends.

    It pickles only for `multiprocessing`, which hands the open files over.
    """

    def __init__(self, handed_over: Mapping[str, Any] | None = None) -> None:
        self._files = {name: file.detach() for name, file in (handed_over or {}).items()}
        weakref.finalize(self, _close_all, self._files)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, ({name: DupFd(file) for name, file in self._files.items()},)

    def file(self, name: str) -> int:
        if name not in self._files:
            self._files[name] = _nameless_file()
        return int(self._files[name])

    def zeros(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The array of this name, which is zero when it is first asked for."""
        n_bytes = max(math.prod(shape), 1) * np.dtype(dtype).itemsize
        os.ftruncate(self.file(name), n_bytes)
        memory = mmap.mmap(self.file(name), n_bytes)
        return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)


class SharedState:
    """The lock of a shared buffer, and the small state that says which rows are alive.

    The state is written to one of two files and committed by one store to the version, so a
    process that dies leaves all of the old state or all of the new.
    """

    _inside: bool
    _seen: int  # the version that this process's own state is

    def __init__(self, memory: SharedMemory, n_envs: int) -> None:
        self.memory, self._n_envs = memory, n_envs
        self._header = memory.zeros("header", (2,), np.int64)
        self._lock_file, *self._pages = (memory.file(name) for name in ("lock", "even", "odd"))
        self._start_afresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedState, (self.memory, self._n_envs)

    @contextmanager
    def lock(self, load: Callable[[Any, bool], None], dump: Callable[[], Any]) -> Iterator[None]:
        """Hold the lock. `load(state, after_a_death)` precedes the block and `dump()` follows."""
        if self._pid != os.getpid():
            self._start_afresh()
        with self._threads:
            if self._inside:
                yield
                return
            try:
                self._inside = True
                fcntl.lockf(
                    self._lock_file, fcntl.LOCK_EX
                )  # unlike flock's, a fork does not share it
                version, died = self._header.tolist()
                self._header[_BUSY] = True
                if version and (died or version != self._seen):
                    page = self._pages[version % 2]
                    load(pickle.loads(os.pread(page, os.fstat(page).st_size, 0)), bool(died))
                try:
                    yield
                finally:
                    state, self._seen = dump(), -1  # a block that fails is not committed
                    self._header[_BUSY] = False
                self.commit(state)
            finally:
                self._inside = False
                fcntl.lockf(self._lock_file, fcntl.LOCK_UN)

    def commit(self, state: Any) -> None:
        version = int(self._header[_VERSION]) + 1
        os.pwrite(self._pages[version % 2], pickle.dumps(state, pickle.HIGHEST_PROTOCOL), 0)
        self._header[_VERSION] = self._seen = version

    def _start_afresh(self) -> None:
        self._pid, self._threads = os.getpid(), threading.RLock()
        self._inside, self._seen = False, -1
        self.own_heads = np.zeros(self._n_envs, np.int64)  # where this process left each stream


class SharedStorage(Storage):
    """Its columns are made once and for all, since other processes have mapped them."""

    def __init__(
        self, height: int, width: int, files: ScratchFolder | None, split: bool, ram: SharedMemory
    ) -> None:
        self._memory, self.types, self._own_save = ram, {}, -1
        super().__init__(height, width, files, split)

    def reset(self, height: int) -> None:
        if self.types:
            self.mark_saved()
        else:
            super().reset(height)

    def create(self, types: Mapping[str, RowType]) -> None:
        if not self.types:
            super().create(types)

    def close(self) -> None:
        self.types = {}
        super().close()
        del self._memory, self._saves

    def view(self, key: str, env: int | None = None) -> Array:
        raise ValueError(f"A view of {key!r} would bypass a shared buffer's lock. Use `get`.")

    @property
    def can_be_read_later(self) -> bool:
        return False

    def changed(self, key: str, bound: int) -> Array:
        # After another process's save, the marks no longer say what changed since ours.
        return super().changed(key, bound) | (self._saves[0] != self._own_save)

    def mark_saved(self) -> None:
        if self.types:
            self._saves[0] = self._own_save = int(self._saves[0]) + 1
            for marks in (self._stepped, self._written, *self._edited.values()):
                marks[:] = False
        else:
            super().mark_saved()

    def _allocate(self, key: str, row_type: RowType, height: int) -> Any:
        if self.folder:
            return super()._allocate(key, row_type, height)
        return self._memory.zeros(f"column {key}", (height * self.width, *row_type[1]), row_type[0])

    def _columns_changed(self) -> None:
        self._saves = self._memory.zeros("saves", (1,), np.int64)
        self._stepped = self._memory.zeros("stepped", (self.height,), bool)
        shape = len(self.types) + 1, self.height * self.width
        self._written, *edited = self._memory.zeros("marks", shape, bool)
        self._edited = dict(zip(self.types, edited, strict=True))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("sheeprl_buffers")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _close_all(files: dict[str, int]) -> None:
    for file in files.values():
        os.close(file)
