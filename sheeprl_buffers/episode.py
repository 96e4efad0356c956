"""The buffer of whole episodes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from . import checks, sampling
from .aliases import Array, Batch, PathLike, RowType, Sample, Seed
from .buffer import Buffer
from .episode_index import EpisodeIndex, Move
from .index import Pool
from .memmap import MemmapArray
from .neighbours import END_FLAGS
from .sampling import Test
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
        **options: Any,
    ) -> None:
        minimum = minimum_episode_length
        checks.check_positive(
            buffer_size=buffer_size, minimum_episode_length=minimum, n_envs=n_envs
        )
        if minimum > buffer_size:
            raise ValueError(f"minimum_episode_length={minimum} exceeds buffer_size={buffer_size}.")
        index = EpisodeIndex(int(buffer_size), int(n_envs), int(minimum))
        super().__init__(index, obs_keys, memmap, memmap_dir, memmap_mode, seed, **options)
        self.prioritize_ends = prioritize_ends

    @property
    def buffer(self) -> list[dict[str, Array | MemmapArray]]:
        """The finished episodes, oldest first, as `[length, ...]` views valid until an add."""
        storage = self._storage
        return [
            {key: storage.expose_slots(key, slot, length) for key in storage.types}
            for slot, length in self._index.finished().T.tolist()
        ]

    @property
    def prioritize_ends(self) -> bool:
        return self._prioritize_ends

    @prioritize_ends.setter
    def prioritize_ends(self, value: bool) -> None:
        if value:
            self._options.refuse_conflicts("prioritize_ends")
        self._prioritize_ends = bool(value)

    @property
    def minimum_episode_length(self) -> int:
        return self._index.minimum

    @property
    def n_episodes(self) -> int:
        return self._index.n_finished

    @property
    def full(self) -> bool:
        return len(self) + self.minimum_episode_length > self.buffer_size

    @property
    def empty(self) -> bool:
        return self.n_stored == 0

    @property
    def is_memmap(self) -> bool:
        return self._storage.folder is not None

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
        self._index.warn_of_skipped()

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
        return get_tensors(batch, dtype, False, device)

    def truncate_episodes(self, envs: Iterable[int] | None = None) -> None:
        chosen = checks.as_envs(envs, self.n_envs).tolist()
        super().truncate_episodes(chosen)
        for env in chosen:
            self._cut(env)
        self._index.warn_of_skipped()

    def _append(self, steps: Batch, envs: Array) -> None:
        ends = np.logical_or(*(steps[key].reshape(steps[key].shape[:2]) for key in END_FLAGS))
        if not ends.size:
            return
        self._make_room(ends, envs)
        # Cut wherever an episode ends, so that one long add equals adding step by step.
        for start, stop in pairwise([0, *(np.flatnonzero(ends[:-1].any(axis=1)) + 1), len(ends)]):
            kept, slots, ids = self._index.extend(envs, stop - start)
            self._follow_index()
            piece = slice(start, stop), slice(None) if kept.all() else kept
            self._write(slots, ids, {key: value[piece] for key, value in steps.items()})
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
            self._follow_index(index.widen(lane))

    def _cut(self, env: int) -> None:
        move = self._index.finish(env)
        self._follow_index([move] if move else [])

    def _follow_index(self, moves: Iterable[Move] = ()) -> None:
        """Do to the rows and their priorities what the index has done to their episodes."""
        index, priorities = self._index, self._priorities
        while index.freed:
            span = index.freed.pop()
            if priorities:
                priorities.drop(*span)
        for move in moves:
            self._storage.move(*move)
            if priorities:
                priorities.move(*move)

    def _starts(self, span: int, pad: bool = False) -> Pool:
        index = self._index
        rows = index.starts(span, pad)
        if not self.prioritize_ends:
            return rows
        episodes = index.episodes(1 if pad else span, include_open=True)

        def pick(ranks: Array) -> Array:
            ids, extra = np.empty_like(ranks), ranks >= rows.size
            firsts = episodes.pick((ranks[extra] - rows.size) // span)
            ids[extra] = firsts + np.maximum(index.remaining(firsts) - span, 0)
            ids[~extra] = rows.pick(ranks[~extra])
            return ids

        return Pool(rows.size + span * episodes.size, pick)

    def _tests(self, classic: bool) -> list[Test]:
        return [self._index.is_finished] * classic + super()._tests(classic)

    def _draw_uniformly(
        self, count: int, span: int, wanted: str, tests: list[Test], pad: bool, classic: int | None
    ) -> Array:
        if not classic:
            return super()._draw_uniformly(count, span, wanted, tests, pad, classic)
        pool = sampling.narrow(self._index.episodes(span), tests)
        firsts = sampling.draw(self._rng, pool, count, f"finished episode of {span} or more rows")
        last = self._index.remaining(firsts) - span
        offsets = sampling.below(self._rng, last + 1 + classic * self.prioritize_ends, count)
        starts: Array = firsts + np.minimum(offsets, last)
        return starts

    def _check_columns(self, types: Mapping[str, RowType]) -> None:
        super()._check_columns(types)
        checks.require_scalars(types, END_FLAGS, "EpisodeBuffer")

    def _describe(self) -> dict[str, Any]:
        own = {"class": "EpisodeBuffer", "prioritize_ends": self.prioritize_ends}
        return super()._describe() | own
