"""Locks that hold up on a cluster's file system, each with a record of the process that has it.

The record settles what the lock cannot: some file systems have no locks, some have them for each
node alone, and NFS may keep those of a node that has died.
"""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil
from filelock import FileLock, Timeout

from sheeprl_buffers.system import UNSUPPORTED


class Holder(NamedTuple):
    lock: str  # a copy of a run's folder has its record too
    host: str
    pid: int
    started_at: float  # tells it from a later process with the same id
    slurm_job: str | None
    slurm_restarts: str

    @classmethod
    def this_process(cls, lock: Path) -> Self:
        process = socket.gethostname(), os.getpid(), psutil.Process().create_time()
        return cls(str(lock.resolve()), *process, *_slurm_attempt())

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    def is_seen_holding(self, lock: Path) -> bool:
        with suppress(psutil.Error):
            if self.is_local and (process := psutil.Process(self.pid)).status() != "zombie":
                return (process.create_time(), str(lock.resolve())) == (self.started_at, self.lock)
        return False

    def was_requeued(self) -> bool:
        """Whether SLURM has given it up, and has started this process in its place."""
        job, restarts = _slurm_attempt()
        return self.slurm_job == job and self.slurm_restarts != restarts


class LockedError(Exception):
    def __init__(self, holder: Holder | None) -> None:
        super().__init__(holder)
        self.holder = holder


def holder_of(path: Path) -> Holder | None:
    with suppress(OSError, ValueError, TypeError):
        return Holder(**json.loads(_record(path).read_bytes()))
    return None


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Yields whether the file system has locks. If not, only this node's processes are kept out.

    Raises:
        LockedError: Another process has the lock.
    """
    holder = holder_of(path)
    if holder and holder.was_requeued():
        path.unlink(missing_ok=True)  # its lock stays with the old file
    # A soft lock, which is only a file, would outlive a job that dies on another node.
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise LockedError(holder) from None
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        if holder and holder.is_seen_holding(path):
            raise LockedError(holder) from None
    try:
        with suppress(OSError):  # a full disk has its own message
            _record(path).write_text(json.dumps(Holder.this_process(path)._asdict()))
        yield lock.is_locked
    finally:
        remove(path)
        lock.release()


@contextmanager
def awaited(path: Path) -> Iterator[None]:
    """`locked`, which waits for the other process."""
    with ExitStack() as stack:
        while True:
            with suppress(LockedError):
                stack.enter_context(locked(path))
                break
            time.sleep(0.05)
        yield


def remove(path: Path) -> None:
    for file in (_record(path), path):
        with suppress(OSError):
            file.unlink()


def _slurm_attempt() -> tuple[str | None, str]:
    return os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT", "0")


def _record(path: Path) -> Path:
    return path.with_name(f"{path.name}-holder")
