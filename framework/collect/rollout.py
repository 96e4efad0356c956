"""The stores of an on-policy agent, which hold one rollout: `[steps + 1, n_envs, ...]`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.agent import Tensors
from framework.collect.store import Rows
from framework.device.transfer import storable, to_arrays, upload
from framework.errors import FrameworkError
from framework.spaces.observations import Arrays
from sheeprl_buffers import Buffer


class Rollout:
    """Writes rows in place into the tensors that the update will get.

    A simulator's tensors stay where they are, and so does what acting has put on an
    accelerator: the observations and the agent's extras. Other columns are filled through NumPy,
    which takes a tenth of the time for each write. The buffer holds rows only for checkpoints.

    Attributes:
        n_rows: Of each environment, in a full rollout.
    """

    def __init__(self, buffer: Buffer, n_rows: int, device: torch.device) -> None:
        self._buffer, self.n_rows, self._device = buffer, n_rows, device
        self._is_on_host = device.type == "cpu"
        self._columns: dict[str, Any] = {}  # arrays or tensors, `[n_rows, n_envs, ...]`
        self._filled = 0
        self._restored: Arrays = {}  # rows of a checkpoint, until the next `add` puts them in place

    @property
    def is_full(self) -> bool:
        return self._filled == self.n_rows

    def add(self, rows: Rows) -> None:
        values: dict[str, Any] = rows.columns | rows.stacks
        _, observation, extras = rows.decision
        if not self._is_on_host or rows.are_tensors:
            values = {key: storable(extra) for key, extra in extras.items()} | values | observation
        elif extras:
            values = to_arrays(extras) | values
        if not self._filled:
            self._begin(values)
        if extras or len(values) != len(self._columns):
            refuse_misfit(self._columns, values, self._buffer.n_envs)
        for key, column in self._columns.items():
            column[self._filled] = values[key]
        self._filled += 1

    def take(self) -> Tensors:
        """Hand over a full rollout, on the agent's device."""
        columns, self._columns, self._filled = self._columns, {}, 0
        return upload(columns, self._device)

    def after_updates(self, act_again: Callable[[], Rows]) -> None:
        """The last row opens the next rollout, so the new policy chooses its action."""
        self.add(act_again())

    def truncate_episodes(self) -> None:
        if self._filled:
            newest = {key: column[self._filled - 1] for key, column in self._columns.items()}
            newest["truncated"] |= ~newest["terminated"]
            newest["actions"][...] = 0

    def write_to_buffer(self) -> None:
        if self._filled:
            filled = {key: torch.as_tensor(c[: self._filled]) for key, c in self._columns.items()}
            self._buffer.clear()
            self._buffer.add(to_arrays(filled))

    def read_from_buffer(self) -> None:
        # The agent may want shorter rollouts than it did.
        self._restored = {key: rows[1 - self.n_rows :] for key, rows in _read(self._buffer).items()}

    def _begin(self, values: dict[str, Any]) -> None:
        """Each rollout gets new memory, as an agent may keep an earlier one."""
        restored, self._restored = self._restored, {}
        if restored:
            refuse_other_columns(restored, values)
        for key, value in values.items():
            is_tensor, shape = isinstance(value, Tensor), (self.n_rows, *value.shape)
            self._columns[key] = (
                value.new_empty(shape) if is_tensor else np.empty(shape, value.dtype)
            )
            if (rows := restored.get(key)) is not None:
                self._filled = len(rows)
                self._columns[key][: len(rows)] = torch.from_numpy(rows) if is_tensor else rows


class BufferedRollout(Rollout):
    """Lies in the buffer until it is full.

    Actors share it that way, and a user's buffer class gets every row, which it may change.
    """

    def add(self, rows: Rows) -> None:
        self._buffer.add(rows.arrays(stacked=True))
        if self._buffer.n_stored >= self.n_rows * self._buffer.n_envs:
            self.complete()

    def complete(self) -> None:
        """Copy the full rollout out of the buffer, which may then be overwritten."""
        self._columns, self._filled = _read(self._buffer), self.n_rows

    def after_updates(self, act_again: Callable[[], Rows]) -> None:
        self._buffer.clear()
        super().after_updates(act_again)

    def truncate_episodes(self) -> None:
        self._buffer.truncate_episodes()

    def write_to_buffer(self) -> None: ...

    def read_from_buffer(self) -> None: ...


def refuse_other_columns(saved: dict[str, Any], values: dict[str, Any]) -> None:
    if saved.keys() != values.keys():
        raise FrameworkError(
            f"The saved rollout has the columns {sorted(saved)}, and the agent now stores "
            f"{sorted(values)}. With buffer.checkpoint=False, a resume begins a new rollout."
        )


def refuse_misfit(columns: dict[str, Any], values: dict[str, Any], n_envs: int) -> None:
    """Writing in place would broadcast a wrong shape without a word."""
    shapes = {key: tuple(value.shape) for key, value in values.items()}
    needed = {key: (n_envs, *column.shape[2:]) for key, column in columns.items()}
    for key in (key for key in shapes | needed if shapes.get(key) != needed.get(key)):
        raise FrameworkError(
            f"The agent stores '{key}' as {shapes.get(key, 'nothing')}, and the rollout needs "
            f"{needed.get(key, 'nothing')}. Each call of act must return the same extra "
            "columns, as [environments, ...]."
        )


def _read(buffer: Buffer) -> Arrays:
    """All rows, as `[time, n_envs, ...]`."""
    return {
        key: rows.reshape(buffer.n_envs, -1, *rows.shape[1:]).swapaxes(0, 1).copy()
        for key, rows in (buffer.get_all_rows() if buffer.n_stored else {}).items()
    }
