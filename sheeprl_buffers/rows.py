"""Reading and editing the rows that a buffer holds."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from . import checks, neighbours
from .aliases import Array, Batch, Sample
from .index import Runs
from .neighbours import END_FLAGS
from .options import RANDOM_ROWS
from .parts import Parts, in_turn
from .priorities import Prioritized


class Rows(Parts):
    @property
    @in_turn
    def n_stored(self) -> int:
        """Rows alive, over all environments, those of open episodes included."""
        return self._index.n_stored

    @in_turn
    def get_all_rows(self) -> Batch:
        """Copies of the live rows as `[n_stored, ...]`: oldest first, env after env."""
        return self._storage.read(self._index.slots(self._index.live_ids()))

    @in_turn
    def get(self, ids: ArrayLike) -> Batch:
        """Copies of rows as `[*ids.shape, ...]`. The id -1 gives zeros, a stale one a KeyError."""
        ids = checks.as_ids(ids)
        alive = self._index.remaining(ids) > 0
        if (stale := ids[~alive & (ids != -1)]).size:
            raise KeyError(f"No live row has the id {stale[0]}: it may have been overwritten.")
        batch = self._storage.read(np.where(alive, self._index.slots(ids), 0).reshape(-1))
        for rows in batch.values():
            rows[~alive.reshape(-1)] = 0
        return unflatten(batch, ids.shape)

    @in_turn
    def update(self, ids: ArrayLike, values: Mapping[str, ArrayLike]) -> None:
        """Overwrite some columns of these rows with `[*ids.shape, ...]` values.

        Stale ids and -1 are dropped. Where an id comes twice, its last value wins.
        """
        ids = checks.as_ids(ids)
        arrays = {key: checks.as_array(value) for key, value in values.items()}
        arrays = checks.conform(arrays, self._storage.types, ids.shape)
        unique, from_end = np.unique(ids.ravel()[::-1], return_index=True)
        alive = self._index.remaining(unique) > 0
        places = ids.size - 1 - from_end[alive]
        rows = {key: a.reshape(ids.size, *a.shape[ids.ndim :])[places] for key, a in arrays.items()}
        self._edit(unique[alive], rows)

    @in_turn
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set these rows' priorities, given in the shape of `ids`. A window has its first row's.

        Stale ids and -1 are dropped. Where an id comes twice, its last value wins.
        """
        ids = checks.as_ids(ids)
        values, alive = self._as_priorities(priorities, ids.shape), self._index.begins(ids, 1)
        if self._priorities:
            ids = ids[alive]
            self._priorities.put(self._index.slots(ids), ids, values[alive])

    def _edit(self, ids: Array, rows: Batch) -> None:
        slots, moves_ends = self._index.slots(ids), rows.keys() & END_FLAGS
        if self._ends and moves_ends:
            self._ends.recount_from(ids)
        self._storage.write(slots, rows)
        if self._priorities and moves_ends:
            self._priorities.recheck(slots)

    def _ends_episode(self, ids: Array) -> Array:
        return self._storage.flag(self._index.slots(ids), *END_FLAGS)

    def _runs_to_copy(self) -> Runs:
        """The runs, `closed` only where a copy needs a break: whole episodes need none."""
        index, runs = self._index, self._index.runs()
        whole = index.by_episode & self._ends_episode(runs.last(index.stride))
        return runs._replace(stream=runs.stream % self.n_envs, closed=runs.closed & ~whole)

    def _rows_to_copy(self, ids: Array) -> Batch:
        """The stored rows, with their `_priorities` if there are any."""
        slots, priorities = self._index.slots(ids), self._priorities
        weights = {"_priorities": priorities.values[slots]} if priorities else {}
        return self._storage.read(slots) | weights

    def _read(
        self, ids: Array, keys: Collection[str] | None = None, mask: Array | None = None
    ) -> Sample:
        """Live rows as samplers give them: with frames stacked, and zeros where not `mask`."""
        index, storage, depth = self._index, self._storage, self._frame_stack
        keys = storage.types if keys is None else keys
        mask = None if mask is None or mask.all() else mask
        ids = ids if mask is None else np.where(mask, ids, ids.max())
        if not depth:
            return storage.gather(index.slots(ids), keys, mask)
        stacks = index.slots(neighbours.stack_ids(index, storage, ids, depth))
        batch: Sample = {}
        for key in keys:
            slots = stacks if key in self.obs_keys else stacks[..., -1]
            batch |= storage.gather(slots, [key], mask)
        return batch

    def _read_next(self, ids: Array, keys: Collection[str], prefix: str = "next_") -> Sample:
        return {prefix + key: rows for key, rows in self._read(ids, keys).items()}

    def _read_masked(self, ids: Array, mask: Array, keys: Collection[str] | None = None) -> Sample:
        ids = np.where(mask, ids, -1)
        return self._read(ids, keys, mask) | {"_mask": mask, "_ids": ids}

    def _read_meta(self, ids: Array, keys: Iterable[str] | None = None) -> Batch:
        """The meta fields of these rows' episodes."""
        if not self._meta.types:
            return {}
        values = self._meta.read(self._index.names(ids))
        return values if keys is None else {key: values[key] for key in keys}

    def _as_priorities(self, priorities: ArrayLike, shape: tuple[int, ...]) -> Array:
        if not isinstance(self.sampler, Prioritized):
            raise ValueError("Priorities need a buffer that is built with sampler=Prioritized().")
        return checks.as_priorities(priorities, shape)

    def _require_neighbours(self, purpose: str) -> None:
        if not self._index.in_order:
            raise ValueError(f"{purpose} needs neighbouring rows, which {RANDOM_ROWS} loses.")
        if self._index.tangled:
            raise ValueError(
                f"{purpose} needs neighbouring rows, and several processes took turns inside one "
                "environment's episode. Give each writer its own environment, and clear() this."
            )


def unflatten(batch: Batch, shape: tuple[int, ...]) -> Batch:
    """`[prod(shape), ...]` arrays as `[*shape, ...]`."""
    return {key: rows.reshape(shape + rows.shape[1:]) for key, rows in batch.items()}
