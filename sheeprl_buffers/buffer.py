"""What every buffer class can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import checks, neighbours, sampling
from .aliases import Array, Batch, PathLike, Sample, Seed
from .durable import Durable
from .errors import NotEnoughData
from .index import Index, Pool
from .neighbours import END_FLAGS
from .options import Options
from .priorities import Prioritized
from .sampling import Test
from .tensors import Device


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
        *,
        sampler: Prioritized | None = None,
        frame_stack: int | None = None,
        device: "Device | None" = None,
    ) -> None:
        keys = (obs_keys,) if isinstance(obs_keys, str) else tuple(obs_keys)
        options = Options(keys, memmap, memmap_dir, memmap_mode, sampler, frame_stack, device)
        super().__init__(index, options, seed)

    @property
    def sampler(self) -> Prioritized | None:
        """The `sampler` option: None if rows are drawn uniformly."""
        return self._options.sampler

    @property
    def buffer_size(self) -> int:
        return self._index.size

    @property
    def n_envs(self) -> int:
        return self._index.n_envs

    @property
    def obs_keys(self) -> tuple[str, ...]:
        return self._options.obs_keys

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

    def sample_transitions(self, batch_size: int, n_step: int = 1, gamma: float = 0.99) -> Sample:
        """Draw transitions of up to `n_step` steps, uniformly over the rows that begin one.

        Returns `[batch, ...]` arrays: each of `obs_keys` and its `next_<key>`, `actions`, and
        `_ids`; and as float32 `[batch, 1]`, `rewards` (the discounted sum) and `_discounts`
        (`gamma ** steps taken`, 0 after termination). Raises `NotEnoughData` if there is none yet.
        """
        checks.check_positive(batch_size=batch_size, n_step=n_step)
        checks.check_fraction(gamma=gamma)
        index, storage, obs_keys = self._index, self._storage, self.obs_keys
        self._require_row_format("sample_transitions", "is_first", *END_FLAGS, "rewards")
        keys = (*obs_keys, "actions")
        checks.require(storage.types, keys, f"sample_transitions with obs_keys={obs_keys}")
        self._check_next_keys(obs_keys)
        ids, weights = self._draw(batch_size, 2, "transition", [self._leads_on])
        ends, targets = neighbours.n_step_targets(index, storage, ids, n_step, gamma)
        batch = self._read(ids, keys) | self._read_next(ends, obs_keys)
        return storage.deliver(batch | targets | {"_ids": ids} | weights)

    def sample_sequences(self, batch_size: int, length: int, online: bool = False) -> Sample:
        """Draw windows of consecutive rows, uniformly over their starts; `online`: new first.

        Returns every column as `[length, batch, ...]`, with bool `_mask` and int64 `_ids`, both
        `[length, batch]`. On an `EpisodeBuffer` a short episode is padded with zero rows, whose
        mask is False and id -1. Raises `NotEnoughData` if there is no window yet.
        """
        checks.check_positive(batch_size=batch_size, length=length)
        self._require_row_format("sample_sequences", "is_first")
        index = self._index
        wanted, queued = f"sequence of {length} rows", length if online else None
        starts, weights = self._draw(batch_size, length, wanted, pad=index.pads, online=queued)
        steps = np.arange(length)[:, None]
        mask = steps < index.remaining(starts)
        ids = np.where(mask, starts + steps * index.stride, -1)
        batch = self._read(ids, mask=mask) | {"_mask": mask, "_ids": ids}
        return self._storage.deliver(batch | weights)

    def get_all_rows(self) -> Batch:
        """Copies of the live rows as `[n_stored, ...]`: oldest first, env after env."""
        index = self._index
        return self._storage.read(index.slots(index.live_ids()))

    def get(self, ids: ArrayLike) -> Batch:
        """Copies of rows as `[*ids.shape, ...]`. The id -1 gives zeros, a stale one a KeyError."""
        ids = checks.as_ids(ids)
        alive = self._index.remaining(ids) > 0
        stale = ids[~alive & (ids != -1)]
        if stale.size:
            raise KeyError(f"No live row has the id {stale[0]}: it may have been overwritten.")
        batch = self._storage.read(np.where(alive, self._index.slots(ids), 0).reshape(-1))
        for rows in batch.values():
            rows[~alive.reshape(-1)] = 0
        return {key: rows.reshape(ids.shape + rows.shape[1:]) for key, rows in batch.items()}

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
        self._storage.write(self._index.slots(unique[alive]), rows)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set these rows' priorities, given in the shape of `ids`. A window has its first row's.

        Stale ids and -1 are dropped. Where an id comes twice, its last value wins.
        """
        ids = checks.as_ids(ids)
        values, alive = self._as_priorities(priorities, ids.shape), self._index.remaining(ids) > 0
        if self._priorities:
            self._priorities.put(self._index.slots(ids[alive]), ids[alive], values[alive])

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
        given: Any = None
        if isinstance(data, Mapping) and "_priorities" in data:
            data = dict(data)
            given = data.pop("_priorities")
        steps = checks.as_steps(data)
        types = self._storage.types or checks.row_types(steps)
        if missing := [key for key in types if key not in steps]:
            raise KeyError(f"Missing {missing}: every add must have the columns {list(types)}.")
        leading = len(next(iter(steps.values()))), n_envs
        steps = checks.conform(steps, types, leading)
        if given is not None:
            steps["_priorities"] = self._as_priorities(given, leading)
        if not self._storage.types:
            self._check_columns(types)
            self._storage.create(types)
        return steps

    def _as_priorities(self, priorities: ArrayLike, shape: tuple[int, ...]) -> Array:
        if not isinstance(self._options.sampler, Prioritized):
            raise ValueError("Priorities need a buffer that is built with sampler=Prioritized().")
        return checks.as_priorities(priorities, shape)

    def _write(self, slots: Array, ids: Array, rows: Batch) -> None:
        """Store new rows, and with them their priorities."""
        given = rows.pop("_priorities", None)
        self._storage.write(slots, rows)
        if self._priorities:
            self._priorities.put(slots, ids, given)

    def _sample(
        self,
        shape: tuple[int, int],
        length: int | None,
        next_keys: Sequence[str] | None,
        online: bool,
    ) -> Sample:
        """`[n_samples, length, batch, ...]` windows, or single rows if `length` is None."""
        rows = 1 if length is None else length
        checks.check_positive(n_samples=shape[0], batch_size=shape[1], sequence_length=rows)
        index, storage, span = self._index, self._storage, rows + (next_keys is not None)
        next_keys = [key for key in next_keys or () if key in storage.types]
        self._check_next_keys(next_keys)
        count, wanted, queued = shape[0] * shape[1], f"run of {span} row(s)", rows * online or None
        starts, weights = self._draw(count, span, wanted, online=queued, classic=rows)
        ids = starts.reshape(shape)
        if length is not None:
            ids = ids[:, None] + np.arange(length)[:, None] * index.stride
        batch = self._read(ids)
        if next_keys:
            batch |= self._read_next(ids + index.stride, next_keys)
        if weights:
            batch |= {"_ids": ids, "_weights": weights["_weights"].reshape(shape)}
        return storage.deliver(batch)

    def _draw(
        self,
        count: int,
        span: int,
        wanted: str,
        tests: Sequence[Test] = (),
        pad: bool = False,
        online: int | None = None,
        classic: int | None = None,
    ) -> tuple[Array, Batch]:
        """Ids that begin `span` rows and pass `tests`, and `_weights` if there are priorities.

        `online` is the length of the queue's windows, and `classic` that of `sample`'s.
        """
        index, priorities = self._index, self._priorities
        tests = [*tests, *self._tests(bool(classic))]
        all_tests: list[Test] = [partial(index.begins, span=span, pad=pad), *tests]
        if priorities:
            sift = partial(sampling.sift, tests=all_tests)
            ids = priorities.draw(self._rng, index, sift, count, wanted)
        else:
            ids = self._draw_uniformly(count, span, wanted, tests, pad, classic)
        served, closed_only = 0, bool(classic) and index.pads
        if online:
            served = self._queue.serve(index, ids, online, span, all_tests, closed_only)
        return ids, {"_weights": priorities.weights(index.slots(ids), served)} if priorities else {}

    def _draw_uniformly(
        self, count: int, span: int, wanted: str, tests: list[Test], pad: bool, classic: int | None
    ) -> Array:
        pool = sampling.narrow(self._starts(span, pad), tests)
        return sampling.draw(self._rng, pool, count, wanted)

    def _tests(self, classic: bool) -> list[Test]:
        """What the options ask of every row that is drawn."""
        if depth := self._options.frame_stack:
            return [partial(neighbours.has_history, self._index, self._storage, limit=depth - 1)]
        return []

    def _leads_on(self, ids: Array) -> Array:
        index = self._index
        return neighbours.leads_on(self._storage, index.slots(ids), index.slots(ids + index.stride))

    def _read(
        self, ids: Array, keys: Iterable[str] | None = None, mask: Array | None = None
    ) -> Sample:
        """Live rows as samplers give them: with frames stacked, and zeros where not `mask`."""
        index, storage, depth = self._index, self._storage, self._options.frame_stack
        keys = storage.types if keys is None else keys
        mask = None if mask is None or mask.all() else mask
        ids = ids if mask is None else np.where(mask, ids, ids.max())
        if not depth:
            return storage.gather(index.slots(ids), keys, mask)
        stacks = index.slots(neighbours.stack_ids(index, storage, ids, depth))
        batch: Sample = {}
        for key in keys:
            batch |= storage.gather(
                stacks if key in self.obs_keys else stacks[..., -1], [key], mask
            )
        return batch

    def _read_next(self, ids: Array, keys: Sequence[str]) -> Sample:
        return {f"next_{key}": rows for key, rows in self._read(ids, keys).items()}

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
