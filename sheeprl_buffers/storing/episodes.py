"""Writing to an index of episodes, whose rows move when an episode ends."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.core import EpisodeCore
from sheeprl_buffers.storage import END_FLAGS
from sheeprl_buffers.storing.base import Writer


class EpisodeWriter(Writer):
    core: EpisodeCore

    def add(self, data: Any, envs: Iterable[int] | None) -> None:
        core = self.core
        index = core.index
        is_step = envs is None and checks.is_step(data, core.storage.types, index.n_envs)
        if is_step and not core.meta.types and (places := index.extend_all()):
            core.write(*places, data)
            for env in np.logical_or(*(data[key].ravel() for key in END_FLAGS)).nonzero()[0]:
                self.end_run(int(env))
        else:
            super().add(data, envs)
        index.warn_of_skipped()

    def append(self, steps: Batch, envs: Array) -> None:
        core = self.core
        ends = np.logical_or(*(steps[key].reshape(steps[key].shape[:2]) for key in END_FLAGS))
        if not ends.size:
            return
        meta, index = core.meta, core.index
        has_meta = bool(steps.keys() & meta.types.keys())
        if meta.types and not has_meta:
            goes_on = (index.open_lengths[envs] > 0) | index.skipping(envs)
            if ends[:-1].any() or not goes_on.all():
                raise KeyError(f"Missing {list(meta.types)}: an episode's first row needs them.")
        self._make_room(ends, envs)
        # Cut wherever an episode ends, so that one long add equals adding step by step.
        for start, stop in pairwise([0, *(np.flatnonzero(ends[:-1].any(axis=1)) + 1), len(ends)]):
            kept, slots, ids = core.index.extend(envs, stop - start)
            self._follow_index()
            piece = slice(start, stop), slice(None) if kept.all() else kept
            core.write(slots, ids, {key: value[piece] for key, value in steps.items()})
            if has_meta:
                meta.write(
                    index.episode_numbers(ids[0]), {k: steps[k][stop - 1, kept] for k in meta.types}
                )
            for env in envs[ends[stop - 1]].tolist():
                self.end_run(env)

    def end_run(self, env: int) -> None:
        core = self.core
        index = core.index
        index.finish(env, core.rng if index.eviction == "random" else None)
        self._follow_index()
        if len(core.meta) > 2 * (index.n_finished + index.n_envs):
            core.meta.keep_only(index.episode_numbers(index.runs().first))

    def _make_room(self, ends: Array, envs: Array) -> None:
        """Widen the lanes before any row is stored, as it may fail for lack of space."""
        core = self.core
        index, carried = core.index, core.index.open_lengths[envs]
        if carried.max() + len(ends) <= index.lane:
            return
        steps = np.arange(len(ends))[:, None]
        began = np.where(np.roll(ends, 1, axis=0) & (steps > 0), steps, -carried)
        lane = index.lane_for(int((steps + 1 - np.maximum.accumulate(began)).max()))
        if lane > index.lane:
            core.storage.grow(index.height_for(lane))
            if core.priorities:
                core.priorities.grow(index.height_for(lane))
            index.widen(lane)
            self._follow_index()

    def _follow_index(self) -> None:
        """Do to the rows and their priorities what the index has done to their episodes."""
        core = self.core
        moves, core.index.moves = core.index.moves, []
        for source, target, count in moves:
            if target is not None:
                core.storage.move(source, target, count)
            if core.priorities:
                core.priorities.move(source, target, count)
