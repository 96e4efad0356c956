"""The buffer of whole episodes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from . import checks, sampling
from .aliases import Array, Batch, PathLike, RowType, Seed
from .buffer import Buffer
from .episode_index import EpisodeIndex
from .index import Pool
from .memmap import MemmapArray
from .sampling import END_FLAGS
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
    ) -> None:
        minimum = minimum_episode_length
        checks.check_positive(
            buffer_size=buffer_size, minimum_episode_length=minimum, n_envs=n_envs
        )
        if minimum > buffer_size:
            raise ValueError(f"minimum_episode_length={minimum} exceeds buffer_size={buffer_size}.")
        index = EpisodeIndex(int(buffer_size), int(n_envs), int(minimum))
        super().__init__(index, obs_keys, memmap, memmap_dir, memmap_mode, seed)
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
    ) -> Batch:
        """Draw `[n_samples, length, batch, ...]`: a finished episode, then a start in it.

        `sample_next_obs` adds `next_<key>` for `obs_keys`. `online` serves new windows first.
        """
        next_keys = self._obs_keys if sample_next_obs else None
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
            kept, slots = self._index.extend(envs, stop - start)
            piece = slice(start, stop), slice(None) if kept.all() else kept
            self._storage.write(slots, {key: value[piece] for key, value in steps.items()})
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
            for move in index.widen(lane):
                self._storage.move(*move)

    def _cut(self, env: int) -> None:
        if move := self._index.finish(env):
            self._storage.move(*move)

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

    def _draw_windows(self, count: int, length: int, span: int) -> Array:
        wanted = f"finished episode of {span} or more rows"
        firsts = sampling.draw(self._rng, self._index.episodes(span), count, wanted)
        last = self._index.remaining(firsts) - span
        offsets = sampling.below(self._rng, last + 1 + length * bool(self.prioritize_ends), count)
        starts: Array = firsts + np.minimum(offsets, last)
        return starts

    def _check_columns(self, types: Mapping[str, RowType]) -> None:
        checks.require_scalars(types, END_FLAGS, "EpisodeBuffer")

    def _options(self) -> dict[str, Any]:
        options = {"obs_keys": self._obs_keys, "prioritize_ends": bool(self.prioritize_ends)}
        return {"class": "EpisodeBuffer", **options}
