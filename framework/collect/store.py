"""Where a feed puts its rows: the `Store` protocol, and the store that is a replay buffer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from framework.collect.player import Decision
from framework.device.transfer import to_arrays
from framework.spaces.observations import Arrays
from sheeprl_buffers import Buffer


class Rows(NamedTuple):
    """One whole row of each environment. Every value is `[n_envs, ...]`."""

    columns: Arrays  # what the environments returned, and the actions that they will take
    stacks: Arrays  # the frame stack of each observation, if the config asks for stacks
    decision: Decision

    def arrays(self, stacked: bool) -> Arrays:
        """All columns as `[1, n_envs, ...]`, with frame stacks or with single frames."""
        columns = self.columns | self.stacks if stacked else self.columns
        if extras := self.decision.extras:
            columns = to_arrays(extras) | columns
        return {key: column[None] for key, column in columns.items()}


class Store(Protocol):
    """Keeps rows until the agent learns from them. Checkpoints save and restore its buffer."""

    def add(self, rows: Rows) -> None:
        """Copy in the next row of each environment."""

    def after_updates(self, act_again: Callable[[], Rows]) -> None:
        """The weights have changed. `act_again` gives the newest rows with the new actions."""

    def write_to_buffer(self) -> None:
        """Make the buffer hold all rows, as it is about to be saved."""

    def read_from_buffer(self) -> None:
        """Go on from the rows in the buffer, as it has been restored."""


class ReplayStore:
    """Adds rows straight to a buffer, with each frame once."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def add(self, rows: Rows) -> None:
        self._buffer.add(rows.arrays(stacked=False))

    def after_updates(self, act_again: Callable[[], Rows]) -> None: ...

    def write_to_buffer(self) -> None: ...

    def read_from_buffer(self) -> None: ...
