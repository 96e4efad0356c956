"""Steps the environments and lets the agent act: the source of every row."""

import logging
from typing import Any

import numpy as np

from framework.actor import Actor
from framework.agent import Replay
from framework.envs.observations import Arrays
from framework.envs.vector import Environments
from framework.errors import ConfigError, FrameworkError

log = logging.getLogger(__name__)


class Collector:
    """`observe` starts the next row of each environment, and `act` completes it."""

    def __init__(self, envs: Environments, actor: Actor) -> None:
        self.envs, self.actor = envs, actor
        self.step = 0  # transitions so far; a reset is not one
        self._actions = np.zeros((actor.n_envs, actor.agent.spaces.actions.size), np.float32)
        self._rows: Arrays = {}
        self._state_before = actor.state

    def observe(self) -> list[dict[str, float]]:
        """Take the pending actions. Returns the metrics of the episodes that ended."""
        rows, episodes = self.envs.step(self._actions)
        self.step += self.actor.n_envs - int(np.count_nonzero(rows["is_first"]))
        self._refuse_non_finite(rows, "Environment {env} returned")
        self._rows, self._state_before = self.actor.stack(rows), self.actor.state
        return episodes

    def act(self, at_random: bool = False) -> Arrays:
        """Choose the next actions, and return whole rows `[1, n_envs, ...]`.

        Called again before `observe`, it chooses anew, as if for the first time.
        """
        rows = self._rows
        self.actor.state = self._state_before
        actions, extras = self.actor.act(rows, explore=True)
        if at_random:
            uniform = np.random.random(actions.shape)
            actions = self.actor.agent.spaces.actions.from_uniform(uniform)
        self._refuse_non_finite({"actions": actions}, "For environment {env}, the agent returned")
        if clash := rows.keys() & extras.keys():
            raise ConfigError(f"The agent stores {sorted(clash)}, and so does the environment.")
        self._actions = np.where(rows["terminated"] | rows["truncated"], np.float32(0), actions)
        if isinstance(self.actor.agent.learns_from, Replay):  # the buffer stacks them again
            rows = self.actor.newest_frames(rows)
        rows = rows | extras | {"actions": self._actions}
        return {key: value[None] for key, value in rows.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "envs": self.envs.state_dict(),
            "actor": self.actor.state_dict(),
            "actions": self._actions,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        """Returns the environments that could not be restored, and will be reset."""
        self.actor.load_state_dict(state["actor"])
        self._actions = state["actions"]
        results = self.envs.load_state_dict(state["envs"])
        lost = [i for i, result in enumerate(results) if not result.exact]
        if lost:
            warn_not_exact(
                f"{len(lost)} of {len(results)} environments could not be restored, as "
                f"{results[lost[0]].how}. Giving them state_dict and load_state_dict avoids this."
            )
        else:
            log.info("The environments were restored %s.", results[0].how)
        return lost

    def _refuse_non_finite(self, rows: Arrays, source: str) -> None:
        for key, array in rows.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                env = np.argwhere(~np.isfinite(array))[0, 0]
                raise FrameworkError(
                    f"{source.format(env=env)} NaN or infinity in '{key}' at step {self.step}. "
                    "No checkpoint holds it."
                )


def warn_not_exact(reason: str) -> None:
    log.warning("This resume is not exact: %s Open episodes are closed as truncated.", reason)
