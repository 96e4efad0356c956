"""Saves and restores checkpoints from any Fabric script, ours included."""

import errno
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from framework.checkpoint import checkpoint_folder
from framework.checkpoint.checkpoint_folder import (
    Checkpoint,
    list_checkpoints,
    newest_whole,
    step_of,
)
from framework.distributed.ranks import call_collective
from framework.errors import (
    CheckpointError,
    DamagedCheckpointError,
    LostRankError,
    UnreadableBufferError,
)
from framework.system.display import TransferProgress
from sheeprl_buffers import Buffer, SnapshotError
from sheeprl_buffers.system import sync_folder

log = logging.getLogger(__name__)

_NO_ERRNO = 2**16  # stands for a failure that is no OSError


class CheckpointCallback:
    """Keeps the last `keep_last` checkpoints (None: all) as `folder/step_<N>`.

    A checkpoint is written under another name and then renamed, so that a folder named `step_<N>`
    is complete whenever the process is killed. Every rank must make each call.
    """

    def __init__(self, folder: str | Path, keep_last: int | None = 2) -> None:
        if keep_last is not None and keep_last < 1:
            raise ValueError(f"keep_last must be at least 1, or None to keep all, not {keep_last}.")
        self.folder = Path(folder)
        self.keep_last = keep_last

    def on_checkpoint(
        self,
        fabric: Fabric,
        step: int,
        state: Mapping[str, Any],
        buffer: Buffer | None = None,
        info: dict[str, Any] | None = None,
    ) -> None:
        """Save rank 0's `state`, and each rank's `buffer`.

        Values of `state` are plain data or have a `state_dict`. `info` is JSON for the manifest.
        """
        if int(step) != step or step < 0:
            raise ValueError(f"step must be a whole number that is not negative, not {step!r}.")
        step = int(step)
        try:
            partial = self._make_partial(fabric, step)
            with failing_together(fabric):
                if buffer is not None:
                    self._save_buffer(fabric, buffer, partial)
            with failing_together(fabric):
                if fabric.is_global_zero:
                    buffers = 0 if buffer is None else fabric.world_size
                    encoded = checkpoint_folder.encode(state)
                    checkpoint_folder.write(partial, step, encoded, info or {}, buffers)
                    self._commit(partial, step)
        finally:
            if fabric.is_global_zero:
                self.tidy()

    def restore(
        self, fabric: Fabric, state: MutableMapping[str, Any], buffer: Buffer | None = None
    ) -> int | None:
        """Load the newest whole checkpoint, and return its step, or None if there is none.

        Values of `state` that have a `load_state_dict` are loaded, tensors are overwritten in
        place, and the others are replaced. Another number of ranks shares out the buffers' rows.
        """
        with failing_together(fabric):
            if fabric.is_global_zero:
                self.tidy()
        paths = list_checkpoints(self.folder)
        if not paths:
            return None
        if buffer is not None:
            # Restoring a buffer verifies it, so the search for a whole one can wait for a failure.
            with suppress(DamagedCheckpointError, UnreadableBufferError):
                return self._load(fabric, Checkpoint(paths[-1], with_buffers=False), state, buffer)
        return self._load(fabric, newest_whole(paths), state, buffer)

    def set_aside(self, after: int) -> None:
        """Rename the checkpoints past a step, which were found damaged, and keep them."""
        for path in list_checkpoints(self.folder):
            if step_of(path) > after:
                names = (self.folder / f"damaged_{path.name}_{i}" for i in itertools.count())
                path.rename(next(name for name in names if not name.exists()))

    def remove(self, path: Path) -> None:
        """Delete a checkpoint, so that no kill leaves half of it to be found."""
        shutil.rmtree(path.rename(self.folder / f".partial_{path.name}"), ignore_errors=True)

    def tidy(self) -> None:
        """Clear away what an interrupted save left."""
        for path in self.folder.glob(".replaced_step_*"):
            final = self.folder / path.name.removeprefix(".replaced_")
            if final.exists():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.rename(final)
        for path in self.folder.glob(".partial_step_*"):
            shutil.rmtree(path, ignore_errors=True)

    def _load(
        self,
        fabric: Fabric,
        checkpoint: Checkpoint,
        state: MutableMapping[str, Any],
        buffer: Buffer | None,
    ) -> int:
        saved = checkpoint.state()
        if missing := sorted(state.keys() - saved.keys()):
            raise CheckpointError(f"{checkpoint.path} has no {missing}, only {sorted(saved)}.")
        if buffer is not None and checkpoint.buffers:
            restore_buffer(fabric, checkpoint, buffer)
        elif buffer is not None:
            log.warning("%s holds no buffer, so none is restored.", checkpoint.path)
        fabric.barrier()
        with failing_together(fabric):
            if fabric.is_global_zero:
                self.set_aside(after=checkpoint.step)
        for key, value in state.items():
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(saved[key])
            elif isinstance(value, torch.Tensor) and value.shape == saved[key].shape:
                value.detach().copy_(saved[key])  # an optimizer may hold this very tensor
            else:
                state[key] = saved[key]
        return checkpoint.step

    def _make_partial(self, fabric: Fabric, step: int) -> Path:
        """The folder that a checkpoint is written to."""
        partial = self.folder / f".partial_step_{step}"
        with failing_together(fabric):
            if fabric.is_global_zero:
                self.tidy()
                partial.mkdir(parents=True)
        return partial

    def _snapshots(self, fabric: Fabric, partial: Path) -> tuple[Path, Path | None]:
        """Where this rank's buffer goes, and where it went the last time."""
        name, earlier = f"buffer_{fabric.global_rank}", list_checkpoints(self.folder)
        return partial / name, earlier[-1] / name if earlier else None

    def _save_buffer(self, fabric: Fabric, buffer: Buffer, partial: Path) -> None:
        path, previous = self._snapshots(fabric, partial)
        with closing(TransferProgress("Saving the buffer")) as progress:
            buffer.save(path, link_from=previous, progress=progress)

    def _commit(self, partial: Path, step: int) -> None:
        final = self.folder / f"step_{step}"
        if final.exists():
            final.rename(self.folder / f".replaced_{final.name}")
        partial.rename(final)
        sync_folder(self.folder)
        paths = list_checkpoints(self.folder)
        if paths[-1] != final:
            log.warning("%s is later than step %d, so a restore would take it.", paths[-1], step)
        older = [path for path in paths if step_of(path) <= step]
        for path in older[: -self.keep_last] if self.keep_last else ():
            self.remove(path)


