"""PPO with a GRU between its encoder and its networks, trained on sequences from stored states."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from framework.agent import Tensors
from framework.config.checks import Count, Width
from framework.device.graphs import capturable
from framework.errors import ConfigError
from framework.spaces import Spaces

from .ppo import PPO, shuffled


class RecurrentPPO(PPO):
    """PPO whose actor and critic read the hidden state of a GRU, called `memory`."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(PPO.Settings):
        """Explained in `configs/algo/ppo_recurrent.yaml`."""

        recurrent_size: Width
        per_rank_sequence_length: Count

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.per_rank_sequence_length > min(self.rollout_steps, self.per_rank_batch_size):
                raise ConfigError(
                    f"'algo.per_rank_sequence_length' ({self.per_rank_sequence_length}) is more "
                    "than algo.rollout_steps or algo.per_rank_batch_size, which both count steps."
                )

    settings: Settings
    allows_graphs = True
    _n_envs = 0  # in the latest rollout, which may be longer than `rollout_steps`
    renamed_methods: ClassVar = {"remember": "unroll_gru"}

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, settings.recurrent_size)
        self.cell = nn.GRUCell(self.encoder.size, settings.recurrent_size)
        self.optimizer = self._optimizer_for(self.parameters(), settings.lr)

    def initial_state(self, n_envs: int) -> Tensors:
        return {"memory": torch.zeros(n_envs, self.settings.recurrent_size)}

    @capturable
    def act(
        self, observation: Tensors, state: Tensors, explore: bool
    ) -> tuple[Tensor, Tensors, Tensors]:
        """Each row stores the memory from before its observation."""
        memory = self.cell(self.encoder(observation), state["memory"]).float()
        action, extras = self.choose(memory, explore, *self._mask_in(observation))
        return action, {"memory": memory}, extras | state

    def unroll_gru(self, encoded: Tensor, memory: Tensor, is_first: Tensor) -> Tensor:
        """Runs the GRU over `[time * batch, ...]`, starting from `memory` `[batch, ...]`."""
        memories = []
        for row, keep in zip(encoded.split(len(memory)), ~is_first, strict=True):
            memories.append(memory := self.cell(row, memory * keep).float())
        return torch.cat(memories)

    def rollout_features(self, rollout: Tensors) -> Tensor:
        encoded = super().rollout_features(rollout)
        return self.unroll_gru(encoded, rollout["memory"][0], rollout["is_first"])

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        self._n_envs = batch["rewards"].shape[1]
        return super().update(batch)

    def prepare(self, rollout: Tensors) -> Tensors:
        carried = {key: rollout[key][:-1].flatten(0, 1) for key in ("memory", "is_first")}
        return super().prepare(rollout) | carried

    def order(self, n_steps: int, device: torch.device) -> Tensor:
        """Shuffles whole sequences. A minibatch is `[length, sequences]`, flattened."""
        s, length = self.settings, self.settings.per_rank_sequence_length
        n_envs = self._n_envs or n_steps // s.rollout_steps
        steps = torch.arange(n_steps, device=device).view(-1, n_envs)
        steps = F.pad(steps, (0, 0, 0, -len(steps) % length), value=n_steps)
        sequences = steps.unflatten(0, (-1, length)).mT.flatten(0, 1)
        chosen = shuffled(len(sequences), s.per_rank_batch_size // length, s.update_epochs, device)
        return F.pad(sequences, (0, 0, 0, 1), value=n_steps)[chosen].mT.flatten(1)

    def minibatch_features(self, steps: Tensors) -> Tensor:
        is_first = steps["is_first"].unflatten(0, (self.settings.per_rank_sequence_length, -1))
        return self.unroll_gru(self.encoder(steps), steps["memory"][: is_first.shape[1]], is_first)
