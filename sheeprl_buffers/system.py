"""Files: the calls that only some systems have, and what is done without them."""

import errno
import os
import shutil
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

IS_POSIX = find_spec("fcntl") is not None
#: How a file system says that it lacks a call. 524 is Linux's ENOTSUPP, which some drivers leak.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}

if IS_POSIX:
    import fcntl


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
