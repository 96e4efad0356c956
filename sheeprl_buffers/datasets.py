"""Torch datasets over a buffer's rows. Importing this module imports torch."""

import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from . import checks, draws, neighbours
from .aliases import Array, Sample
from .parts import by_reference
from .samplers import Samplers
from .tensors import Tensors, get_tensors


class BufferDataset(data.Dataset[Tensors]):
    """The episodes or rows that a buffer held when the dataset was made. It copies none of them.

    An integer gives one item, and a list of integers a batch that is gathered at once.
    """

    def __init__(
        self,
        buffer: Samplers,
        by: str,
        fields: Sequence[str] | None,
        meta_fields: Sequence[str] | None,
        n_step: int | None,
        gamma: float,
    ) -> None:
        self._buffer, self._n_step, self._gamma = buffer, n_step, gamma
        self._keys = checks.as_keys(fields, buffer._storage.types, "fields")
        self._meta_keys = checks.as_keys(meta_fields, buffer._meta_fields, "meta_fields")
        self._lengths: Array | None = None
        chosen = buffer._chosen
        self._can_attach = bool(chosen & {"shared", "memmap"}) and "memmap_mode='c'" not in chosen
        if by == "episode" and n_step is None:
            self._ids, self._lengths = buffer._all_episodes()
        elif by == "timestep":
            tests = buffer._tests()
            if n_step is not None:
                tests = buffer._transition_tests("A dataset with n_step", n_step, gamma) + tests
                tests.insert(0, lambda ids: buffer._index.begins(ids, 2))
            self._ids = draws.sift(buffer._index.live_ids(), tests)
        else:
            raise ValueError(
                f"by must be 'timestep', or 'episode' without n_step; got {by!r} and {n_step=}."
            )

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, item: int | list[int]) -> Tensors:
        with self._buffer._turn():
            batch = get_tensors(self._gather(np.atleast_1d(item)), dtype=None, device=None)
        return batch if np.ndim(item) else {key: rows[0] for key, rows in batch.items()}

    def __getstate__(self) -> dict[str, Any]:
        if not self._can_attach:
            raise ValueError(
                "A spawned worker would need a copy of this buffer. Build it with memmap=True or "
                "shared=True, or start the workers with multiprocessing_context='fork'."
            )
        return self.__dict__ | {"_buffer": _Reference(self._buffer)}

    def loader(
        self, batch_size: int, shuffle: bool, drop_last: bool, **options: Any
    ) -> data.DataLoader[Tensors]:
        if options.keys() & {"sampler", "batch_sampler"}:
            raise ValueError("For a sampler of your own, give `dataset()` to torch's DataLoader.")
        if options.get("num_workers"):
            self._buffer._refuse_conflicts("num_workers")
            if not self._can_attach and "fork" in multiprocessing.get_all_start_methods():
                options.setdefault("multiprocessing_context", "fork")
        order: Any = range(len(self))
        if shuffle and len(self):
            order = data.RandomSampler(self, generator=options.get("generator"))
        batches = data.BatchSampler(order, batch_size, drop_last)
        return data.DataLoader(self, batch_size=None, sampler=batches, **options)

    def _gather(self, items: Array) -> Sample:
        buffer, ids = self._buffer, self._ids[items]
        alive, depth = buffer._index.remaining(ids).all(), buffer._frame_stack
        if not alive or (depth and not buffer._has_history(depth)(ids).all()):
            raise KeyError("Rows of this dataset have been overwritten since. Make a new one.")
        if self._lengths is not None:
            batch = buffer._read_episodes(ids, self._lengths[items], self._keys)
        else:
            batch = buffer._read(ids, self._keys) | {"_ids": ids}
        if self._n_step is not None:
            parts = buffer._index, buffer._storage
            ends, targets = neighbours.n_step_targets(*parts, ids, self._n_step, self._gamma)
            batch |= buffer._read_next(ends, buffer.obs_keys) | targets
        return buffer._storage.deliver(batch | buffer._read_meta(ids, self._meta_keys))


@dataclass
class _Reference:
    """Unpickles as a buffer that is attached to the same rows."""

    buffer: Samplers

    def __reduce__(self) -> tuple[Any, ...]:
        return by_reference(self.buffer)
