"""Ring buffers: each environment keeps its newest `buffer_size` rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import checks, draws
from .aliases import Array, Batch, PathLike, Sample, Seed
from .buffer import Buffer
from .columns import Columns
from .index import Pool
from .memmap import MemmapArray
from .neighbours import END_FLAGS, episode_lengths
from .parts import in_turn
from .ring_index import RingIndex, ring_index
from .rows import Rows
from .tensors import Device, Tensors, TensorType, get_tensors


class RingBuffer(Buffer):
    """What the three ring classes share."""

    _index: RingIndex

    def __init__(
        self,
        buffer_size: int,
        n_envs: int = 1,
        obs_keys: Sequence[str] = ("observations",),
        memmap: bool = False,
        memmap_dir: PathLike | None = None,
        memmap_mode: str = "r+",
        seed: Seed = None,
        *,
        eviction: str = "oldest",
        **options: Any,
    ) -> None:
        index = ring_index(buffer_size, n_envs, eviction)
        super().__init__(index, seed, obs_keys, memmap, memmap_dir, memmap_mode, **options)

    @property
    @in_turn
    def n_episodes(self) -> int:
        """Live rows that end an episode."""
        index, storage = self._index, self._storage
        if self._ends and not any(map(storage.is_exposed, END_FLAGS)):
            return self._ends.alive(index, storage)
        return int(self._ends_episode(index.live_ids()).sum())

    def __len__(self) -> int:
        return self._index.size

    @in_turn
    def sample(
        self,
        batch_size: int,
        sample_next_obs: bool = False,
        clone: bool = False,
        n_samples: int = 1,
        sequence_length: int = 1,
        *,
        online: bool = False,
    ) -> Sample:
        """Draw `[n_samples, batch, ...]` rows, or if sequential `[n_samples, length, batch, ...]`.

        `sample_next_obs` adds `next_<key>` from the following row: for `obs_keys`, or if sequential
        for every key. `online` serves new rows first. Samples are copies, whatever `clone` says.
        """
        shape, sequential = (n_samples, batch_size), self.batch_axis == 2
        if not sequential and sequence_length != 1:
            raise ValueError("sequence_length needs SequentialReplayBuffer, or `sample_sequences`.")
        any_row = not (sequential or sample_next_obs or online or self._frame_stack)
        if any_row and not self._epoch and (n_slots := self._index.filled_slots()):
            checks.check_positive(n_samples=n_samples, batch_size=batch_size)
            if batch := self._sample_slots(n_slots, shape):
                return batch
        length = sequence_length if sequential else None
        keys = tuple(self._storage.types) if sequential else self.obs_keys
        return self._sample(shape, length, keys if sample_next_obs else None, online)

    def _sample_slots(self, n_slots: int, shape: tuple[int, int]) -> Sample | None:
        """The short way, where every slot below `n_slots` may be drawn. None if it fails."""
        storage, priorities = self._storage, self._priorities
        if not priorities:
            slots = draws.below(self._rng, n_slots, shape)
            return storage.deliver(storage.gather(slots, storage.types))
        drawn = priorities.draw_below(self._rng, n_slots, shape)
        return drawn and storage.deliver(storage.gather(drawn[0], storage.types) | drawn[1])

    def _add(self, data: Mapping[str, Any] | Rows, envs: Iterable[int] | None) -> None:
        index = self._index
        for_all = envs is None and index.lockstep
        if for_all and self._storage.write_step(index.clock % index.size, data):
            index.clock += 1
            if self._priorities is not None:
                ids = np.arange((index.clock - 1) * index.n_envs, index.clock * index.n_envs)
                self._priorities.put(index.slots(ids), ids)
        else:
            super()._add(data, envs)

    def _append(self, steps: Batch, envs: Array) -> None:
        index, count = self._index, len(next(iter(steps.values())))
        if self._ledger and count:
            self._ledger.note_writer(index, self._storage, steps, envs)
            # Told first, so that no row is left half new if this process dies in the write.
            if index.forget(envs, count):
                self._commit()
        ids, kept = index.claim(envs, count, self._rng)
        self._write(index.slots(ids), ids, {key: value[kept] for key, value in steps.items()})
        index.advance(envs, count)

    @in_turn
    def _positions(self) -> list[int]:
        if not self._index.in_order:
            raise ValueError("With eviction='random' the next position is not known in advance.")
        return list((self._index.heads % self._index.size).tolist())

    def _episodes(self, purpose: str) -> tuple[Pool, Callable[[Array], Array]]:
        self._require_row_format(purpose, "is_first")
        return self._index.starts(1), partial(episode_lengths, self._index, self._storage)

    def _cut(self, env: int) -> None:
        self._index.cut(env)


class ReplayBuffer(RingBuffer):
    """`buffer_size` rows for each of `n_envs` environments, sampled uniformly.

    With `memmap=True` the columns are scratch files in `memmap_dir`; `save` is what lasts.

    >>> buffer = ReplayBuffer(3, n_envs=2, seed=0)
    >>> buffer.add({"observations": np.arange(8).reshape(4, 2, 1)})
    >>> buffer["observations"][:, 0, 0]  # step i lies in slot i % 3
    array([6, 2, 4])
    >>> buffer.sample(5, n_samples=2)["observations"].shape
    (2, 5, 1)
    """

    batch_axis = 1
    _saved_as = "ReplayBuffer"
    _env: int | None = None  # set in one environment's view of an EnvIndependentReplayBuffer

    @property
    def buffer(self) -> dict[str, Array | MemmapArray]:
        """Every column, as `buffer[key]` gives and sets it."""

        def assign(key: str, column: Array | MemmapArray) -> Array | MemmapArray:
            self[key] = column
            return self[key]

        return Columns({key: self[key] for key in self._storage.types}, assign)

    @property
    def position(self) -> int:
        """The slot, below `buffer_size`, that the next step will be written to."""
        return self._positions()[self._env or 0]

    @property
    def full(self) -> bool:
        return self.n_stored == self.buffer_size * self.n_envs

    def add(self, data: Mapping[str, Any] | Buffer, validate_args: bool = False) -> None:
        """Copy in `[steps, n_envs, ...]` arrays, or another buffer's rows: all of it or nothing.

        Every add is checked, whatever `validate_args` says.
        """
        self._add(data, None)

    def sample_tensors(
        self,
        batch_size: int,
        clone: bool = False,
        sample_next_obs: bool = False,
        dtype: TensorType = None,
        device: Device = "cpu",
        from_numpy: bool = False,
        **options: Any,
    ) -> Tensors:
        """`sample`, as tensors."""
        batch = self.sample(batch_size, sample_next_obs=sample_next_obs, clone=clone, **options)
        return get_tensors(batch, dtype, device)

    def to_tensor(
        self,
        dtype: TensorType = None,
        clone: bool = False,
        device: Device = "cpu",
        from_numpy: bool = False,
    ) -> Tensors:
        """Every column as a `[buffer_size, n_envs, ...]` tensor, sharing memory where it can."""
        return get_tensors(self.buffer, dtype, device, clone)

    def __getitem__(self, key: str) -> Array | MemmapArray:
        """A writable `[buffer_size, n_envs, ...]` view. Later saves must re-read this column."""
        self._require_columns(key)
        checks.require(self._storage.types, [key], "buffer[key]")
        return self._storage.expose(key, self._env)

    @in_turn
    def __setitem__(self, key: str, value: Array | MemmapArray) -> None:
        """Set or create a column from a copy of `[buffer_size, n_envs, ...]` values."""
        self._require_columns(key)
        column, leading = checks.as_steps({key: value}), (self.buffer_size, self.n_envs)
        if value.shape[:2] != leading:
            raise RuntimeError(f"{key!r} must start with the shape {leading}, got {value.shape}.")
        storage, types = self._storage, checks.row_types(column)
        # Other environments share the column, and a declared one is as it was declared.
        if self._fields or (key in storage.types and self._env is not None):
            column = checks.conform(column, storage.types, leading)
        elif storage.types.get(key) != types[key]:
            storage.create(types)
        slots = np.arange(storage.height * storage.width).reshape(storage.height, storage.width)
        if self._ends:
            self._ends.recount_all()
        storage.write(slots if self._env is None else slots[:, [self._env]], column)
        if self._priorities and key in END_FLAGS:
            self._priorities.recheck_all()

    def _require_columns(self, key: str) -> None:
        checks.check_key(key)
        self._storage.check_open()
        if not self._storage.types:
            raise RuntimeError(f"There is no column {key!r} yet: columns appear at the first add.")


class SequentialReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` whose `sample` draws windows, which may cross the ends of episodes.

    >>> buffer = SequentialReplayBuffer(8, seed=0)
    >>> buffer.add({"observations": np.arange(3).reshape(3, 1, 1)})
    >>> buffer.sample(1, sequence_length=3)["observations"][0, :, 0, 0]
    array([0, 1, 2])
    """

    batch_axis = 2
    _saved_as = "SequentialReplayBuffer"
