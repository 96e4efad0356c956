"""The feed that steps the environments and lets the agent act, in this process."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from framework.agent import Agent
from framework.collect.player import Player
from framework.collect.store import Rows, Store
from framework.device.transfer import wait_for
from framework.envs.protocol import Envs, Restored
from framework.envs.watchdog import HangError
from framework.errors import ConfigError, FrameworkError
from framework.report.metrics import Stopwatch
from framework.spaces.observations import Arrays

_HUNG = -(2**40)  # in place of a rank's count of transitions, so that the sum tells the others


class Collector:
    """A `Feed`. `advance` starts the next row of each environment; `act_and_store` finishes it."""

    def __init__(
        self, envs: Envs, agent: Agent, store: Store, device: torch.device, watch: Stopwatch
    ) -> None:
        self.step = 0
        self._envs, self._agent, self._store = envs, agent, store
        self._device, self._watch = device, watch
        self._player = Player(agent, len(envs.indices), device)
        self._rows: Arrays = {}  # the newest, without their actions
        self._actions = np.zeros((len(envs.indices), agent.spaces.actions.size), np.float32)

    def start_at(self, step: int) -> None:
        self.step = step

    def advance(self) -> list[dict[str, float]]:
        """Take the pending actions. Returns the metrics of the episodes that ended.

        If an environment hangs, every rank raises, and can still be saved at the step before.
        """
        ranks, hang = self._agent.ranks, None
        try:
            rows, episodes = self._envs.step(self._actions)
            transitions = len(self._actions) - int(np.count_nonzero(rows["is_first"]))
        except HangError as error:
            transitions, hang = _HUNG, error
        if (transitions := ranks.add_up(transitions)) < 0:
            if not hang:
                self._envs.undo_step()
            raise next(filter(None, ranks.gather(hang)))
        self.step += transitions
        self._refuse_non_finite(rows, "Environment {env} returned")
        self._rows = rows
        self._player.observe(rows)
        return episodes

    def act_and_store(self, at_random: bool) -> None:
        wait_for(self._device)  # acting would, and that time is the last update's
        self._watch.lap("update")
        rows = self._act(at_random)
        self._watch.lap("act")
        self._store.add(rows)
        self._watch.lap("store")

    def after_updates(self, count: int) -> None:
        self._store.after_updates(self._act)
        self._watch.lap("act")

    def state_dict(self) -> dict[str, Any]:
        own = {"actor": self._player.state_dict(), "actions": self._actions}
        return self._envs.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        self._player.load_state_dict(state["actor"])
        self._actions = state["actions"]
        return self._envs.load_state_dict(state)

    def close(self) -> None:
        self._envs.close()

    def _act(self, at_random: bool = False) -> Rows:
        """Choose the actions that the next `advance` takes. An episode's last row gets zeros."""
        rows, decision = self._rows, self._player.act(explore=True)
        actions = decision.actions
        if at_random:
            actions = self._agent.spaces.actions.from_uniform(np.random.random(actions.shape))
        self._refuse_non_finite({"actions": actions}, "For environment {env}, the agent returned")
        if clash := rows.keys() & decision.extras.keys():
            raise ConfigError(f"The agent stores {sorted(clash)}, and so does the environment.")
        self._actions = np.where(rows["terminated"] | rows["truncated"], np.float32(0), actions)
        return Rows(rows | {"actions": self._actions}, self._player.stacks, decision)

    def _refuse_non_finite(self, rows: Arrays, source: str) -> None:
        for key, array in rows.items():
            if array.dtype.kind == "f" and not _is_finite(array):
                env = self._envs.indices[np.argwhere(~np.isfinite(array))[0, 0]]
                raise FrameworkError(
                    f"{source.format(env=env)} NaN or infinity in '{key}' at step {self.step}. "
                    "No checkpoint holds it."
                )


def _is_finite(array: NDArray[np.float32]) -> bool:
    if array.size > 32:
        return bool(np.isfinite(array).all())
    return math.isfinite(sum(array.ravel().tolist()))  # for a few numbers, Python is quicker
