"""A save whose rows are frozen, and which any thread can write while the buffer is in use."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError

from sheeprl_buffers.aliases import Array, Progress
from sheeprl_buffers.snapshot.frozen import FrozenRows
from sheeprl_buffers.snapshot.writing import SnapshotWriter
from sheeprl_buffers.storage import SaveHooks, Storage


class PendingSave:
    """A save that `Buffer.begin_save` has frozen but not written. Any thread may use it.

    >>> import tempfile
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from sheeprl_buffers import ReplayBuffer, load
    >>> buffer = ReplayBuffer(1)
    >>> buffer.store(x=1)
    >>> with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
    ...     writing = threads.submit(buffer.begin_save(folder).write)
    ...     buffer.store(x=2)
    ...     writing.result()
    ...     load(folder).get_all_rows()
    {'x': array([1])}
    """

    def __init__(self, writer: SnapshotWriter, storage: Storage, max_bytes: int) -> None:
        self._writer, self._storage = writer, storage
        self._rows: FrozenRows | None = FrozenRows(storage, max_bytes)  # None once it has ended
        self._is_linked = self._is_cancelled = False
        self._error: BaseException | None = None
        self._progress: Progress | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()
        storage.pending_save = SaveHooks(self._before_change, self._run)
        if not storage.can_be_read_later:
            self._run(until_copied=True)

    def write(self, progress: Progress | None = None) -> None:
        """Return once the snapshot is complete, or raise what went wrong, on whichever thread."""
        self._progress = progress
        self._run()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        """Stop at the next block, as a failed save does. `write` then raises `CancelledError`."""
        self._is_cancelled = True
        self._run()

    def _before_change(self, keys: Iterable[str], slots: Array) -> None:
        rows = self._rows
        if rows and self._pid == os.getpid() and not all(rows.preserve(k, slots) for k in keys):
            self._run()

    def _run(self, until_copied: bool = False) -> None:
        """Do what is left of the work, or wait for the thread that is doing it."""
        # A fork inherits the locks, and not the threads that hold them.
        if self._pid != os.getpid():
            return
        with self._lock:
            if not (rows := self._rows):
                return
            try:
                self._link(rows)
                if until_copied and self._copy_all(rows):
                    return
                self._writer.write(rows.read, self._report)
            except BaseException as error:
                self._error = error
            self._rows = self._storage.pending_save = None
            if self._error and not isinstance(self._error, Exception):
                raise self._error  # such as Ctrl-C, which is meant for this thread

    def _link(self, rows: FrozenRows) -> None:
        self._stop_if_cancelled()
        if not self._is_linked:
            self._writer.link(self._report)
            self._is_linked = True
            for key in self._storage.types:
                rows.keep_only(key, self._writer.needed(key))

    def _copy_all(self, rows: FrozenRows) -> bool:
        needed = self._writer.needed
        return all(rows.preserve(k, slots) for k in self._storage.types for slots in needed(k))

    def _report(self, done: int, total: int) -> None:
        self._stop_if_cancelled()
        if self._progress:
            self._progress(done, total)

    def _stop_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError("This save was cancelled.")
