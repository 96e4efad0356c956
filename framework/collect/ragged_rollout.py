"""The rollout of a simulator that resets a member in the step that ends its episode.

Such a step gives that member two rows, so each member's rollout has a length of its own. Rows are
written at each member's own position, on the device, and only `take` needs to know the longest.
"""

from collections.abc import Callable

import numpy as np
import torch

from framework.agent import Tensors
from framework.collect.rollout import refuse_misfit, refuse_other_columns
from framework.collect.store import Rows
from framework.device.transfer import storable, to_arrays, to_tensors
from framework.distributed.ranks import Ranks
from sheeprl_buffers import Buffer

# A checkpoint's rows say whose they are, and how many steps the rollout had.
_MEMBER, _FILLED = "rollout/member", "rollout/filled"


class RaggedRollout:
    """A `Store` that is full once it has `n_rows` rows to act on of each member."""

    def __init__(self, buffer: Buffer, n_rows: int, device: torch.device, ranks: Ranks) -> None:
        self._buffer, self.n_rows, self._device, self._ranks = buffer, n_rows, device, ranks
        self._members = torch.arange(buffer.n_envs, device=device)
        self._lengths = torch.zeros_like(self._members)
        self._columns: Tensors = {}  # `[2 * n_rows, n_envs, ...]`
        self._filled, self._is_restored = 0, False

    @property
    def is_full(self) -> bool:
        return self._filled == self.n_rows

    def add(self, rows: Rows) -> None:
        if rows.last:  # where no episode has ended, the next write replaces it
            last = self._write(rows.last)
            self._lengths += (last["terminated"] | last["truncated"])[:, 0]
        self._write(rows)
        self._lengths += 1
        self._filled += 1

    def take(self) -> Tensors:
        """Hand over a full rollout. Each member's ends as if truncated, and is then padded."""
        (resets,) = self._ranks.highest(int(self._lengths.max()) - self.n_rows)
        # Powers of two make few shapes, and so few graphs.
        n_rows = self.n_rows + min(2 ** (resets - 1).bit_length() if resets else 0, self.n_rows)
        times, newest = torch.arange(n_rows, device=self._device)[:, None], self._lengths - 1
        chosen = times.minimum(newest), self._members
        rollout = {key: column[chosen] for key, column in self._columns.items()}
        is_padding = (times > newest)[..., None]
        rollout["is_first"] |= is_padding
        rollout["truncated"] |= (times >= newest)[..., None]
        rollout["rewards"].masked_fill_(is_padding, 0)
        self._lengths.zero_()
        self._filled = 0
        return rollout | {"_mask": ~is_padding[..., 0]}

    def after_updates(self, act_again: Callable[[], Rows]) -> None:
        """The last row opens the next rollout, so the new policy chooses its action."""
        self.add(act_again())

    def truncate_episodes(self) -> None:
        if self._filled:
            newest = self._lengths - 1, self._members
            self._columns["truncated"][newest] = True
            self._columns["actions"][newest] = 0

    def write_to_buffer(self) -> None:
        if not self._filled:
            return
        lengths = self._lengths.numpy(force=True)
        rows = to_arrays({key: column[: lengths.max()] for key, column in self._columns.items()})
        shape = (lengths.max(), len(lengths), 1)
        rows[_MEMBER] = np.broadcast_to(np.arange(len(lengths))[:, None], shape)
        rows[_FILLED] = np.full(shape, self._filled)
        self._buffer.clear()
        self._buffer.add({key: column[: lengths.min()] for key, column in rows.items()})
        for time in range(lengths.min(), lengths.max()):
            members = np.flatnonzero(lengths > time)
            step = {key: column[None, time, members] for key, column in rows.items()}
            self._buffer.store(_envs=members, **step)

    def read_from_buffer(self) -> None:
        if not self._buffer.n_stored:
            return
        rows = to_tensors(self._buffer.get_all_rows(), self._device)  # member after member
        members, self._filled = rows.pop(_MEMBER)[:, 0], int(rows.pop(_FILLED)[0])
        self._lengths = torch.bincount(members)
        starts = self._lengths.cumsum(0) - self._lengths
        times = torch.arange(len(members), device=self._device) - starts[members]
        self._allocate(rows)
        self._is_restored = True
        for key, column in self._columns.items():
            column[times, members] = rows[key]

    def _write(self, rows: Rows) -> Tensors:
        extras = {key: storable(extra) for key, extra in rows.decision.extras.items()}
        values = extras | rows.columns | rows.stacks | rows.decision.observation
        values = to_tensors(values, self._device)
        if not self._columns:
            self._allocate(values)
        if self._is_restored:
            refuse_other_columns(self._columns, values)
            self._is_restored = False
        if extras or len(values) != len(self._columns):
            refuse_misfit(self._columns, values, len(self._members))
        for key, column in self._columns.items():
            column[self._lengths, self._members] = values[key]
        return values

    def _allocate(self, rows: Tensors) -> None:
        shape = 2 * self.n_rows, len(self._members)
        self._columns = {key: row.new_empty(*shape, *row.shape[1:]) for key, row in rows.items()}
