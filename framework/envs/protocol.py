"""What the rest of the framework knows about environments: the `Envs` protocol."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from framework.spaces.observations import Arrays


class Restored(NamedTuple):
    """How well one environment was restored from a checkpoint.

    Attributes:
        exact: The environment will go on just as it would have in the run that was stopped.
        how: The method that worked, which completes "The environments were restored ...", or the
            reason why none did, which completes "... could not be restored, as ...".
        episode_continues: Though the result is not exact, the open episode has come out the same
            so far, and is played on.
    """

    exact: bool
    how: str
    episode_continues: bool = False

    @property
    def episode_lost(self) -> bool:
        """Whether the open episode cannot be played on, so that the next step starts another."""
        return not (self.exact or self.episode_continues)


class Envs(Protocol):
    """A batch of `n_envs` environments, which turns a batch of actions into a batch of rows.

    There is no `reset`: an environment's first step, and its step after an episode's last row,
    ignore the action and return the row of a reset. So each step gives one row for each.
    """

    @property
    def indices(self) -> Sequence[int]:
        """The `n_envs` numbers that these environments have among all of their rank's."""

    def step(self, actions: NDArray[np.float32]) -> tuple[Arrays, list[dict[str, float]]]:
        """Step every environment once.

        Args:
            actions: The agent's flat vectors, `[n_envs, spaces.actions.size]`.

        Returns:
            The rows, and the metrics of each episode that has just ended, such as
            `episode/return`. The rows hold each preprocessed observation as `[n_envs, ...]`,
            `rewards` as float32 `[n_envs, 1]`, and `is_first`, `terminated` and `truncated` as
            bool `[n_envs, 1]`. They have no actions yet, and their arrays are the caller's to keep.

        Raises:
            HangError: An environment did not answer in time. The steps that the others took are
                kept in `state_dict`, and the first `step` after a resume returns them.
        """

    def undo_step(self) -> None:
        """Make the next `step`, also after a resume, return again what the last one returned.

        This is for rows that could not be stored, as when an environment of another rank hung.
        """

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as data that `framework.state.plain` can save.

        An environment that has hung keeps its state of the last checkpoint, without its episode.
        """

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        """Restore environments that have not stepped yet. Keys that others added are ignored.

        Returns:
            `n_envs` results, in the order of `indices`. The next row of an environment whose
            episode is lost is that of a reset.
        """

    def close(self) -> None:
        """Release the environments and their processes. A second call does nothing."""
