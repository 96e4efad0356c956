"""What every buffer class can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import checks, sampling
from .aliases import Array, Batch, PathLike, Seed
from .durable import Durable
from .errors import NotEnoughData
from .index import Index, Pool
from .sampling import END_FLAGS


class Buffer(Durable, ABC):
    """The base of all buffer classes. Any of them serves any algorithm through these methods.

    `sample_transitions` and `sample_sequences` need the row format: one row per observation, with
    `is_first`, `terminated`, `truncated`, the `rewards` that led to it and the `actions` taken.

    >>> from sheeprl_buffers import ReplayBuffer
    >>> buffer = ReplayBuffer(8, obs_keys=["state"], seed=0)
    >>> rows = {"state": [10, 11], "actions": [3, 0], "rewards": [0, 1], "is_first": [1, 0],
    ...         "terminated": [0, 0], "truncated": [0, 1]}
    >>> buffer.add({key: np.reshape(values, (2, 1, 1)) for key, values in rows.items()})
    >>> {key: value.item() for key, value in buffer.sample_transitions(1, gamma=0.5).items()}
    {'state': 10, 'actions': 3, 'next_state': 11, 'rewards': 1.0, '_discounts': 0.5, '_ids': 0}
    >>> ids = buffer.sample_sequences(4, length=2)["_ids"]
    >>> buffer.update(ids[-1], {"state": np.full((4, 1), 12)})
    >>> buffer.get_all_rows()["state"].tolist()
    [[10], [12]]
    """

    batch_axis: int  # of what `sample` returns

    def __init__(
        self,
        index: Index,
        obs_keys: Sequence[str],
        memmap: bool,
        memmap_dir: PathLike | None,
        memmap_mode: str,
        seed: Seed,
    ) -> None:
        self._obs_keys = (obs_keys,) if isinstance(obs_keys, str) else tuple(obs_keys)
        for key in self._obs_keys:
            checks.check_key(key)
        super().__init__(index, memmap, memmap_dir, memmap_mode, seed)

    @property
    def buffer_size(self) -> int:
        return self._index.size

    @property
    def n_envs(self) -> int:
        return self._index.n_envs

    @property
    def obs_keys(self) -> tuple[str, ...]:
        return self._obs_keys

    @property
    def n_stored(self) -> int:
        """Rows alive, over all environments, those of open episodes included."""
        return self._index.n_stored

    @property
    @abstractmethod
    def n_episodes(self) -> int:
        """Finished episodes alive."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add(self, data: "Mapping[str, Any] | Buffer", /) -> None:
        """Copy in `[steps, n_envs, ...]` arrays, or another buffer's rows: all of it or nothing."""

    def sample_transitions(self, batch_size: int, n_step: int = 1, gamma: float = 0.99) -> Batch:
        """Draw transitions of up to `n_step` steps, uniformly over the rows that begin one.

        Returns `[batch, ...]` arrays: each of `obs_keys` and its `next_<key>`, `actions`, and
        `_ids`; and as float32 `[batch, 1]`, `rewards` (the discounted sum) and `_discounts`
        (`gamma ** steps taken`, 0 after termination). Raises `NotEnoughData` if there is none yet.
        """
        checks.check_positive(batch_size=batch_size, n_step=n_step)
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, got {gamma}.")
        index, storage, keys = self._index, self._storage, (*self._obs_keys, "actions")
        self._require_row_format("sample_transitions", "is_first", *END_FLAGS, "rewards")
        checks.require(storage.types, keys, f"sample_transitions with obs_keys={self._obs_keys}")
        self._check_next_keys(self._obs_keys)
        pool = sampling.transition_starts(self._starts(2), index, storage)
        ids = sampling.draw(self._rng, pool, batch_size, "transition")
        lasts, targets = sampling.n_step_targets(index, storage, ids, n_step, gamma)
        batch = storage.read(index.slots(ids), keys) | self._read_next(lasts, self._obs_keys)
        return batch | targets | {"_ids": ids}

    def sample_sequences(self, batch_size: int, length: int, online: bool = False) -> Batch:
        """Draw windows of consecutive rows, uniformly over their starts; `online`: new first.

        Returns every column as `[length, batch, ...]`, with bool `_mask` and int64 `_ids`, both
        `[length, batch]`. On an `EpisodeBuffer` a short episode is padded with zero rows, whose
        mask is False and id -1. Raises `NotEnoughData` if there is no window yet.
        """
        checks.check_positive(batch_size=batch_size, length=length)
        self._require_row_format("sample_sequences", "is_first")
        index = self._index
        pool = self._starts(length, index.pads)
        starts = sampling.draw(self._rng, pool, batch_size, f"sequence of {length} rows")
        if online:
            self._queue.serve(index, starts, length, length, index.pads, closed_only=False)
        steps = np.arange(length)[:, None]
        mask = steps < index.remaining(starts)
        ids = np.where(mask, starts + steps * index.stride, -1)
        return self._read_padded(ids, mask) | {"_mask": mask, "_ids": ids}

    def get_all_rows(self) -> Batch:
        """Copies of the live rows as `[n_stored, ...]`: oldest first, env after env."""
        index = self._index
        return self._storage.read(index.slots(index.runs().ids(index.stride)))

    def get(self, ids: ArrayLike) -> Batch:
        """Copies of rows as `[*ids.shape, ...]`. The id -1 gives zeros, a stale one a KeyError."""
        ids = checks.as_ids(ids)
        alive = self._index.remaining(ids) > 0
        stale = ids[~alive & (ids != -1)]
        if stale.size:
            raise KeyError(f"No live row has the id {stale[0]}: it may have been overwritten.")
        return self._read_padded(ids, alive)

    def update(self, ids: ArrayLike, values: Mapping[str, ArrayLike]) -> None:
        """Overwrite some columns of these rows with `[*ids.shape, ...]` values.

        Stale ids and -1 are dropped. Where an id comes twice, its last value wins.
        """
        ids = checks.as_ids(ids)
        arrays = {key: np.asarray(value) for key, value in values.items()}
        arrays = checks.conform(arrays, self._storage.types, ids.shape)
        unique, from_end = np.unique(ids.ravel()[::-1], return_index=True)
        alive = self._index.remaining(unique) > 0
        places = ids.size - 1 - from_end[alive]
        rows = {key: a.reshape(ids.size, *a.shape[ids.ndim :])[places] for key, a in arrays.items()}
        self._storage.write(self._index.slots(unique[alive]), rows)

    def truncate_episodes(self, envs: Iterable[int] | None = None) -> None:
        """Close the open episode of these environments, by default of all.

        Its newest row gets `truncated` set and zero `actions`. So does the last row of an episode
        that a restore into another layout cut off. Rows that end an episode already are left alone.
        """
        chosen, index, storage = (
            checks.as_envs(envs, self._index.n_envs),
            self._index,
            self._storage,
        )
        runs = index.runs()
        slots = index.slots(runs.last(index.stride)[np.isin(runs.stream, chosen)])
        if len(slots):
            checks.require_scalars(storage.types, ["truncated"], "truncate_episodes")
            ending = {"truncated": np.array(1), "actions": np.array(0)}
            ending = {key: value for key, value in ending.items() if key in storage.types}
            storage.write(slots[~storage.flag(slots, *END_FLAGS)], ending)

    @abstractmethod
    def _append(self, steps: Batch, envs: Array) -> None:
        """Store checked `[steps, len(envs), ...]` arrays."""

    @abstractmethod
    def _cut(self, env: int) -> None:
        """Keep a stream's next row from continuing its newest."""

    def _starts(self, span: int, pad: bool = False) -> Pool:
        return self._index.starts(span, pad)

    def _add(self, data: "Mapping[str, Any] | Buffer", envs: Iterable[int] | None) -> None:
        chosen = checks.as_envs(envs, self._index.n_envs)
        if isinstance(data, Buffer):
            self._add_buffer(data, chosen)
        else:
            self._append(self._admit(data, len(chosen)), chosen)

    def _add_buffer(self, other: "Buffer", envs: Array) -> None:
        if other.n_envs != len(envs):
            raise ValueError(f"Cannot add a buffer of {other.n_envs} environments to {len(envs)}.")
        if not other.n_stored:
            return
        index, runs = other._index, other._index.runs()
        rows = self._admit({key: value[:, None] for key, value in other.get_all_rows().items()}, 1)
        if not runs.closed.any() and runs.length.tolist() == [runs.length[0]] * len(envs):
            steps = {key: np.hstack(np.split(value, len(envs))) for key, value in rows.items()}
            self._append(steps, envs)
            return
        whole = index.pads & other._storage.flag(index.slots(runs.last(index.stride)), *END_FLAGS)
        stops = runs.length.cumsum()
        for run in (-runs.age).argsort(kind="stable"):
            env = envs[runs.stream[run] % len(envs)]  # a view's stream has its parent's number
            piece = slice(stops[run] - runs.length[run], stops[run])
            self._append({key: value[piece] for key, value in rows.items()}, np.array([env]))
            if runs.closed[run] and not whole[run]:
                self._cut(int(env))

    def _admit(self, data: object, n_envs: int) -> Batch:
        """Check and convert what is being added. The first add creates the columns."""
        steps = checks.as_steps(data)
        types = self._storage.types or checks.row_types(steps)
        if missing := [key for key in types if key not in steps]:
            raise KeyError(f"Missing {missing}: every add must have the columns {list(types)}.")
        steps = checks.conform(steps, types, (len(next(iter(steps.values()))), n_envs))
        if not self._storage.types:
            self._check_columns(types)
            self._storage.create(types)
        return steps

    def _sample(
        self,
        shape: tuple[int, int],
        length: int | None,
        next_keys: Sequence[str] | None,
        online: bool,
    ) -> Batch:
        """`[n_samples, length, batch, ...]` windows, or single rows if `length` is None."""
        rows = 1 if length is None else length
        checks.check_positive(n_samples=shape[0], batch_size=shape[1], sequence_length=rows)
        index, storage, span = self._index, self._storage, rows + (next_keys is not None)
        next_keys = [key for key in next_keys or () if key in storage.types]
        self._check_next_keys(next_keys)
        starts = self._draw_windows(shape[0] * shape[1], rows, span)
        if online:
            self._queue.serve(index, starts, rows, span, pad=False, closed_only=index.pads)
        ids = starts.reshape(shape)
        if length is not None:
            ids = ids[:, None] + np.arange(length)[:, None] * index.stride
        batch = storage.read(index.slots(ids))
        if next_keys:
            batch |= self._read_next(index.slots(ids + index.stride), next_keys)
        return batch

    def _draw_windows(self, count: int, length: int, span: int) -> Array:
        return sampling.draw(self._rng, self._starts(span), count, f"run of {span} row(s)")

    def _read_padded(self, ids: Array, alive: Array) -> Batch:
        if alive.all() and ids.ndim:
            return self._storage.read(self._index.slots(ids))
        batch = self._storage.read(np.where(alive, self._index.slots(ids), 0).reshape(-1))
        for rows in batch.values():
            rows[~alive.reshape(-1)] = 0
        return {key: rows.reshape(ids.shape + rows.shape[1:]) for key, rows in batch.items()}

    def _read_next(self, slots: Array, keys: Sequence[str]) -> Batch:
        return {f"next_{key}": rows for key, rows in self._storage.read(slots, keys).items()}

    def _check_next_keys(self, keys: Sequence[str]) -> None:
        for key in keys:
            if f"next_{key}" in self._storage.types:
                raise ValueError(
                    f"The next row's {key!r} would hide the stored column 'next_{key}'. "
                    "Rename that column, or sample without next observations."
                )

    def _require_row_format(self, method: str, *keys: str) -> None:
        if not self._storage.types:
            self._storage.check_open()
            raise NotEnoughData("The buffer is empty. Add steps before sampling.")
        checks.require_scalars(self._storage.types, keys, f"The row format of {method}")
