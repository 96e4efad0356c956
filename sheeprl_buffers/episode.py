"""The buffer of whole episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from . import checks, draws
from .aliases import Array, Batch, PathLike, Sample, Seed
from .buffer import Buffer
from .columns import Columns, View
from .episode_index import EpisodeIndex
from .index import Pool
from .memmap import MemmapArray
from .neighbours import END_FLAGS
from .rows import Rows
from .tensors import Device, Tensors, TensorType, get_tensors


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
    _index: EpisodeIndex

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
        return [self._views(slot, length) for slot, length in self._index.finished().T.tolist()]

    @property
    def prioritize_ends(self) -> bool:
        return self._prioritize_ends

    @prioritize_ends.setter
    def prioritize_ends(self, value: bool) -> None:
        if value:
            self._refuse_conflicts("prioritize_ends")
        self._prioritize_ends = bool(value)

    @property
    def minimum_episode_length(self) -> int:
        return self._index.minimum

    @property
    def n_episodes(self) -> int:
        return self._index.n_finished

    @property
    def position(self) -> tuple[int, ...]:
        """For each environment, the step of its open episode that its next row will be."""
        return tuple(self._index.open_lengths.tolist())

    @property
    def full(self) -> bool:
        return len(self) + self.minimum_episode_length > self.buffer_size

    def __len__(self) -> int:
        return self._index.finished_rows

    def add(
        self,
        data: Mapping[str, Any] | Buffer,
        env_idxes: Iterable[int] | None = None,
        validate_args: bool = False,
    ) -> None:
        """Copy in `[steps, len(env_idxes), ...]` arrays for those environments, by default all."""
        self._add(data, env_idxes)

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
        if not self._validation:
            raise ValueError("validating() needs a buffer built with validation=<fraction>.")
        before, self._validating = self._validating, True
        try:
            yield
        finally:
            self._validating = before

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
        return self._sample((n_samples, batch_size), sequence_length, next_keys, online)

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
            newest = self._index.newest(np.arange(self.n_envs))
            envs = np.flatnonzero(newest >= 0)
            for env in envs[self._ends_episode(newest[envs])].tolist():
                self._cut(env)
            self._index.warn_of_skipped()

    def _views(self, slot: int, length: int) -> Columns:
        storage = self._storage
        views = {key: storage.expose_slots(key, slot, length) for key in storage.types}

        def assign(key: str, values: View) -> View:
            if key not in views:  # the caller's own entry, as an episode cannot get a new column
                return values
            rows = checks.conform({key: checks.as_array(values)}, storage.types, (length,))
            views[key][:] = rows[key]
            return views[key]

        return Columns(views, assign)

    def _add(self, data: Mapping[str, Any] | Rows, envs: Iterable[int] | None) -> None:
        index, step = self._index, cast(Batch, data)
        is_step = envs is None and checks.is_step(step, self._storage.types, index.n_envs)
        if is_step and not self._meta_fields and (places := index.extend_all()):
            self._write(*places, step)
            for env in np.logical_or(*(step[key].ravel() for key in END_FLAGS)).nonzero()[0]:
                self._cut(int(env))
        else:
            super()._add(data, envs)
        index.warn_of_skipped()

    def _append(self, steps: Batch, envs: Array) -> None:
        ends = np.logical_or(*(steps[key].reshape(steps[key].shape[:2]) for key in END_FLAGS))
        if not ends.size:
            return
        meta, index = self._meta, self._index
        has_meta = bool(steps.keys() & meta.types.keys())
        if meta.types and not has_meta:
            goes_on = (index.open_lengths[envs] > 0) | index.skipping(envs)
            if ends[:-1].any() or not goes_on.all():
                raise KeyError(f"Missing {list(meta.types)}: an episode's first row needs them.")
        self._make_room(ends, envs)
        # Cut wherever an episode ends, so that one long add equals adding step by step.
        for start, stop in pairwise([0, *(np.flatnonzero(ends[:-1].any(axis=1)) + 1), len(ends)]):
            kept, slots, ids = self._index.extend(envs, stop - start)
            self._follow_index()
            piece = slice(start, stop), slice(None) if kept.all() else kept
            self._write(slots, ids, {key: value[piece] for key, value in steps.items()})
            if has_meta:
                meta.write(index.names(ids[0]), {k: steps[k][stop - 1, kept] for k in meta.types})
            for env in envs[ends[stop - 1]].tolist():
                self._cut(env)

    def _make_room(self, ends: Array, envs: Array) -> None:
        """Widen the lanes before any row is stored, as it may fail for lack of space."""
        index, carried = self._index, self._index.open_lengths[envs]
        if carried.max() + len(ends) <= index.lane:
            return
        steps = np.arange(len(ends))[:, None]
        began = np.where(np.roll(ends, 1, axis=0) & (steps > 0), steps, -carried)
        lane = index.lane_for(int((steps + 1 - np.maximum.accumulate(began)).max()))
        if lane > index.lane:
            self._storage.grow(index.height_for(lane))
            if self._priorities:
                self._priorities.grow(index.height_for(lane))
            index.widen(lane)
            self._follow_index()

    def _cut(self, env: int) -> None:
        index = self._index
        index.finish(env, self._rng if index.eviction == "random" else None)
        self._follow_index()
        if len(self._meta) > 2 * (index.n_finished + index.n_envs):
            self._meta.keep_only(index.names(index.runs().first))

    def _follow_index(self) -> None:
        """Do to the rows and their priorities what the index has done to their episodes."""
        moves, self._index.moves = self._index.moves, []
        for source, target, count in moves:
            if target is not None:
                self._storage.move(source, target, count)
            if self._priorities:
                self._priorities.move(source, target, count)

    def _starts(self, span: int) -> Pool:
        index = self._index
        rows = index.starts(span)
        if not self.prioritize_ends:
            return rows
        episodes = index.episodes(include_open=True)

        def pick(ranks: Array) -> Array:
            ids, extra = np.empty_like(ranks), ranks >= rows.size
            firsts = episodes.pick((ranks[extra] - rows.size) // span)
            ids[extra] = firsts + np.maximum(index.remaining(firsts) - span, 0)
            ids[~extra] = rows.pick(ranks[~extra])
            return ids

        return Pool(rows.size + span * episodes.size, pick)

    def _draw_windows(self, count: int, length: int, span: int, online: int) -> tuple[Array, Batch]:
        index, wanted = self._index, f"finished episode of {span} or more rows"

        def start_inside(firsts: Array) -> Array:
            last = index.remaining(firsts) - span
            offsets = draws.below(self._rng, last + 1 + length * self.prioritize_ends, count)
            return firsts + np.minimum(offsets, last)

        pool = index.episodes()._replace(then=start_inside)
        tests = [index.is_finished] if online or self.sampler else []  # which bypass the pool
        return self._draw(count, wanted, span, tests=tests, online=online, pool=pool)

    def _episodes(self, purpose: str) -> tuple[Pool, Callable[[Array], Array]]:
        index = self._index

        def lengths(ids: Array) -> Array:
            return index.remaining(ids) * ((ids % index.size == 0) & index.is_finished(ids))

        return index.episodes()._replace(exact=True), lengths

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"prioritize_ends": self.prioritize_ends}
