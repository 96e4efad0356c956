"""Steps the environments and lets the agent act: the source of every row."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from framework.agent import Agent, Replay, Rollouts
from framework.collect.actor import Actor
from framework.device.transfer import wait_for
from framework.envs.protocol import Envs, Restored
from framework.envs.watchdog import HangError
from framework.errors import ConfigError, FrameworkError
from framework.report.metrics import Stopwatch
from framework.spaces.observations import Arrays
from sheeprl_buffers import Buffer

_HUNG = -(2**40)  # in place of a rank's count of transitions, so that the sum tells the others


class Collector:
    """`advance` starts the next row of each environment, and `complete` stores it whole."""

    def __init__(self, envs: Envs, agent: Agent, device: torch.device, buffer: Buffer) -> None:
        self.step = 0  # transitions so far, over all ranks; a reset is not one
        self._envs, self._agent, self._device, self._buffer = envs, agent, device, buffer
        self._actor = Actor(agent, len(envs.indices), device)
        self._actions = np.zeros((len(envs.indices), agent.spaces.actions.size), np.float32)
        self._rows: Arrays = {}
        self._state_before = self._actor.state
        self._rollout_size = rollout_rows(agent) * buffer.n_envs

    def advance(self) -> list[dict[str, float]]:
        """Take the pending actions. Returns the metrics of the episodes that ended.

        If an environment hangs, every rank raises, and can still be saved at the step before.
        """
        ranks, hang = self._agent.ranks, None
        try:
            rows, episodes = self._envs.step(self._actions)
            transitions = self._actor.n_envs - int(np.count_nonzero(rows["is_first"]))
        except HangError as error:
            transitions, hang = _HUNG, error
        if (transitions := ranks.add_up(transitions)) < 0:
            if not hang:
                self._envs.undo_step()
            raise next(filter(None, ranks.gather(hang)))
        self.step += transitions
        self._refuse_non_finite(rows, "Environment {env} returned")
        self._rows, self._state_before = self._actor.stack(rows), self._actor.state
        return episodes

    def complete(self, at_random: bool, watch: Stopwatch) -> Arrays | None:
        """Act, and store the rows. Returns the rollout, if there is one and it is full."""
        wait_for(self._device)  # acting would, and that time is the last update's
        watch.lap("update")
        rows = self.act(at_random)
        watch.lap("act")
        self._buffer.add(rows)
        is_full = self._rollout_size and self._buffer.n_stored >= self._rollout_size
        watch.lap("store")
        return read_rollout(self._buffer) if is_full else None

    def updated(self, updates: int) -> None:
        """Take note that the agent has made this many more updates."""
        if self._rollout_size:
            # The last row opens the next rollout, so the new policy chooses its action.
            self._buffer.clear()
            self._buffer.add(self.act())

    def act(self, at_random: bool = False) -> Arrays:
        """Choose the next actions, and return whole rows `[1, n_envs, ...]`.

        Called again before `advance`, it chooses anew, as if for the first time.
        """
        rows = self._rows
        self._actor.state = self._state_before
        actions, extras = self._actor.act(rows, explore=True)
        if at_random:
            uniform = np.random.random(actions.shape)
            actions = self._agent.spaces.actions.from_uniform(uniform)
        self._refuse_non_finite({"actions": actions}, "For environment {env}, the agent returned")
        if clash := rows.keys() & extras.keys():
            raise ConfigError(f"The agent stores {sorted(clash)}, and so does the environment.")
        self._actions = np.where(rows["terminated"] | rows["truncated"], np.float32(0), actions)
        if isinstance(self._agent.learns_from, Replay):  # the buffer stacks them again
            rows = self._agent.spaces.preprocess.newest_frames(rows)
        rows = rows | extras | {"actions": self._actions}
        return {key: value[None] for key, value in rows.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._envs.state_dict() | {
            "actor": self._actor.state_dict(),
            "actions": self._actions,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        """Returns how each environment fared. One whose episode is cut will be reset."""
        self._actor.load_state_dict(state["actor"])
        self._actions = state["actions"]
        return self._envs.load_state_dict(state)

    def close(self) -> None:
        self._envs.close()

    def _refuse_non_finite(self, rows: Arrays, source: str) -> None:
        for key, array in rows.items():
            if array.dtype.kind == "f" and not _is_finite(array):
                env = self._envs.indices[np.argwhere(~np.isfinite(array))[0, 0]]
                raise FrameworkError(
                    f"{source.format(env=env)} NaN or infinity in '{key}' at step {self.step}. "
                    "No checkpoint holds it."
                )


class NoFeed:
    """Stands in for the environments of an offline run, in which each step is an update."""

    step = 0

    def advance(self) -> list[dict[str, float]]:
        self.step += 1
        return []

    def complete(self, at_random: bool, watch: Stopwatch) -> None: ...

    def updated(self, updates: int) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        return []

    def close(self) -> None: ...


def rollout_rows(agent: Agent) -> int:
    """How many rows of each environment make a rollout, or 0 for an agent that replays."""
    return agent.learns_from.steps + 1 if isinstance(agent.learns_from, Rollouts) else 0


def read_rollout(buffer: Buffer) -> Arrays:
    """All rows, as `[time, n_envs, ...]`."""
    return {
        key: rows.reshape(buffer.n_envs, -1, *rows.shape[1:]).swapaxes(0, 1).copy()
        for key, rows in buffer.get_all_rows().items()
    }


def _is_finite(array: NDArray[np.float32]) -> bool:
    if array.size > 32:
        return bool(np.isfinite(array).all())
    return math.isfinite(sum(array.ravel().tolist()))  # for a few numbers, Python is quicker
