"""The sum tree, which finds places in proportion to their weights."""

import math
from itertools import pairwise

import numpy as np

from sheeprl_buffers.aliases import Allocator, Array

FANOUT = 16  # a level costs a few NumPy calls however wide it is, so the tree is wide and low
TOP = 4096  # the most nodes in the level that is searched whole
_SUM_BEFORE = np.tri(FANOUT, k=-1)


class SumTree:
    """Sums over `leaves`. A parent is always recomputed from its children, so none drifts."""

    def __init__(self, n_leaves: int, zeros: Allocator, name: str = "tree") -> None:
        depth = 0
        while n_leaves > TOP:
            n_leaves, depth = math.ceil(n_leaves / FANOUT), depth + 1
        sizes = [n_leaves * FANOUT**level for level in range(depth, -1, -1)]
        self.leaves = zeros(f"{name} leaves", (sizes[0],), np.float32)
        sums = [zeros(f"{name} {size}", (size,), np.float64) for size in sizes[1:]]
        self.levels = [self.leaves, *sums]

    def set(self, places: Array, weights: Array) -> None:
        self.leaves[places], nodes = weights, places
        for children, parents in pairwise(self.levels):
            nodes = nodes // FANOUT if len(nodes) <= len(parents) else np.arange(len(parents))
            # Quicker than `sum`. A matrix product would round a row by its place in the batch.
            parents[nodes] = np.einsum("ij->i", _children(children, nodes))

    def find(self, fractions: Array) -> Array:
        """The leaves at these fractions of the total. Rounding may, rarely, hit an empty one."""
        top = self.levels[-1]
        starts = np.zeros(len(top) + 1)
        np.add.accumulate(top, dtype=np.float64, out=starts[1:])
        targets = fractions * starts[-1]
        nodes: Array = starts[1:-1].searchsorted(targets, "right")
        targets -= starts[nodes]
        for level in self.levels[-2::-1]:
            starts = _SUM_BEFORE.dot(_children(level, nodes).T)  # [child, node]
            child = np.add.reduce((starts[1:] <= targets).view(np.uint8), 0, np.uint8).astype(int)
            if level is not self.leaves:
                targets -= starts[child, np.arange(len(child))]
            nodes = nodes * FANOUT + child
        return nodes


def _children(level: Array, parents: Array) -> Array:
    return level.reshape(-1, FANOUT).take(parents, 0).astype(np.float64, copy=False)
