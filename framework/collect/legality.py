"""Refuses a row with no legal action, and an action that its row's mask forbids."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.agent import Agent
from framework.device import transfer
from framework.envs.protocol import Columns
from framework.errors import FrameworkError
from framework.spaces.masks import ActionMask
from framework.spaces.observations import MASK


class LegalityCheck:
    """Checks rows on the host at once. For an accelerator's, `confirm` reads the answer later.

    Args:
        indices: The numbers that messages give the environments.
    """

    def __init__(self, mask: ActionMask, agent: Agent, indices: Sequence[int]) -> None:
        self._mask, self._agent, self._indices = mask, type(agent).__name__, indices
        self._pending: list[tuple[Callable[[], Columns], Callable[[int], str]]] = []

    def checked(self, rows: Columns, when: str) -> Columns:
        """The rows, each with a legal action: an episode's last one that has none allows all."""
        is_stuck = self._mask.allows_nothing(rows[MASK])
        self._refuse(
            is_stuck & ~(rows["terminated"] | rows["truncated"]),
            lambda env: (
                f"Environment {env} has no legal action at {when}, by its mask '{self._mask.key}'. "
                "Only an episode's last observation may have none. End the episode there, or add "
                "an action that passes."
            ),
        )
        return rows | {MASK: rows[MASK] | is_stuck}

    def opened(self, last_rows: Columns) -> Columns:
        """What `checked` makes of rows that either end an episode or are ignored."""
        return last_rows | {MASK: last_rows[MASK] | self._mask.allows_nothing(last_rows[MASK])}

    def check_actions(self, rows: Columns, actions: Any, when: str) -> None:
        self._refuse(
            self._mask.forbids(rows[MASK], actions),
            lambda env: (
                f"{self._agent}.act chose an illegal action for environment {env} at {when}. With "
                f"env.action_mask, it must take an option that observation['{MASK}'] marks."
            ),
        )

    def confirm(self) -> None:
        """Wait for the checks that are under way."""
        while self._pending:
            arrived, message = self._pending.pop(0)
            self._refuse(arrived()["is_wrong"], message)

    def _refuse(self, is_wrong: Any, message: Callable[[int], str]) -> None:
        if transfer.is_remote(is_wrong):
            arrived = transfer.download({"is_wrong": is_wrong}, is_wrong.device)
            self._pending.append((arrived, message))
        elif is_wrong.any():
            first = np.flatnonzero(transfer.to_array(is_wrong))[0]
            raise FrameworkError(message(self._indices[first]))
