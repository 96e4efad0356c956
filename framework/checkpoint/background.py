"""Writes a run's checkpoints on another thread, while training goes on."""

import logging
import os
import weakref
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any, Self

from lightning_fabric import Fabric
from torch import Tensor

from framework.checkpoint import checkpoint_folder
from framework.checkpoint.callback import CheckpointCallback, failing_together, sharing_failure
from framework.distributed.ranks import Ranks
from framework.state import plain
from framework.system import capacity
from sheeprl_buffers import Buffer, PendingSave

log = logging.getLogger(__name__)

MAX_ROW_BYTES = 2**30  # of rows that training overwrites before they are saved


class BackgroundCheckpoints(CheckpointCallback):
    """`begin` freezes a cut and hands it to a thread, which never calls CUDA.

    Every rank must build one, and call `begin`. Leaving `with` waits for the save under way.

    Attributes:
        step: Of the latest save that was begun.
    """

    def __init__(self, folder: Path, keep_last: int | None, fabric: Fabric) -> None:
        super().__init__(folder, keep_last)
        self._fabric, self.step = fabric, 0
        # In a group of their own, the writers' messages cannot cross those of training.
        writers = Ranks(fabric.global_rank, fabric.world_size)
        self._with_other_writers = partial(
            sharing_failure, lambda failure: writers.highest(failure)[0]
        )
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing: futures.Future[None] | None = None
        self._rows: PendingSave | None = None
        _ALL.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        if is_interrupted and (rows := self._rows):
            rows.cancel()
        self._thread.shutdown()
        if self._writing and (failure := self._writing.exception()) and not is_interrupted:
            log.warning("Could not save step %d: %s", self.step, failure)

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise at once."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def begin(
        self, step: int, state: dict[str, Any], buffer: Buffer | None, info: dict[str, Any]
    ) -> None:
        """`on_checkpoint`, which returns once all is frozen. Call `wait` before the next."""
        fabric, self.step = self._fabric, step
        free, encoded, is_copied = capacity.free_memory() // fabric.world_size, {}, True
        try:
            folder = self._make_partial(fabric, step)
            with failing_together(fabric):
                if fabric.is_global_zero:
                    encoded = checkpoint_folder.encode(state)
                    if is_copied := _count_bytes(encoded) <= free // 2:
                        encoded = plain.map_tensors(encoded, lambda t: t.to("cpu", copy=True))
                if buffer is not None:
                    self._freeze_rows(buffer, folder, min(MAX_ROW_BYTES, free // 4))
        except BaseException:
            if self._rows:
                self._rows.cancel()
            self._finish()
            raise
        buffers = 0 if buffer is None else fabric.world_size
        write = partial(self._write, folder, step, encoded, info, buffers)
        if is_copied:
            self._writing = self._thread.submit(write)
        else:
            log.info("Training waits for this save, as memory has no room for a copy of it.")
            write()

    def wait(self) -> None:
        """Return once the save under way is complete, or raise, once, what made it fail."""
        if writing := self._writing:
            futures.wait([writing])
            self._writing = None
            writing.result()

    def _freeze_rows(self, buffer: Buffer, folder: Path, max_bytes: int) -> None:
        if type(buffer).save is not Buffer.save:  # a subclass may save more than we could freeze
            self._save_buffer(self._fabric, buffer, folder)
        else:
            path, previous = self._snapshots(self._fabric, folder)
            self._rows = buffer.begin_save(path, link_from=previous, max_bytes=max_bytes)

    def _write(
        self, folder: Path, step: int, state: dict[str, Any], info: dict[str, Any], buffers: int
    ) -> None:
        try:
            with self._with_other_writers():
                if self._rows:
                    self._rows.write()
            with self._with_other_writers():
                if self._fabric.is_global_zero:
                    checkpoint_folder.write(folder, step, state, info, buffers)
                    self._commit(folder, step)
        finally:
            self._finish()

    def _finish(self) -> None:
        self._rows = None
        if self._fabric.is_global_zero:
            self.tidy()


def _count_bytes(encoded: Any) -> int:
    tensors: list[Tensor] = []
    plain.map_tensors(encoded, tensors.append)
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _wait_for_all() -> None:
    """A forked worker would inherit the locks that a writer holds, with nobody to release them."""
    futures.wait([each._writing for each in _ALL if each._writing])


_ALL: weakref.WeakSet[BackgroundCheckpoints] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_all)