def restore_buffer(fabric: Fabric, checkpoint: Checkpoint, buffer: Buffer) -> None:
    """This rank's own rows or, if the number of ranks has changed, its share of everyone's.

    Raises:
        UnreadableBufferError: On every rank, if any of them cannot read its rows.
    """
    rank, count, reason = fabric.global_rank, fabric.world_size, ""
    try:
        with closing(TransferProgress("Loading the buffer")) as progress:
            if len(checkpoint.buffers) == count:
                buffer.restore(checkpoint.buffers[rank], progress=progress)
            else:
                buffer.restore(checkpoint.buffers, share=(rank, count), progress=progress)
    except SnapshotError as error:
        reason = str(error)
    if _highest(fabric, int(bool(reason))):
        raise UnreadableBufferError(reason or f"Another rank cannot read {checkpoint.path}.")


def failing_together(fabric: Fabric) -> AbstractContextManager[None]:
    """Waits for all ranks on leaving. If one fails they all raise, so that none waits forever.

    An error of the system, such as a full disk, is the same on all, so that they react alike.
    """
    return sharing_failure(lambda failure: _highest(fabric, failure))


@contextmanager
def sharing_failure(highest: Callable[[int], int]) -> Iterator[None]:
    """`failing_together`, among the ranks over which `highest` takes a number's maximum."""
    failure = _NO_ERRNO
    try:
        yield
        failure = 0
    except OSError as error:
        failure = error.errno or failure
        raise
    finally:
        failure = highest(failure)
    if failure == _NO_ERRNO:
        raise LostRankError("Another rank failed to write its part of the checkpoint.")
    if failure:
        raise OSError(failure, f"{os.strerror(failure)} on another rank")


@contextmanager
def tolerating_full_disk(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.warning("There is no space to save %s. Training goes on, and will try again.", what)


def _highest(fabric: Fabric, value: int) -> int:
    if fabric.world_size == 1:
        return value
    return int(call_collective(fabric.all_reduce, torch.tensor(value), reduce_op="max"))
