"""Torch datasets over a buffer's rows. Importing this module imports torch."""

import multiprocessing
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils import data

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Sample, Tensors
from sheeprl_buffers.batches import drawing, episodes, reading, transitions
from sheeprl_buffers.core import Core
from sheeprl_buffers.interop.tensors import get_tensors
from sheeprl_buffers.memmap import COPY_ON_WRITE
from sheeprl_buffers.sampling import rejection


class BufferDataset(data.Dataset[Tensors]):
    """The episodes or rows that a buffer held when the dataset was made. It copies none of them.

    An integer gives one item, and a list of integers a batch that is gathered at once.
    """

    def __init__(
        self,
        core: Core,
        by: str,
        fields: Sequence[str] | None,
        meta_fields: Sequence[str] | None,
        n_step: int | None,
        gamma: float,
    ) -> None:
        self._core, self._n_step, self._gamma = core, n_step, gamma
        if core.overrides:
            core.overrides.read_all()  # while the buffer is alive
        self._keys = checks.as_keys(fields, core.storage.types, "fields")
        self._meta_keys = checks.as_keys(meta_fields, core.meta.types, "meta_fields")
        self._lengths: Array | None = None
        options = core.options
        is_file_shared = options.memmap and options.memmap_mode not in COPY_ON_WRITE
        self._can_attach = options.shared or is_file_shared
        if by == "episode" and n_step is None:
            self._ids, self._lengths = episodes.list_episodes(core)
        elif by == "timestep":
            filters = drawing.option_filters(core)
            if n_step is not None:
                purpose = "A dataset with n_step"
                filters = transitions.transition_filters(core, purpose, n_step, gamma) + filters
                filters.insert(0, lambda ids: core.index.begins(ids, 2))
            self._ids = rejection.passing(core.index.live_ids(), filters)
        else:
            raise ValueError(
                f"by must be 'timestep', or 'episode' without n_step; got {by!r} and {n_step=}."
            )

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, item: int | list[int]) -> Tensors:
        with self._core.lock():
            batch = get_tensors(self._gather(np.atleast_1d(item)), dtype=None, device=None)
        return batch if np.ndim(item) else {key: rows[0] for key, rows in batch.items()}

    def __getstate__(self) -> dict[str, Any]:
        if not self._can_attach:
            raise ValueError(
                "A spawned worker would need a copy of this buffer. Build it with memmap=True or "
                "shared=True, or start the workers with multiprocessing_context='fork'."
            )
        return self.__dict__

    def loader(
        self, batch_size: int, shuffle: bool, drop_last: bool, **options: Any
    ) -> data.DataLoader[Tensors]:
        if options.keys() & {"sampler", "batch_sampler"}:
            raise ValueError("For a sampler of your own, give `dataset()` to torch's DataLoader.")
        if options.get("num_workers"):
            self._core.options.refuse_conflicts("num_workers")
            if not self._can_attach and "fork" in multiprocessing.get_all_start_methods():
                options.setdefault("multiprocessing_context", "fork")
        order: Any = range(len(self))
        if shuffle and len(self):
            order = data.RandomSampler(self, generator=options.get("generator"))
        batches = data.BatchSampler(order, batch_size, drop_last)
        return data.DataLoader(self, batch_size=None, sampler=batches, **options)

    def _gather(self, items: Array) -> Sample:
        core, ids = self._core, self._ids[items]
        alive, depth = core.index.remaining(ids).all(), core.options.frame_stack
        if not alive or (depth and not drawing.history_filter(core, depth)(ids).all()):
            raise KeyError("Rows of this dataset have been overwritten since. Make a new one.")
        if self._lengths is not None:
            batch = episodes.read_episodes(core, ids, self._lengths[items], self._keys)
        else:
            batch = reading.read(core, ids, self._keys) | {"_ids": ids}
        if self._n_step is not None:
            ends, targets = transitions.n_step_targets(core, ids, self._n_step, self._gamma)
            batch |= reading.read_later(core, ends, core.obs_keys) | targets
        return core.storage.to_output(batch | core.read_meta(ids, self._meta_keys))
