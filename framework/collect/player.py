"""Lets an agent act in a batch of environments, and keeps what it remembers between steps."""

from typing import Any, NamedTuple

import torch

from framework.agent import Agent, Tensors
from framework.device.transfer import is_remote, may_have_any, to_array, to_tensors, where_rows
from framework.envs.protocol import Columns
from framework.errors import FrameworkError
from framework.spaces.frames import stack_for_acting
from framework.spaces.observations import MASK


class Decision(NamedTuple):
    """What an agent made of one step. Every value is `[n_envs, ...]`."""

    actions: Any  # float32, of the same kind as the rows and on their device
    observation: Tensors  # as the agent saw it, on its device
    extras: Tensors  # the columns that the agent wants stored


class Player:
    """Training, evaluation and `load_policy` all act through this, so they cannot differ.

    Attributes:
        stacks: The frame stack of each observation, if the config asks for stacks.
    """

    def __init__(self, agent: Agent, n_envs: int, device: torch.device) -> None:
        self.agent, self.n_envs, self._device = agent, n_envs, device
        self._is_on_host = device.type == "cpu"
        mask = [MASK] if agent.spaces.action_mask else []
        self._keys = (*agent.spaces.observations, *mask, "is_first")
        self._state = self._state_before = self._initial_state()
        self._rows: Columns = {}
        self.stacks: Columns = {}
        self._stacks_before: Columns = {}

    def observe(self, rows: Columns) -> None:
        """Take in the next row of each environment: its observations and `is_first`."""
        self._stacks_before, self._state_before = self.stacks, self._state
        self.stacks = self._stacked(rows)
        self._rows = rows | self.stacks

    def act(self, explore: bool) -> Decision:
        """Act on the latest rows. A second call chooses anew, as if it were the first."""
        decision, self._state = self._decide(self._rows, explore)
        return decision

    def look_back(self, rows: Columns, with_extras: bool) -> tuple[Columns, Tensors]:
        """The stacks and extra columns of rows that came just before the latest, and are done."""
        stacks = self._stacked(rows)
        return stacks, self._decide(rows | stacks, explore=True)[0].extras if with_extras else {}

    def _stacked(self, rows: Columns) -> Columns:
        spaces = self.agent.spaces
        return stack_for_acting(spaces, self._stacks_before, rows, is_remote(rows["is_first"]))

    def _decide(self, rows: Columns, explore: bool) -> tuple[Decision, Tensors]:
        state, is_first = self._state_before, rows["is_first"]
        are_tensors = isinstance(is_first, torch.Tensor)
        with torch.inference_mode():
            if are_tensors or not self._is_on_host:
                observation = to_tensors({key: rows[key] for key in self._keys}, self._device)
            else:  # several times as quick
                observation = {key: torch.from_numpy(rows[key]) for key in self._keys}
            if state and may_have_any(is_first):
                state = {
                    key: where_rows(observation["is_first"], fresh, state[key])
                    for key, fresh in self._initial_state().items()
                }
            actions, state, extras = self.agent.act(dict(observation), state, explore)
        expected = (self.n_envs, self.agent.spaces.actions.size)
        if actions.shape != expected:
            raise FrameworkError(
                f"{type(self.agent).__name__}.act returned actions of shape "
                f"{tuple(actions.shape)}, and {expected} is needed: "
                "[environments, spaces.actions.size]."
            )
        actions = actions if actions.dtype is torch.float32 else actions.float()
        chosen = actions.to(is_first.device) if are_tensors else to_array(actions)
        return Decision(chosen, observation, extras), state

    def state_dict(self) -> dict[str, Any]:
        state = {key: tensor.cpu() for key, tensor in self._state.items()}
        return {"state": state, "frames": dict(self.stacks)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state = {key: tensor.to(self._device) for key, tensor in saved["state"].items()}
        self.stacks = saved["frames"]

    def _initial_state(self) -> Tensors:
        state = self.agent.initial_state(self.n_envs)
        return {key: t.detach().to(self._device, non_blocking=True) for key, t in state.items()}
