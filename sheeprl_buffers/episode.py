"""The buffer of whole episodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Device, PathLike, Sample, Seed, Tensors, TensorType
from sheeprl_buffers.batches import plain
from sheeprl_buffers.buffer import Buffer
from sheeprl_buffers.core import EpisodeCore
from sheeprl_buffers.index import EpisodeIndex
from sheeprl_buffers.interop.tensors import get_tensors
from sheeprl_buffers.memmap import MemmapArray
from sheeprl_buffers.storage import END_FLAGS, Storage
from sheeprl_buffers.storage.views import Columns, View
from sheeprl_buffers.storing import EpisodeWriter


class EpisodeBuffer(Buffer):
    """The newest finished episodes that fit in `buffer_size` rows, and every open one.

    An episode ends at a row with `terminated` or `truncated`. One shorter than
    `minimum_episode_length` or longer than `buffer_size` is skipped with a warning.
    `prioritize_ends` gives an episode's last window of L rows L more chances to be drawn.

    >>> buffer = EpisodeBuffer(10, minimum_episode_length=2, seed=0)
    >>> ends = np.array([0, 0, 1, 0]).reshape(4, 1, 1)
    >>> buffer.add({"observations": np.ones((4, 1, 5)), "terminated": ends, "truncated": 0 * ends})
    >>> len(buffer), buffer.n_stored, buffer.sample(8, sequence_length=2)["observations"].shape
    (3, 4, (1, 2, 8, 5))
    """

    batch_axis = 2
    _saved_as = "EpisodeBuffer"
    _buffer_core: EpisodeCore
    _core_class, _writer_class = EpisodeCore, EpisodeWriter

    def __init__(
        self,
        buffer_size: int,
        minimum_episode_length: int,
        n_envs: int = 1,
        obs_keys: Sequence[str] = ("observations",),
        prioritize_ends: bool = False,
        memmap: bool = False,
        memmap_dir: PathLike | None = None,
        memmap_mode: str = "r+",
        *,
        seed: Seed = None,
        eviction: str = "oldest",
        **options: Any,
    ) -> None:
        index = EpisodeIndex(buffer_size, n_envs, eviction, minimum_episode_length)
        super().__init__(index, seed, obs_keys, memmap, memmap_dir, memmap_mode, **options)
        self.prioritize_ends = prioritize_ends

    @property
    def buffer(self) -> list[dict[str, Array | MemmapArray]]:
        """The finished episodes, oldest first, as `[length, ...]` views valid until an add."""
        core = self._buffer_core
        return [_views(core.storage, *place) for place in core.index.finished().T.tolist()]

    @property
    def prioritize_ends(self) -> bool:
        return self._buffer_core.options.prioritize_ends

    @prioritize_ends.setter
    def prioritize_ends(self, value: bool) -> None:
        if value:
            self._buffer_core.options.refuse_conflicts("prioritize_ends")
        self._buffer_core.options.prioritize_ends = bool(value)

    @property
    def minimum_episode_length(self) -> int:
        return self._buffer_core.index.minimum

    @property
    def n_episodes(self) -> int:
        return self._buffer_core.index.n_finished

    @property
    def position(self) -> tuple[int, ...]:
        """For each environment, the step of its open episode that its next row will be."""
        return tuple(self._buffer_core.index.open_lengths.tolist())

    @property
    def full(self) -> bool:
        return len(self) + self.minimum_episode_length > self.buffer_size

    def __len__(self) -> int:
        return self._buffer_core.index.finished_rows

    def add(
        self,
        data: Mapping[str, Any] | Buffer,
        env_idxes: Iterable[int] | None = None,
        validate_args: bool = False,
    ) -> None:
        """Copy in `[steps, len(env_idxes), ...]` arrays for those environments, by default all."""
        self._row_writer.add(data, env_idxes)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Inside, samplers and new datasets see only the episodes that `validation` holds out.

        They draw uniformly there, and leave priorities and epochs alone.

        >>> buffer = EpisodeBuffer(100, 1, validation=0.25)
        >>> buffer.store_episode([{"x": [number]} for number in range(8)])
        >>> with buffer.validating():
        ...     buffer.get_all_data()["x"].tolist()
        [[1], [4]]
        """
        if not self._buffer_core.options.validation:
            raise ValueError("validating() needs a buffer built with validation=<fraction>.")
        before, self._buffer_core.validating = self._buffer_core.validating, True
        try:
            yield
        finally:
            self._buffer_core.validating = before

    def sample(
        self,
        batch_size: int,
        sample_next_obs: bool = False,
        n_samples: int = 1,
        clone: bool = False,
        sequence_length: int = 1,
        *,
        online: bool = False,
    ) -> Sample:
        """Draw `[n_samples, length, batch, ...]`: a finished episode, then a start in it.

        `sample_next_obs` adds `next_<key>` for `obs_keys`. `online` serves new windows first.
        """
        next_keys = self.obs_keys if sample_next_obs else None
        return plain.sample(
            self._buffer_core, (n_samples, batch_size), sequence_length, next_keys, online
        )

    def sample_tensors(
        self,
        batch_size: int,
        sample_next_obs: bool = False,
        n_samples: int = 1,
        clone: bool = False,
        sequence_length: int = 1,
        dtype: TensorType = None,
        device: Device = "cpu",
        from_numpy: bool = False,
        **options: Any,
    ) -> Tensors:
        """`sample`, as tensors."""
        options |= {"sample_next_obs": sample_next_obs, "clone": clone, "n_samples": n_samples}
        batch = self.sample(batch_size, sequence_length=sequence_length, **options)
        return get_tensors(batch, dtype, device)

    def update(self, ids: ArrayLike, values: Mapping[str, ArrayLike]) -> None:
        """As on every class. An end flag in the newest row of an open episode finishes it."""
        super().update(ids, values)
        if values.keys() & END_FLAGS:
            newest = self._buffer_core.index.newest(np.arange(self.n_envs))
            envs = np.flatnonzero(newest >= 0)
            for env in envs[self._buffer_core.ends_episode(newest[envs])].tolist():
                self._row_writer.end_run(env)
            self._buffer_core.index.warn_of_skipped()

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"prioritize_ends": self.prioritize_ends}


def _views(storage: Storage, slot: int, length: int) -> Columns:
    views = {key: storage.view_slots(key, slot, length) for key in storage.types}

    def assign(key: str, values: View) -> View:
        if key not in views:  # the caller's own entry, as an episode cannot get a new column
            return values
        rows = checks.conform({key: checks.as_array(values)}, storage.types, (length,))
        views[key][:] = rows[key]
        return views[key]

    return Columns(views, assign)
