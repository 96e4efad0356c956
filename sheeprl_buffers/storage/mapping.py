"""Mapping files into memory, and reading ahead in them, with the calls that the system has."""

import ctypes
import mmap
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.system import IS_POSIX

CAN_ADVISE = IS_POSIX and hasattr(mmap, "MADV_WILLNEED")
_MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; the mmap module does not export it
_PIECE = 2**17  # the kernel may cut advice down to this, so the rest is asked for again
_PATIENCE = 8  # gathers without a read from a disk, after which the advice stops

if IS_POSIX:
    import resource

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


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
