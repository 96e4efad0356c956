"""The base of every buffer class."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from . import checks
from .aliases import Array, Batch, PathLike, Sample
from .parts import in_turn
from .rows import unflatten
from .samplers import Samplers
from .saving import Saving
from .storing import Storing
from .tensors import Tensors

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from .datasets import BufferDataset


class Buffer(Samplers, Storing, Saving):
    """The base of all buffer classes. Any of them serves any algorithm through its methods.

    Every class takes these keyword-only options. A pair that cannot be combined is refused.

    - `fields`: the columns as `{key: Field(shape, dtype)}`; otherwise the first add fixes them.
    - `default_dtype`: of a `Field` without one.
    - `sampler`: `Prioritized(...)` or `WithoutReplacement()`; otherwise draws are uniform.
    - `eviction`: "oldest" or "random", of a ring's rows or an `EpisodeBuffer`'s episodes.
    - `frame_stack`: samplers give `obs_keys` as `[..., frame_stack, *frame]`, oldest first.
    - `device`: keeps the rows on a torch device, and samplers give tensors.
    - `shared`: child processes add to and sample from the same rows. Only on a ring.
    - `meta_fields`: like `fields`, with one value an episode. Only on an `EpisodeBuffer`, as are:
    - `validation`: the fraction of episodes that is sampled only inside `validating()`.
    - `hdf5_dir`, `compression`: keeps the rows in an HDF5 file there, as "gzip" or "lzf" if given.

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
    >>> [batch["next_state"] for batch in buffer.dataloader(8, by="timestep", n_step=1)]
    [tensor([[12]])]
    """

    batch_axis: int  # of what `sample` returns

    @property
    def empty(self) -> bool | tuple[bool, ...]:
        """Whether it has no rows; for each environment on `EnvIndependentReplayBuffer`."""
        return self.n_stored == 0

    @property
    def is_memmap(self) -> bool | tuple[bool, ...]:
        return "memmap" in self._chosen

    @property
    @abstractmethod
    def n_episodes(self) -> int:
        """Finished episodes alive."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add(self, data: "Mapping[str, Any] | Buffer", /) -> None:
        """Copy in `[steps, n_envs, ...]` arrays, or another buffer's rows: all of it or nothing."""

    @in_turn
    def dataset(
        self,
        by: str = "episode",
        fields: Sequence[str] | None = None,
        meta_fields: Sequence[str] | None = None,
        n_step: int | None = None,
        gamma: float = 0.99,
    ) -> "BufferDataset":
        """A torch dataset of the whole finished episodes, or `by="timestep"` of the rows.

        An episode is as in `sample_episodes`. With `n_step` the rows are those that begin a
        transition, with `next_<obs key>`, `rewards` and `_discounts` as in `sample_transitions`.
        """
        from .datasets import BufferDataset

        return BufferDataset(self, by, fields, meta_fields, n_step, gamma)

    def dataloader(
        self, batch_size: int, *, shuffle: bool = False, drop_last: bool = False, **options: Any
    ) -> "DataLoader[Tensors]":
        """Padded batches of `dataset`. `options` go to it and to torch's `DataLoader`."""
        own = options.keys() & {"by", "fields", "meta_fields", "n_step", "gamma"}
        dataset = self.dataset(**{name: options.pop(name) for name in own})
        return dataset.loader(batch_size, shuffle, drop_last, **options)

    def iter_episodes(self, keys: Sequence[str] | None = None) -> Iterator[Batch]:
        """Every live row once, as stored, in `[rows, ...]` pieces: episodes, or parts of them.

        A piece ends with its episode, at a break or at the newest row. Do not add rows meanwhile.
        """
        index, storage = self._index, self._storage
        storage.check_open()
        ids, runs = index.live_ids(), index.runs()
        ends = self._ends_episode(ids)
        if "is_first" in storage.types:
            ends[:-1] |= storage.read(index.slots(ids[1:]), ["is_first"])["is_first"].ravel() != 0
        pieces = [
            (runs.age[run] + span.stop - span.start - stop, ids[span][start:stop])
            for run, span in runs.oldest_first()
            for start, stop in pairwise([0, *ends[span][:-1].nonzero()[0] + 1, runs.length[run]])
        ]
        for _, piece in sorted(pieces, key=lambda aged: -aged[0]):
            yield storage.read(index.slots(piece), storage.types if keys is None else keys)

    @in_turn
    def export_hdf5(self, path: PathLike, compression: str | None = None) -> None:
        """Write `rows/<key>`, as `get_all_rows` gives them, to a file that h5py alone can read."""
        from . import hdf5

        self._storage.check_open()
        runs, ids = self._runs_to_copy(), self._index.live_ids()
        hdf5.write(path, runs, self._read_meta(runs.first), ids, self._rows_to_copy, compression)

    @in_turn
    def import_hdf5(self, path: PathLike) -> None:
        """Add the rows of a file in the layout of `export_hdf5`, a few MB at a time.

        They continue no rows that are here. The file's environment `e` goes to `e % n_envs`.
        The file is read twice, so that one that is damaged or does not fit adds nothing.
        """
        from . import hdf5

        types = self._storage.types
        for _, rows, _ in hdf5.read(path):
            _, types = self._check_copied(rows, types)
        sources: dict[int, int] = {}  # which of the file's streams each environment is taking
        for stream, rows, broken in hdf5.read(path):
            env = stream % self.n_envs
            steps, types = self._check_copied(rows, types)
            self._create(types)
            if sources.get(env) != stream and self._index.newest(np.array([env])) >= 0:
                self._cut(env)
            self._append(steps, np.array([env]))
            sources[env] = stream
            if broken:
                self._cut(env)
        self._index.warn_of_skipped()

    def _sample(
        self, shape: tuple[int, int], length: int | None, later: Sequence[str] | None, online: bool
    ) -> Sample:
        """`[n_samples, length, batch, ...]` windows, or single rows if `length` is None.

        The keys in `later` also come from the following rows.
        """
        rows = 1 if length is None else length
        checks.check_positive(n_samples=shape[0], batch_size=shape[1], sequence_length=rows)
        index, storage, span = self._index, self._storage, rows + (later is not None)
        if span > 1 or online:
            self._require_neighbours("sample with sequence_length, sample_next_obs or online")
        storage.check_open()
        next_keys = [key for key in later or () if key in storage.types]
        if later is not None and storage.types and not next_keys:
            raise KeyError(
                f"sample_next_obs needs a column among obs_keys={self.obs_keys}, "
                f"and the columns are {list(storage.types)}."
            )
        self._check_free("next_", next_keys)
        starts, extras = self._draw_windows(shape[0] * shape[1], rows, span, rows if online else 0)
        ids = starts.reshape(shape)
        if length is not None:
            ids = ids[:, None] + np.arange(length)[:, None] * index.stride
        batch = self._read(ids)
        if next_keys:
            batch |= self._read_next(ids + index.stride, next_keys)
        if self.sampler:
            batch["_ids"] = ids
        return storage.deliver(batch | unflatten(extras, shape))

    def _draw_windows(self, count: int, length: int, span: int, online: int) -> tuple[Array, Batch]:
        return self._draw(count, f"run of {span} row(s)", span, online=online)
