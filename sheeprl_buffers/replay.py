"""Ring buffers: each environment keeps its newest `buffer_size` rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Device, PathLike, Sample, Seed, Tensors, TensorType
from sheeprl_buffers.batches import plain
from sheeprl_buffers.buffer import Buffer
from sheeprl_buffers.core import RingCore, locked
from sheeprl_buffers.index import empty_index
from sheeprl_buffers.interop.tensors import get_tensors
from sheeprl_buffers.memmap import MemmapArray
from sheeprl_buffers.storage import END_FLAGS
from sheeprl_buffers.storage.views import Columns
from sheeprl_buffers.storing import RingWriter, edits


class RingBuffer(Buffer):
    """What the three ring classes share."""

    _buffer_core: RingCore
    _core_class, _writer_class = RingCore, RingWriter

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
        index = empty_index("ring", buffer_size, n_envs, eviction)
        super().__init__(index, seed, obs_keys, memmap, memmap_dir, memmap_mode, **options)

    @property
    @locked
    def n_episodes(self) -> int:
        """Live rows that end an episode."""
        core = self._buffer_core
        if core.episode_counter and not any(map(core.storage.has_view, END_FLAGS)):
            return core.episode_counter.count(core.index, core.storage)
        return int(core.ends_episode(core.index.live_ids()).sum())

    def __len__(self) -> int:
        return self._buffer_core.index.size

    @locked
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
        core, shape, sequential = self._buffer_core, (n_samples, batch_size), self.batch_axis == 2
        if not sequential and sequence_length != 1:
            raise ValueError("sequence_length needs SequentialReplayBuffer, or `sample_sequences`.")
        any_row = not (sequential or sample_next_obs or online or core.options.frame_stack)
        if any_row and (n_slots := core.index.filled_slots()):
            checks.check_positive(n_samples=n_samples, batch_size=batch_size)
            if batch := plain.sample_slots(core, n_slots, shape):
                return batch
        length = sequence_length if sequential else None
        keys = tuple(core.storage.types) if sequential else self.obs_keys
        return plain.sample(core, shape, length, keys if sample_next_obs else None, online)

    @locked
    def _positions(self) -> list[int]:
        if not self._buffer_core.index.in_order:
            raise ValueError("With eviction='random' the next position is not known in advance.")
        return list((self._buffer_core.index.heads % self._buffer_core.index.size).tolist())


class ReplayBuffer(RingBuffer):
    """`buffer_size` rows for each of `n_envs` environments, sampled uniformly.

    With `memmap=True` the columns are scratch files in `memmap_dir`; `save` is what lasts.

    >>> import numpy as np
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

        return Columns({key: self[key] for key in self._buffer_core.storage.types}, assign)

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
        self._row_writer.add(data, None)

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
        checks.require(self._buffer_core.storage.types, [key], "buffer[key]")
        return self._buffer_core.storage.view(key, self._env)

    @locked
    def __setitem__(self, key: str, value: Array | MemmapArray) -> None:
        """Set or create a column from a copy of `[buffer_size, n_envs, ...]` values."""
        self._require_columns(key)
        edits.set_column(self._buffer_core, checks.as_steps({key: value}), self._env)

    def _require_columns(self, key: str) -> None:
        checks.check_key(key)
        self._buffer_core.storage.check_open()
        if not self._buffer_core.storage.types:
            raise RuntimeError(f"There is no column {key!r} yet: columns appear at the first add.")


class SequentialReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` whose `sample` draws windows, which may cross the ends of episodes.

    >>> import numpy as np
    >>> buffer = SequentialReplayBuffer(8, seed=0)
    >>> buffer.add({"observations": np.arange(3).reshape(3, 1, 1)})
    >>> buffer.sample(1, sequence_length=3)["observations"][0, :, 0, 0]
    array([0, 1, 2])
    """

    batch_axis = 2
    _saved_as = "SequentialReplayBuffer"
