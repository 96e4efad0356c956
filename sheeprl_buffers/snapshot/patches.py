"""Patches: a column's changed rows, saved apart from the blocks that they lie in."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sheeprl_buffers.aliases import Array, RowType
from sheeprl_buffers.storage import row_bytes

SLOT = np.dtype("<i8")
_DENSE = 0.75  # of a block's bytes: a patch that is any larger saves too little


class Patch(NamedTuple):
    """A file of slots, and then their rows. It overrides what earlier saves wrote."""

    name: str
    save: int
    slots: Array


def patch_bytes(row_type: RowType) -> int:
    """Of each row in a patch."""
    return SLOT.itemsize + row_bytes(row_type)


def pack(slots: Array, rows: Array) -> Array:
    return np.append(slots.astype(SLOT).view(np.uint8), rows.reshape(-1).view(np.uint8))


def unpack(data: bytes, row_type: RowType) -> tuple[Array, Array]:
    (dtype, shape), length = row_type, len(data) // patch_bytes(row_type)
    rows = np.frombuffer(data, dtype, offset=length * SLOT.itemsize)
    return np.frombuffer(data, SLOT, length).astype(np.int64), rows.reshape(length, *shape)


@dataclass
class SavedColumn:
    """The files that hold a column's slots below `bound`, and what has changed since."""

    row_type: RowType
    block_rows: int
    names: list[str]  # of the blocks
    block_saves: Array  # for each block, the number of the save that wrote it
    patches: list[Patch]  # oldest first
    changed: Array  # a bool for each slot

    @classmethod
    def blank(cls, row_type: RowType, block_rows: int, bound: int, save: int) -> "SavedColumn":
        """One whose blocks are all for `save` to write."""
        count = -(-bound // block_rows)
        return cls(
            row_type, block_rows, [""] * count, np.full(count, save), [], np.zeros(bound, bool)
        )

    @property
    def bound(self) -> int:
        return len(self.changed)

    def slots_of(self, block: int) -> Array:
        return np.arange(block * self.block_rows, min((block + 1) * self.block_rows, self.bound))

    def applies(self, patch: Patch) -> Array:
        """For each row of a patch, whether it is newer than its block."""
        inside = patch.slots < self.bound
        inside[inside] = self.block_saves[patch.slots[inside] // self.block_rows] < patch.save
        return inside

    def inherit(self, last: "SavedColumn", save: int) -> None:
        """Take over from the last save the blocks that `save` need not write, and their patches."""
        if (last.row_type, last.block_rows) != (self.row_type, self.block_rows):
            return
        is_same = last.bound == self.bound  # otherwise a last block that was not full has changed
        count = len(self.names) if is_same else min(last.bound, self.bound) // self.block_rows
        slots = slice(count * self.block_rows)
        self.names[:count], self.block_saves[:count] = last.names[:count], last.block_saves[:count]
        self.changed[slots], self.patches = last.changed[slots], list(last.patches)
        self.block_saves[self._blocks_to_rewrite(save)] = save

    def _blocks_to_rewrite(self, save: int) -> Array:
        """Those that have mostly changed, and the oldest of those that have patches.

        The latter come to as many bytes as the new patches. So a patch is obsolete by the time that
        one column's worth has been written after it, which bounds the patches' total size.
        """
        count, block_rows = len(self.names), self.block_rows
        sizes = np.minimum(self.bound - np.arange(count) * block_rows, block_rows)
        sizes *= row_bytes(self.row_type)
        costs = np.bincount(self.changed.nonzero()[0] // block_rows, minlength=count)
        costs *= patch_bytes(self.row_type)
        is_dense, is_patched = costs > _DENSE * sizes, costs > 0
        for patch in self.patches:
            is_patched[patch.slots[self.applies(patch)] // block_rows] = True
        patched = np.flatnonzero(is_patched & ~is_dense & (self.block_saves < save))
        oldest = patched[self.block_saves[patched].argsort(kind="stable")]
        gains = sizes[oldest] + costs[oldest]  # a block that is rewritten needs no patch
        due = oldest[gains.cumsum() - gains < costs[oldest].sum()]
        return np.append(is_dense.nonzero()[0], due)
