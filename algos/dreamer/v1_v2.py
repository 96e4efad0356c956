"""The base class of DreamerV1 and DreamerV2."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from framework.agent import Tensors
from framework.config.checks import Positive
from framework.config.schedule import ScheduledPositive
from framework.spaces import Spaces

from ..nets.adam import Adam
from .agent import Dreamer
from .heads import UnitGaussian
from .layers import mlp


class DreamerV1V2Base(Dreamer):
    """A Dreamer with Gaussian heads, and an Adam rate each for its model, actor and critic."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Dreamer.Settings):
        reward_scale: Positive
        actor_lr: ScheduledPositive
        critic_lr: ScheduledPositive
        max_grad_norm: Positive | None

    settings: Settings

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.max_grad_norm = settings.max_grad_norm

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return super().update(batch | {"rewards": self.settings.reward_scale * batch["rewards"]})

    def make_head(self, layers: int) -> nn.Module:
        return mlp(self.feature_size, self.settings.hidden_size, layers, 1).append(UnitGaussian())

    def make_optimizer(self) -> torch.optim.Optimizer:
        s = self.settings
        return self._optimizer_for(self.parameter_groups(s.actor_lr, s.critic_lr), s.lr)

    def new_optimizer(self, parameters: ParamsT, lr: float) -> torch.optim.Optimizer:
        return Adam(parameters, lr, eps=1e-5)
