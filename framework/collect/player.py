"""Lets an agent act in a batch of environments, and keeps what it remembers between steps."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from framework.agent import Agent, Tensors
from framework.errors import FrameworkError
from framework.spaces.frames import stack_for_acting
from framework.spaces.observations import Arrays


class Decision(NamedTuple):
    """What an agent made of one step. Every value is `[n_envs, ...]`."""

    actions: NDArray[np.float32]
    observation: Tensors  # as the agent saw it, on its device
    extras: Tensors  # the columns that the agent wants stored


class Player:
    """Training, evaluation and `load_policy` all act through this, so they cannot differ.

    Attributes:
        stacks: The frame stack of each observation, if the config asks for stacks.
    """

    def __init__(self, agent: Agent, n_envs: int, device: torch.device) -> None:
        self.agent, self.n_envs, self._device = agent, n_envs, device
        self._keys = (*agent.spaces.observations, "is_first")
        self._state = self._state_before = self._initial_state()
        self._rows: Arrays = {}
        self.stacks: Arrays = {}

    def observe(self, rows: Arrays) -> None:
        """Take in the next row of each environment: its observations and `is_first`."""
        self.stacks = stack_for_acting(self.agent.spaces, self.stacks, rows)
        self._rows, self._state_before = rows | self.stacks, self._state

    def act(self, explore: bool) -> Decision:
        """Act on the latest rows. A second call chooses anew, as if it were the first."""
        rows, state = self._rows, self._state_before
        with torch.inference_mode():
            # Twice as quick as `to_tensors`, which also has to take tensors.
            observation = {key: torch.from_numpy(rows[key]).to(self._device) for key in self._keys}
            if state and rows["is_first"].any():
                first = observation["is_first"]
                state = {
                    key: torch.where(first.view(-1, *[1] * (fresh.ndim - 1)), fresh, state[key])
                    for key, fresh in self._initial_state().items()
                }
            actions, self._state, extras = self.agent.act(dict(observation), state, explore)
        expected = (self.n_envs, self.agent.spaces.actions.size)
        if actions.shape != expected:
            raise FrameworkError(
                f"{type(self.agent).__name__}.act returned actions of shape "
                f"{tuple(actions.shape)}, and {expected} is needed: "
                "[environments, spaces.actions.size]."
            )
        return Decision(actions.float().numpy(force=True), observation, extras)

    def state_dict(self) -> dict[str, Any]:
        state = {key: tensor.cpu() for key, tensor in self._state.items()}
        return {"state": state, "frames": dict(self.stacks)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state = {key: tensor.to(self._device) for key, tensor in saved["state"].items()}
        self.stacks = saved["frames"]

    def _initial_state(self) -> Tensors:
        state = self.agent.initial_state(self.n_envs)
        return {key: tensor.detach().to(self._device) for key, tensor in state.items()}
