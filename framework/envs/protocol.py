"""What the rest of the framework knows about environments: the `Envs` protocol."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from framework.envs.requests import Request

#: A batch of rows. They are NumPy arrays, or tensors from a batched simulator that is not NumPy's.
Columns = dict[str, Any]
#: For each metric, such as `episode/return`, its values in some episodes that have ended.
Episodes = dict[str, list[float]]


def join_episodes(earlier: Episodes, later: Episodes) -> Episodes:
    return {key: earlier.get(key, []) + later.get(key, []) for key in earlier | later}


class Step(NamedTuple):
    """One step of all environments. Its arrays are the caller's to keep.

    Attributes:
        rows: Each preprocessed observation as `[n_envs, ...]`, `rewards` as float32 `[n_envs, 1]`,
            and `is_first`, `terminated` and `truncated` as bool `[n_envs, 1]`. There are no
            actions yet.
        transitions: How many environments took their action, and were not reset instead.
        episodes: Those that have ended. On an accelerator, they are reported one step late.
        last_rows: Only if `Envs.gives_last_rows`. For each environment whose row here is
            terminated or truncated, that row comes before the one in `rows`. Ignore the others.
    """

    rows: Columns
    transitions: int
    episodes: Episodes
    last_rows: Columns | None = None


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
    ignore the action and return the row of a reset. So each step gives one row to act on for each.
    """

    @property
    def indices(self) -> Sequence[int]:
        """The `n_envs` numbers that these environments have among all of their rank's."""

    @property
    def gives_last_rows(self) -> bool:
        """Whether an episode's last row and the next one's first come in the same step."""

    def step(self, actions: Any) -> Step:
        """Step every environment once.

        Args:
            actions: The agent's flat vectors, `[n_envs, spaces.actions.size]`, of the same kind
                as the last rows.

        Raises:
            HangError: An environment did not answer in time. The steps that the others took are
                kept in `state_dict`, and the first `step` after a resume returns them.
        """

    def undo_step(self) -> None:
        """Make the next `step`, also after a resume, return again what the last one returned.

        This is for rows that could not be stored, as when an environment of another rank hung.
        """

    def ask(self, request: Request) -> list[Any]:
        """Each environment's answer to a callback's request. A batched simulator gives one."""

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
