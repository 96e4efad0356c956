"""Prioritized replay: the setting that asks for it, and the sampler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Allocator, Array, Batch
from sheeprl_buffers.index import Candidates, Index
from sheeprl_buffers.sampling import rejection
from sheeprl_buffers.sampling.base import Request, Sampler
from sheeprl_buffers.sampling.rejection import Filter
from sheeprl_buffers.sampling.sum_tree import SumTree
from sheeprl_buffers.storage import END_FLAGS, Storage, private_zeros


@dataclass(frozen=True)
class Prioritized:
    """Draw rows in proportion to `priority ** alpha` (Schaul et al., 2016).

    Samples gain `_ids` and float32 `_weights`: `probability ** -beta` over the batch's largest.
    `beta` moves linearly to `final_beta` over `anneal_samples` sampled batches. A new row has the
    highest priority so far, at least 1, unless it is added with `_priorities`.

    >>> from sheeprl_buffers import ReplayBuffer
    >>> buffer = ReplayBuffer(8, sampler=Prioritized(alpha=1.0), seed=0)
    >>> buffer.add({"x": np.array([[10], [11]]), "_priorities": np.array([[0.0], [3.0]])})
    >>> batch = buffer.sample(3)
    >>> batch["x"].tolist(), batch["_weights"].tolist()
    ([[11, 11, 11]], [[1.0, 1.0, 1.0]])
    >>> buffer.update_priorities(batch["_ids"], [[0.5, 0.5, 0.5]])
    """

    alpha: float = 0.6
    beta: float = 0.4
    final_beta: float | None = None
    anneal_samples: int | None = None

    def __post_init__(self) -> None:
        checks.check_fraction(alpha=self.alpha, beta=self.beta)
        if self.final_beta is not None and self.anneal_samples is not None:
            checks.check_fraction(final_beta=self.final_beta)
            checks.check_positive(anneal_samples=self.anneal_samples)
        elif self.final_beta is not None or self.anneal_samples is not None:
            raise ValueError("final_beta and anneal_samples go together: give both or neither.")

    def beta_after(self, samples: int) -> float:
        """The exponent of the weights once this many batches have been drawn."""
        if self.final_beta is None or self.anneal_samples is None:
            return self.beta
        return self.beta + (self.final_beta - self.beta) * min(samples / self.anneal_samples, 1)


class PrioritySampler(Sampler):
    """Keeps the priority and the id of the row in each slot, with 0 where there is no live row."""

    settings: Prioritized

    def __init__(self, settings: Prioritized, storage: Storage, zeros: Allocator) -> None:
        super().__init__(settings, storage, zeros)
        n_slots, self._is_shared = storage.height * storage.width, zeros is not private_zeros
        self.highest, self.samples = 1.0, 0
        self.values = zeros("priorities", (n_slots,), np.float32)
        self._ids = zeros("ids", (n_slots,), np.int64)
        self._tree = SumTree(n_slots, zeros)
        self._stale: list[Array] = []  # slots that the tree has yet to hear of
        # See `_tree_of_starts`. It is made on demand, unless other processes must keep it up too.
        self._start_tree = SumTree(n_slots, zeros, "starts") if self._is_shared else None
        self._stale_starts: list[Array] = []

    def draw(
        self, index: Index, rng: np.random.Generator, request: Request, filters: Sequence[Filter]
    ) -> Array:
        self.update_tree()
        tree = self._tree_of_starts() if request.transitions else self._tree

        def pick(slots: Array) -> Array:
            return np.where(tree.leaves.take(slots) > 0, self._ids.take(slots, mode="clip"), -1)

        rows = Candidates(index.n_stored, pick)
        return rejection.draw(rng, rows, filters, request.count, request.wanted, tree)

    def extras(self, index: Index, ids: Array, n_online: int) -> Batch:
        """The importance weights. The first `n_online` rows were not drawn, and so get 1."""
        weights = np.ones(len(ids), np.float32)
        weights[n_online:] = self._weigh(self._tree.leaves.take(index.slots(ids)[n_online:]))
        return {"_weights": weights}

    def state(self, index: Index) -> dict[str, Any]:
        values = self.values[index.occupied_slots()]
        return {"highest": self.highest, "samples": self.samples, "priorities": values}

    def load_state(self, index: Index, state: Mapping[str, Any]) -> None:
        self.highest, self.samples = state.get("highest", 1.0), state.get("samples", 0)
        self.start_over(index, state.get("priorities"))

    def put(self, slots: Array, ids: Array, values: Array | None = None) -> None:
        """Set rows' priorities, by default to the highest. Of repeated slots the last wins."""
        self._ids[slots] = ids
        self.values[slots] = self.highest if values is None else values
        if values is not None:
            self.highest = float(self.values[slots].max(initial=self.highest))
        self._stale.append(slots.ravel())
        if max(len(self._stale), slots.size) > 1000:
            self.update_tree()

    def move(self, source: int, target: int | None, count: int) -> None:
        """Empty a range of slots, into another or, without a `target`, for good."""
        slots = np.arange(source, source + count)
        ids, values = self._ids[slots], self.values[slots]
        self.values[slots] = 0
        self._stale.append(slots)
        if target is not None:
            self.put(slots + (target - source), ids, values)

    def start_over(self, index: Index, known: Array | None = None) -> None:
        """Give the live rows the priorities `known` for the occupied slots, or else the highest."""
        n_slots, ids = math.prod(index.grid), index.live_ids()
        if n_slots == len(self.values):
            starts = self._start_tree.levels if self._start_tree else ()
            for array in (self.values, *self._tree.levels, *starts):
                array[:] = 0
        else:
            self.values, self._ids, self._stale = self.values[:0], self._ids[:0], []
            self.grow(n_slots)
        by_slot = np.full(n_slots, self.highest, np.float32)
        if known is not None:
            by_slot[index.occupied_slots()] = known
        self.put(index.slots(ids), ids, by_slot[index.slots(ids)])

    def grow(self, n_slots: int) -> None:
        more = (0, n_slots - len(self.values))
        self.values, self._ids = np.pad(self.values, more), np.pad(self._ids, more)
        self._tree, self._start_tree = SumTree(n_slots, private_zeros), None
        self.update_tree(everything=True)

    def update_tree(self, everything: bool = False) -> None:
        """Bring the tree up to date. Putting this off until a sample keeps adds cheap."""
        if everything:
            self._stale = [np.arange(len(self.values))]
        if self._stale:
            slots = np.concatenate(self._stale)
            values, alpha = self.values.take(slots), float(self.settings.alpha)
            self._tree.set(slots, values**alpha if alpha else values > 0)
            self._stale = []
            self.ends_changed(slots)
        if self._is_shared:
            self._update_start_tree()

    def ends_changed(self, slots: Array) -> None:
        """Note that these rows may have become, or ceased to be, the last of their episodes."""
        if self._start_tree:
            self._stale_starts.append(slots)
        if len(self._stale_starts) > 1000 and not self._is_shared:  # nobody is asking
            self._start_tree, self._stale_starts = None, []

    def all_ends_changed(self) -> None:
        if self._is_shared:
            self.ends_changed(np.arange(len(self.values)))
        else:
            self._start_tree, self._stale_starts = None, []

    def draw_below(
        self, rng: np.random.Generator, n_slots: int, shape: tuple[int, int]
    ) -> tuple[Array, Batch] | None:
        """Slots with their `_ids` and `_weights`, if one try finds only rows below `n_slots`."""
        self.update_tree()
        slots = self._tree.find(rng.random(shape).ravel()).reshape(shape)
        chances = self._tree.leaves.take(slots)
        if np.count_nonzero(chances * (slots < n_slots)) < slots.size:
            rejection.rewind(rng, slots.size)
            return None
        return slots, {"_ids": self._ids.take(slots), "_weights": self._weigh(chances)}

    def _weigh(self, chances: Array) -> Array:
        powers = chances ** np.float32(self.settings.beta_after(self.samples))
        self.samples += 1
        return powers.min(initial=np.inf) / powers

    def _tree_of_starts(self) -> SumTree:
        """The tree without episodes' last rows.

        No transition starts at one, so its priority would stay the highest while the others fall,
        until nearly every draw from the whole tree had to be repeated.
        """
        if self._start_tree is None or any(map(self.storage.has_view, END_FLAGS)):
            self._start_tree = SumTree(len(self.values), private_zeros)
            self._stale_starts = [np.arange(len(self.values))]
        self._update_start_tree()
        return self._start_tree

    def _update_start_tree(self) -> None:
        if self._start_tree and self._stale_starts:
            slots, self._stale_starts = np.concatenate(self._stale_starts), []
            is_last = self.storage.flag(slots, *END_FLAGS)
            self._start_tree.set(slots, self._tree.leaves[slots] * ~is_last)
