"""Where a feed puts its rows: the `Store` protocol, and the store that is a replay buffer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from framework.collect.player import Decision
from framework.device import transfer
from framework.envs.protocol import Columns
from framework.spaces.observations import Arrays
from sheeprl_buffers import Buffer

_FOR_THE_INDEX = ("rewards", "is_first", "terminated", "truncated")  # always kept on the host


class Rows(NamedTuple):
    """One whole row of each environment. Every value is `[n_envs, ...]`."""

    columns: Columns  # what the environments returned, and the actions that they will take
    stacks: Columns  # the frame stack of each observation, if the config asks for stacks
    decision: Decision
    last: "Rows | None" = None  # those of them that end an episode come before these rows

    @property
    def are_tensors(self) -> bool:
        return isinstance(self.columns["is_first"], torch.Tensor)

    def arrays(self, stacked: bool) -> Arrays:
        """All columns as `[1, n_envs, ...]`, with frame stacks or with single frames."""
        columns = self.columns | self.stacks if stacked else self.columns
        if self.are_tensors:
            columns = transfer.to_arrays(columns)
        if extras := self.decision.extras:
            columns = transfer.to_arrays(extras) | columns
        return {key: column[None] for key, column in columns.items()}


class Store(Protocol):
    """Keeps rows until the agent learns from them. Checkpoints save and restore its buffer."""

    @property
    def is_full(self) -> bool:
        """Whether the agent must learn from the rows before any more are added."""

    def add(self, rows: Rows) -> None:
        """Copy in the next row of each environment."""

    def after_updates(self, act_again: Callable[[], Rows]) -> None:
        """The weights have changed. `act_again` gives the newest rows with the new actions."""

    def truncate_episodes(self) -> None:
        """Close the open episodes, as every environment is about to be reset."""

    def write_to_buffer(self) -> None:
        """Make the buffer hold all rows, as it is about to be saved."""

    def read_from_buffer(self) -> None:
        """Go on from the rows in the buffer, as it has been restored."""


class ReplayStore:
    """Adds rows to a buffer, with each frame once.

    The buffer's index needs each row's flags on the host. Those of an accelerator arrive during
    the next step, so its rows are added then, and the device is never kept waiting.

    Args:
        is_on_device: The buffer keeps its rows on a device, so tensors need not come to the host.
    """

    is_full = False

    def __init__(self, buffer: Buffer, is_on_device: bool = False) -> None:
        self._buffer, self._is_on_device = buffer, is_on_device
        self._pending: list[Callable[[], None]] = []

    def add(self, rows: Rows) -> None:
        if not rows.are_tensors:
            if rows.last:
                self._add_ended({key: c[0] for key, c in rows.last.arrays(stacked=False).items()})
            self._buffer.add(rows.arrays(stacked=False))
            return
        self.write_to_buffer()
        if rows.last:
            self._pending.append(self._begin_adding(rows.last, only_ended=True))
        self._pending.append(self._begin_adding(rows, only_ended=False))
        if not transfer.is_remote(rows.columns["is_first"]):
            self.write_to_buffer()

    def after_updates(self, act_again: Callable[[], Rows]) -> None: ...

    def truncate_episodes(self) -> None:
        self.write_to_buffer()
        self._buffer.truncate_episodes()

    def write_to_buffer(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def read_from_buffer(self) -> None: ...

    def _begin_adding(self, rows: Rows, only_ended: bool) -> Callable[[], None]:
        """Start the copies to the host, and return what adds the rows once they have arrived."""
        tensors = {key: transfer.storable(extra) for key, extra in rows.decision.extras.items()}
        tensors |= rows.columns
        leaving = {k: tensors[k] for k in _FOR_THE_INDEX} if self._is_on_device else tensors
        arriving = transfer.download(leaving, _busiest_device(leaving))

        def add() -> None:
            columns: Columns = tensors | arriving()
            if only_ended:
                self._add_ended(columns)
            else:
                self._buffer.add({key: column[None] for key, column in columns.items()})

        return add

    def _add_ended(self, columns: Columns) -> None:
        if len(envs := np.flatnonzero(columns["terminated"] | columns["truncated"])):
            chosen = {key: _take(column, envs)[None] for key, column in columns.items()}
            self._buffer.store(_envs=envs, **chosen)


def _busiest_device(tensors: transfer.Tensors) -> torch.device:
    """An agent's extras may be on an accelerator while the simulator is not, or the reverse."""
    return max((tensor.device for tensor in tensors.values()), key=transfer.is_asynchronous)


def _take(column: torch.Tensor | np.ndarray, envs: np.ndarray) -> torch.Tensor | np.ndarray:
    if isinstance(column, np.ndarray):
        return column[envs]
    return column.index_select(0, torch.from_numpy(envs).to(column.device, non_blocking=True))
