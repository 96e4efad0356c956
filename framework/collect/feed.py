"""What the training loop knows about collecting: the `Feed` protocol, and the feed of no rows."""

from typing import Any, Protocol

from framework.envs.protocol import Episodes, Restored
from framework.envs.requests import Request


class Feed(Protocol):
    """Lets the agent act in environments, and puts the rows into a `Store`.

    Each iteration of the loop calls `advance` and then `act_and_store`. A checkpoint is taken
    only after the second, when the store holds every observation so far.
    """

    @property
    def step(self) -> int:
        """The transitions so far, over all ranks. A reset is not one."""

    def start_at(self, step: int) -> None:
        """Go on counting from the step of a checkpoint."""

    def advance(self) -> Episodes:
        """Step the environments. Returns the episodes that have ended."""

    def act_and_store(self, at_random: bool) -> None:
        """Choose the actions for the rows that `advance` brought, and store those rows."""

    def after_updates(self, count: int) -> None:
        """Take note that the agent has just made this many updates."""

    def ask_envs(self, request: Request) -> list[Any]:
        """The environments' answers to a callback's request. Call it where a save could be."""

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs but `step`. No row is stored until the next `act_and_store`."""

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        """Returns how each environment fared. One whose episode is lost will be reset."""

    def close(self) -> None:
        """Release the environments. A second call does nothing."""


class OfflineFeed:
    """Has no environments. Each step of an offline run stands for one update."""

    step = 0

    def start_at(self, step: int) -> None:
        self.step = step

    def advance(self) -> Episodes:
        self.step += 1
        return {}

    def act_and_store(self, at_random: bool) -> None: ...

    def after_updates(self, count: int) -> None: ...

    def ask_envs(self, request: Request) -> list[Any]:
        return []

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        return []

    def close(self) -> None: ...
