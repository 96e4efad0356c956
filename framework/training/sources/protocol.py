"""What the learner knows about its data: the `Source` protocol."""

from collections.abc import Iterator
from typing import Any, Protocol

from framework.agent import Tensors
from framework.collect.store import Store


class Source(Protocol):
    """Knows where an agent's rows are kept, when an update is due, and how to make its batch.

    Steps count the transitions of all ranks, and every rank makes the same number of updates.
    """

    @property
    def store(self) -> Store:
        """Where the feed puts the rows."""

    @property
    def first_update_step(self) -> int:
        """The fewest steps after which a new run can update."""

    def batches(self, step: int, updates: int) -> Iterator[Tensors]:
        """The batches that are due at `step`, after `updates` so far, on the agent's device."""

    def write_back(self, new_values: Tensors) -> None:
        """Take what the agent's update returned for the rows of the latest batch."""

    def progress(self, step: int) -> float:
        """`Agent.progress` for acting and learning at `step`."""

    def acts_at_random(self, step: int) -> bool:
        """Whether the actions at `step` are uniform, in place of the agent's."""

    def begin_warm_up(self, step: int, rows_given: int = 0) -> None:
        """The buffer was empty at `step`, but for rows from elsewhere, which count as steps."""

    def state_dict(self) -> dict[str, Any]:
        """The schedule of updates, which is the same on all ranks."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def pending_state(self) -> dict[str, Any]:
        """This rank's work between two updates, which is valid only with this buffer's rows."""

    def load_pending_state(self, state: dict[str, Any]) -> None: ...
