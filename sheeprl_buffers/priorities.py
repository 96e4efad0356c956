"""Prioritized replay: the setting that asks for it, and the sum tree that draws by it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from . import checks
from .aliases import Allocator, Array, Batch, private_zeros
from .draws import take_back
from .index import Index, Pool
from .neighbours import END_FLAGS
from .storage import Storage
from .sum_tree import SumTree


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


class Priorities:
    """The priority and the id of the row in each slot. A slot with no live row has priority 0."""

    def __init__(
        self, settings: Prioritized, n_slots: int, zeros: Allocator, storage: Storage
    ) -> None:
        self._storage, self._is_shared = storage, zeros is not private_zeros
        self.settings, self.highest, self.samples = settings, 1.0, 0
        self.values = zeros("priorities", (n_slots,), np.float32)
        self._ids = zeros("ids", (n_slots,), np.int64)
        self._tree = SumTree(n_slots, zeros)
        self._unsettled: list[Array] = []  # slots that the tree has yet to hear of
        # See `_tree_of_steps`. It is made on demand, unless other processes must keep it up too.
        self._steps = SumTree(n_slots, zeros, "steps") if self._is_shared else None
        self._unsettled_steps: list[Array] = []

    def put(self, slots: Array, ids: Array, values: Array | None = None) -> None:
        """Set rows' priorities, by default to the highest. Of repeated slots the last wins."""
        self._ids[slots] = ids
        self.values[slots] = self.highest if values is None else values
        if values is not None:
            self.highest = float(self.values[slots].max(initial=self.highest))
        self._unsettled.append(slots.ravel())
        if max(len(self._unsettled), slots.size) > 1000:
            self.settle()

    def move(self, source: int, target: int | None, count: int) -> None:
        """Empty a range of slots, into another or, without a `target`, for good."""
        slots = np.arange(source, source + count)
        ids, values = self._ids[slots], self.values[slots]
        self.values[slots] = 0
        self._unsettled.append(slots)
        if target is not None:
            self.put(slots + (target - source), ids, values)

    def start_over(self, index: Index, known: Iterable[tuple[Array, Array]] = ()) -> None:
        """Give the live rows the priorities `known` for their slots, or else the highest."""
        n_slots, ids = math.prod(index.grid), index.live_ids()
        if n_slots == len(self.values):
            steps = self._steps.levels if self._steps else ()
            for array in (self.values, *self._tree.levels, *steps):
                array[:] = 0
        else:
            self.values, self._ids, self._unsettled = self.values[:0], self._ids[:0], []
            self.grow(n_slots)
        by_slot = np.full(n_slots, self.highest, np.float32)
        for slots, values in known:
            by_slot[slots] = values
        self.put(index.slots(ids), ids, by_slot[index.slots(ids)])

    def grow(self, n_slots: int) -> None:
        more = (0, n_slots - len(self.values))
        self.values, self._ids = np.pad(self.values, more), np.pad(self._ids, more)
        self._tree, self._steps = SumTree(n_slots, private_zeros), None
        self.settle(everything=True)

    def settle(self, everything: bool = False) -> None:
        """Bring the tree up to date. Putting this off until a sample keeps adds cheap."""
        if everything:
            self._unsettled = [np.arange(len(self.values))]
        if self._unsettled:
            slots = np.concatenate(self._unsettled)
            values, alpha = self.values.take(slots), float(self.settings.alpha)
            self._tree.set(slots, values**alpha if alpha else values > 0)
            self._unsettled = []
            self.recheck(slots)
        if self._is_shared:
            self._settle_steps()

    def recheck(self, slots: Array) -> None:
        """Note that these rows may have become, or ceased to be, the last of their episodes."""
        if self._steps:
            self._unsettled_steps.append(slots)
        if len(self._unsettled_steps) > 1000 and not self._is_shared:  # nobody is asking
            self._steps, self._unsettled_steps = None, []

    def recheck_all(self) -> None:
        if self._is_shared:
            self.recheck(np.arange(len(self.values)))
        else:
            self._steps, self._unsettled_steps = None, []

    def pool(self, index: Index, steps_only: bool) -> Pool:
        """The rows by priority: all of them, or those that end no episode."""
        self.settle()
        tree = self._tree_of_steps() if steps_only else self._tree

        def pick(slots: Array) -> Array:
            return np.where(tree.leaves.take(slots) > 0, self._ids.take(slots, mode="clip"), -1)

        return Pool(index.n_stored, pick, tree=tree)

    def draw_below(
        self, rng: np.random.Generator, n_slots: int, shape: tuple[int, int]
    ) -> tuple[Array, Batch] | None:
        """Slots with their `_ids` and `_weights`, if one try finds only rows below `n_slots`."""
        self.settle()
        slots = self._tree.find(rng.random(shape).ravel()).reshape(shape)
        chances = self._tree.leaves.take(slots)
        if np.count_nonzero(chances * (slots < n_slots)) < slots.size:
            take_back(rng, slots.size)
            return None
        return slots, {"_ids": self._ids.take(slots), "_weights": self._weigh(chances)}

    def weights(self, slots: Array, n_online: int) -> Array:
        """A batch's importance weights. Its first `n_online` were not drawn, and so get 1."""
        weights = np.ones(len(slots), np.float32)
        weights[n_online:] = self._weigh(self._tree.leaves.take(slots[n_online:]))
        return weights

    def _weigh(self, chances: Array) -> Array:
        powers = chances ** np.float32(self.settings.beta_after(self.samples))
        self.samples += 1
        return powers.min(initial=np.inf) / powers

    def _tree_of_steps(self) -> SumTree:
        """The tree without episodes' last rows.

        No transition starts at one, so its priority would stay the highest while the others fall,
        until nearly every draw from the whole tree had to be repeated.
        """
        if self._steps is None or any(map(self._storage.is_exposed, END_FLAGS)):
            self._steps = SumTree(len(self.values), private_zeros)
            self._unsettled_steps = [np.arange(len(self.values))]
        self._settle_steps()
        return self._steps

    def _settle_steps(self) -> None:
        if self._steps and self._unsettled_steps:
            slots, self._unsettled_steps = np.concatenate(self._unsettled_steps), []
            is_last = self._storage.flag(slots, *END_FLAGS)
            self._steps.set(slots, self._tree.leaves[slots] * ~is_last)
