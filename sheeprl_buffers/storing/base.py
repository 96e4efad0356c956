"""The interface of a writer, which gives checked steps their ids and slots."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.core import Core, core_of
from sheeprl_buffers.storing import copying
from sheeprl_buffers.storing.steps import check_steps


class Writer(ABC):
    """Adds rows to a core. It has no state of its own, and there is one for each kind of index."""

    def __init__(self, core: Core) -> None:
        self.core = core

    @abstractmethod
    def append(self, steps: Batch, envs: Array) -> None:
        """Store checked `[steps, len(envs), ...]` arrays."""

    @abstractmethod
    def end_run(self, env: int) -> None:
        """Keep a stream's next row from continuing its newest."""

    def add(self, data: Any, envs: Iterable[int] | None) -> None:
        """Check and store `[steps, len(envs), ...]` arrays, or another buffer's rows."""
        core = self.core
        if core.shared is None:
            self._check_and_append(data, envs)
            return
        with core.lock():
            self._check_and_append(data, envs)

    def truncate_episodes(self, envs: Iterable[int] | None) -> None:
        self.core.require_neighbours("truncate_episodes")
        index = self.core.index
        chosen, runs = checks.as_envs(envs, index.n_envs), index.runs()
        self.truncate(runs.last(index.stride)[np.isin(runs.stream, chosen)], chosen)

    def truncate(self, ids: Array, envs: Array) -> None:
        """Make these rows, but for -1, the last of their episodes, and close those of `envs`."""
        core = self.core
        ids, types = ids[ids >= 0], core.storage.types
        if len(ids := ids[~core.ends_episode(ids)]):
            checks.require_scalars(types, ["truncated"], "Closing an episode")
            ending = {"truncated": np.array(1), "actions": np.array(0)}
            core.edit(ids, {key: ending[key] for key in ending if key in types})
        if core.index.by_episode:
            for env in envs[(core.index.newest(envs) >= 0) | core.index.skipping(envs)].tolist():
                self.end_run(env)

    def _check_and_append(self, data: Any, envs: Iterable[int] | None) -> None:
        core = self.core
        chosen = checks.as_envs(envs, core.n_envs)
        if other := core_of(data):
            self._add_buffer(other, chosen)
        else:
            data = core.storage.from_input(data, core.meta.types)
            steps, types = check_steps(core, data, len(chosen), core.storage.types)
            core.create_columns(types)
            self.append(steps, chosen)

    def _add_buffer(self, other: Core, envs: Array) -> None:
        if other.n_envs != len(envs):
            raise ValueError(f"Cannot add a buffer of {other.n_envs} environments to {len(envs)}.")
        with other.lock():
            ids, runs = other.index.live_ids(), copying.runs_to_copy(other)
            rows = copying.rows_to_copy(other, ids) | other.read_meta(ids)
        if not len(ids):
            return
        rows, types = copying.check_copied(self.core, rows, self.core.storage.types)
        self.core.index.inherit_interleaving(other.index)
        self.core.create_columns(types)
        one_each = runs.stream.tolist() == list(range(len(envs))) and not runs.closed.any()
        if one_each and (runs.length == runs.length[0]).all():
            self.append({k: np.hstack(np.split(v, len(envs))) for k, v in rows.items()}, envs)
            return
        for run, span in runs.oldest_first():
            env = envs[runs.stream[run]]
            self.append({key: value[span] for key, value in rows.items()}, np.array([env]))
            if runs.closed[run]:
                self.end_run(int(env))
