"""An agent acting in a batch of environments, with what it remembers between steps."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from framework.agent import Agent, Tensors
from framework.device.transfer import to_arrays
from framework.errors import FrameworkError
from framework.spaces.observations import Arrays


class Actor:
    """Training, evaluation and `load_policy` all act through this, so they cannot differ."""

    def __init__(self, agent: Agent, n_envs: int, device: torch.device) -> None:
        self.agent, self.n_envs, self._device = agent, n_envs, device
        self._keys = (*agent.spaces.observations, "is_first")
        self.state = self._initial_state()
        self.frames: Arrays = {}

    def stack(self, rows: Arrays) -> Arrays:
        """`rows` with the latest frames of each observation joined, oldest first."""
        n_frames = self.agent.spaces.frame_stack
        if n_frames > 1:
            for key in self.agent.spaces.observations:
                new, fresh = rows[key], rows["is_first"][:, 0]
                if key not in self.frames:
                    self.frames[key] = np.tile(new, n_frames)
                    continue
                # One flat copy moves every frame down, far faster than slices of the last axis.
                stacked = self.frames[key] = np.roll(self.frames[key], -new.shape[-1])
                stacked[..., -new.shape[-1] :] = new
                if fresh.any():
                    stacked[fresh] = np.tile(new[fresh], n_frames)
        return rows | self.frames

    def act(self, rows: Arrays, explore: bool) -> tuple[NDArray[np.float32], Arrays]:
        """The actions `[n_envs, size]` for stacked rows, and the agent's extra columns."""
        with torch.inference_mode():
            # Twice as quick as `to_tensors`, which also has to take tensors.
            observation = {key: torch.from_numpy(rows[key]).to(self._device) for key in self._keys}
            state = self.state
            if state and rows["is_first"].any():
                first = observation["is_first"]
                state = {
                    key: torch.where(first.view(-1, *[1] * (fresh.ndim - 1)), fresh, state[key])
                    for key, fresh in self._initial_state().items()
                }
            action, self.state, extras = self.agent.act(observation, state, explore)
        expected = (self.n_envs, self.agent.spaces.actions.size)
        if action.shape != expected:
            raise FrameworkError(
                f"{type(self.agent).__name__}.act returned actions of shape {tuple(action.shape)}, "
                f"and {expected} is needed: [environments, spaces.actions.size]."
            )
        return action.float().numpy(force=True), to_arrays(extras)

    def state_dict(self) -> dict[str, Any]:
        state = {key: tensor.cpu() for key, tensor in self.state.items()}
        return {"state": state, "frames": dict(self.frames)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = {key: tensor.to(self._device) for key, tensor in saved["state"].items()}
        self.frames = saved["frames"]

    def _initial_state(self) -> Tensors:
        state = self.agent.initial_state(self.n_envs)
        return {key: tensor.detach().to(self._device) for key, tensor in state.items()}
