"""Sampling without replacement: the setting that asks for it, and the sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.index import Index
from sheeprl_buffers.sampling.base import Request, Sampler
from sheeprl_buffers.sampling.rejection import FILTER_AT_ONCE, Filter, passing, raise_not_enough


@dataclass(frozen=True)
class WithoutReplacement:
    """Draw by epochs: every row that can be drawn when an epoch begins comes once, in random order.

    A batch that ends one epoch is filled from the next. `sample` gains `_ids`.

    >>> from sheeprl_buffers import ReplayBuffer
    >>> buffer = ReplayBuffer(8, sampler=WithoutReplacement())
    >>> buffer.add({"x": np.arange(4)[:, None]})
    >>> sorted(buffer.sample(4)["x"][0].tolist())
    [0, 1, 2, 3]
    """


class EpochSampler(Sampler):
    """Shuffles the ids that can be drawn, and serves them until none is left."""

    _pending: Array = np.empty(0, np.int64)  # the ids that have yet to be drawn

    def draw(
        self, index: Index, rng: np.random.Generator, request: Request, filters: Sequence[Filter]
    ) -> Array:
        """The next ids that pass `filters`; the others lose their turn."""
        count = request.count
        found, pending, reach = np.empty(0, np.int64), self._pending, count
        while len(found) < count:
            if not len(pending):
                ids = passing(index.live_ids(), filters)
                if not len(ids):
                    raise_not_enough(rng, 0, request.wanted)
                pending = ids[rng.random(len(ids)).argsort()]
            legal = passing(pending[:reach], filters)[: count - len(found)]
            found = np.append(found, legal)
            if len(found) == count:
                reach = int((pending[:reach] == legal[-1]).argmax()) + 1
            pending = pending[reach:]
            reach = min(reach * 2, FILTER_AT_ONCE + count)
        self._pending = pending
        return found

    def state(self, index: Index) -> dict[str, Any]:
        return {"epoch": self._pending.copy()}

    def load_state(self, index: Index, state: Mapping[str, Any]) -> None:
        self._pending = np.array(state.get("epoch", ()), np.int64)
