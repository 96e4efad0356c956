"""Files and mappings: the calls that only some systems have, and what is done without them."""

import ctypes
import errno
import mmap
import os
import shutil
import sys
import warnings
import weakref
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from .aliases import Array

IS_POSIX = find_spec("fcntl") is not None
CAN_ADVISE = IS_POSIX and hasattr(mmap, "MADV_WILLNEED")
#: How a file system says that it lacks a call. 524 is Linux's ENOTSUPP, which some drivers leak.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}
_MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; the mmap module does not export it
_PIECE = 2**17  # the kernel may cut advice down to this, so the rest is asked for again
_PATIENCE = 8  # gathers without a read from a disk, after which the advice stops

if IS_POSIX:
    import fcntl
    import resource

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FileSystemWarning(UserWarning):
    """A file system lacks a call, so work goes on with a weaker promise."""


def try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed. False only if another is known to hold the lock."""
    if IS_POSIX:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            _warn("has no locks, so nothing keeps a second buffer out of this one's folder")
    return True


def sync_file(file: IO[Any]) -> bool:
    """Put an open file on the disk. False, with a warning, if its file system cannot."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        _warn("cannot sync files, so a crash of the machine may damage the latest saves")
        return False
    return True


def sync_folder(path: Path) -> bool:
    """Put a folder's names on the disk. False, with a warning, if its file system cannot."""
    try:
        if IS_POSIX:  # elsewhere a folder cannot be opened
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EBADF, errno.EACCES}:
            raise
        _warn("cannot sync folders, so a crash of the machine may lose the latest saves")
        return False
    return True


def free_bytes(folder: Path) -> int:
    """No limit, on a FUSE mount that reports no size."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else sys.maxsize


def reserve(path: Path, n_bytes: int) -> None:
    """Give a file real disk blocks: a write to a sparse mapping on a full disk is a SIGBUS."""
    path.open("ab").close()
    # Not to append: where glibc emulates `posix_fallocate`, it reads, and writes at offsets.
    with path.open("r+b") as file:
        size, free = file.seek(0, os.SEEK_END), free_bytes(path.parent)
        if (missing := n_bytes - size) > free:
            raise OSError(
                errno.ENOSPC,
                f"{path} needs {missing:,} more bytes and its disk has {free:,} free. "
                "Make room, use a smaller buffer or choose another folder.",
            )
        if missing > 0 and not _allocate(file.fileno(), n_bytes):
            for left in range(missing, 0, -(2**20)):
                file.write(bytes(min(left, 2**20)))


def _allocate(descriptor: int, n_bytes: int) -> bool:
    if not hasattr(os, "posix_fallocate"):
        return False
    try:
        os.posix_fallocate(descriptor, 0, n_bytes)
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EBADF}:
            raise
        return False
    return True


def _warn(lack: str) -> None:
    # From one line and with no path in the text, so that Python shows each kind once.
    warnings.warn(f"The file system {lack}.", FileSystemWarning, stacklevel=1)


def map_file(path: Path, n_bytes: int, private: bool, large_pages: bool) -> Array:
    """With `large_pages`, where the system has them, scattered small rows are found sooner."""
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
    with path.open("r+b") as file:
        memory = mmap.mmap(file.fileno(), n_bytes, access=access)
    if large_pages:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    # Unlike np.memmap, frombuffer keeps the mapping open for as long as any view lives.
    return np.frombuffer(memory, np.uint8)


def map_side_by_side(paths: list[Path], n_bytes: int, private: bool, spacing: int) -> Array:
    """Map files `spacing` bytes apart, so that one `take` gathers from them all. Needs POSIX.

    The mmap module cannot choose an address, hence libc. No descriptor stays open.
    """

    def map_at(address: int | None, size: int, access: int, flags: int, descriptor: int) -> int:
        mapped = _libc.mmap(address, size, access, flags, descriptor, 0)
        if mapped == -1:
            raise OSError(ctypes.get_errno(), f"Cannot map {size:,} bytes", str(paths[0]))
        return mapped

    total, access = spacing * len(paths), mmap.PROT_READ | mmap.PROT_WRITE
    start = map_at(None, total, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    memory = (ctypes.c_uint8 * total).from_address(start)
    weakref.finalize(memory, _libc.munmap, start, total).atexit = False
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
    for place, path in enumerate(paths):
        with path.open("r+b") as file:
            map_at(start + place * spacing, n_bytes, access, flags, file.fileno())
    return np.frombuffer(memoryview(memory), np.uint8)


class Prefetcher:
    """Asks the disk for all of a sample's rows at once. Needs `CAN_ADVISE`.

    Page faults read one place at a time, and much that is not wanted around it. But advice takes a
    system call for each stretch of rows, so it is given only while this process reads from a disk.
    """

    _reads = _patience = 0

    def is_needed(self) -> bool:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        reads, self._reads = self._reads, usage.ru_majflt + usage.ru_inblock
        self._patience = _PATIENCE if reads != self._reads else max(self._patience - 1, 0)
        return self._patience > 0

    def fetch(self, columns: Iterable[Array], spans: list[slice]) -> None:
        for column in columns:
            base, width = column.ctypes.data, column.strides[0]
            for span in spans:
                start, stop = base + span.start * width, base + span.stop * width
                start -= start % mmap.PAGESIZE
                _libc.madvise(start, stop - start, mmap.MADV_WILLNEED)
                for piece in range(start + _PIECE, stop, _PIECE):
                    _libc.madvise(piece, min(_PIECE, stop - piece), mmap.MADV_WILLNEED)
