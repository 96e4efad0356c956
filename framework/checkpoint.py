"""Saves and restores checkpoints from any Fabric script, ours included."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from framework import checkpoint_folder
from framework.checkpoint_folder import Checkpoint, list_checkpoints, newest_whole, step_of
from framework.display import TransferProgress
from framework.errors import CheckpointError, LostRankError
from framework.ranks import talk
from sheeprl_buffers import Buffer

log = logging.getLogger(__name__)

_NOT_THE_SYSTEMS = 2**16  # in place of an errno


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
        partial, snapshot = self.folder / f".partial_step_{step}", f"buffer_{fabric.global_rank}"
        try:
            with together(fabric):
                if fabric.is_global_zero:
                    self.tidy()
                    partial.mkdir(parents=True)
            with together(fabric), closing(TransferProgress("Saving the buffer")) as progress:
                if buffer is not None:
                    earlier = list_checkpoints(self.folder)
                    previous = earlier[-1] / snapshot if earlier else None
                    buffer.save(partial / snapshot, link_from=previous, progress=progress)
            with together(fabric):
                if fabric.is_global_zero:
                    buffers = 0 if buffer is None else fabric.world_size
                    checkpoint_folder.write(partial, step, state, info or {}, buffers)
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
        with together(fabric):
            if fabric.is_global_zero:
                self.tidy()
        paths = list_checkpoints(self.folder)
        if not paths:
            return None
        checkpoint = newest_whole(paths)
        saved = checkpoint.state()
        if missing := sorted(state.keys() - saved.keys()):
            raise CheckpointError(f"{checkpoint.path} has no {missing}, only {sorted(saved)}.")
        fabric.barrier()
        with together(fabric):
            if fabric.is_global_zero:
                self.set_aside(after=checkpoint.step)
        for key, value in state.items():
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(saved[key])
            elif isinstance(value, torch.Tensor) and value.shape == saved[key].shape:
                value.detach().copy_(saved[key])  # an optimizer may hold this very tensor
            else:
                state[key] = saved[key]
        if buffer is not None and checkpoint.buffers:
            restore_buffer(fabric, checkpoint, buffer)
        elif buffer is not None:
            log.warning("%s holds no buffer, so none is restored.", checkpoint.path)
        return checkpoint.step

    def set_aside(self, after: int) -> None:
        """Rename the checkpoints past a step, which were found damaged, and keep them."""
        for path in list_checkpoints(self.folder):
            if step_of(path) > after:
                names = (self.folder / f"damaged_{path.name}_{i}" for i in itertools.count())
                path.rename(next(name for name in names if not name.exists()))

    def remove(self, path: Path) -> None:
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

    def _commit(self, partial: Path, step: int) -> None:
        final = self.folder / f"step_{step}"
        if final.exists():
            final.rename(self.folder / f".replaced_{final.name}")
        partial.rename(final)
        checkpoint_folder.sync_folder(self.folder)
        paths = list_checkpoints(self.folder)
        if paths[-1] != final:
            log.warning("%s is later than step %d, so a restore would take it.", paths[-1], step)
        older = [path for path in paths if step_of(path) <= step]
        for path in older[: -self.keep_last] if self.keep_last else ():
            self.remove(path)


def restore_buffer(fabric: Fabric, checkpoint: Checkpoint, buffer: Buffer) -> None:
    """This rank's own rows or, if the number of ranks has changed, its share of everyone's."""
    rank, count = fabric.global_rank, fabric.world_size
    with closing(TransferProgress("Loading the buffer")) as progress:
        if len(checkpoint.buffers) == count:
            buffer.restore(checkpoint.buffers[rank], progress=progress)
        else:
            buffer.restore(checkpoint.buffers, share=(rank, count), progress=progress)


@contextmanager
def together(fabric: Fabric) -> Iterator[None]:
    """Waits for all ranks on leaving. If one fails they all raise, so that none waits forever.

    An error of the system, such as a full disk, is the same on all, so that they react alike.
    """
    failure = _NOT_THE_SYSTEMS
    try:
        yield
        failure = 0
    except OSError as error:
        failure = error.errno or failure
        raise
    finally:
        if fabric.world_size > 1:
            failure = int(talk(fabric.all_reduce, torch.tensor(failure), reduce_op="max"))
    if failure == _NOT_THE_SYSTEMS:
        raise LostRankError("Another rank failed to write its part of the checkpoint.")
    if failure:
        raise OSError(failure, f"{os.strerror(failure)} on another rank")
