"""Writing to a ring."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.core import OneEnvCore, RingCore
from sheeprl_buffers.storing.base import Writer


class RingWriter(Writer):
    core: RingCore

    def add(self, data: Any, envs: Iterable[int] | None) -> None:
        """One step of every environment that needs no conversion takes a short way."""
        core = self.core
        index = core.index
        for_all = envs is None and index.lockstep
        if for_all and core.storage.write_step(index.clock % index.size, data):
            index.clock += 1
            if core.priorities is not None:
                ids = np.arange((index.clock - 1) * index.n_envs, index.clock * index.n_envs)
                core.priorities.put(index.slots(ids), ids)
        else:
            super().add(data, envs)

    def append(self, steps: Batch, envs: Array) -> None:
        core = self.core
        index, count = core.index, len(next(iter(steps.values())))
        if core.shared and count:
            self._note_interleaving(core.shared.own_heads, steps, envs, count)
            # Told first, so that no row is left half new if this process dies in the write.
            if index.drop_overwritten(envs, count):
                core.commit()
        ids, kept = index.allocate_ids(envs, count, core.rng)
        core.write(index.slots(ids), ids, {key: value[kept] for key, value in steps.items()})
        index.advance(envs, count)

    def end_run(self, env: int) -> None:
        self.core.index.add_break(env)

    def _note_interleaving(self, own_heads: Array, steps: Batch, envs: Array, count: int) -> None:
        """Mark the index if these steps go on with an episode of another process."""
        index = self.core.index
        heads, own = index.heads[envs], own_heads[envs]
        own_heads[envs] = heads + count
        # Rows below the floor are gone, as after a clear, and so interleave with nothing.
        follows_theirs = (index.floors[envs] < own) & (own < heads)
        if follows_theirs.any():
            is_apart = self.core.ends_episode((heads - 1) * index.n_envs + envs)
            if "is_first" in steps:
                is_apart |= steps["is_first"][0].reshape(len(envs), -1).all(axis=1)
            index.interleaved |= bool((follows_theirs & ~is_apart).any())


class OneEnvWriter(RingWriter):
    """Passes the writes to one environment's view on to the whole ring."""

    core: OneEnvCore

    def add(self, data: Any, envs: Iterable[int] | None) -> None:
        RingWriter(self.core.whole).add(data, [self.core.env])

    def truncate_episodes(self, envs: Iterable[int] | None) -> None:
        chosen = [self.core.env] if envs is None or 0 in envs else []
        RingWriter(self.core.whole).truncate_episodes(chosen)
