"""Dreamer: Hafner et al., "Dream to Control: Learning Behaviors by Latent Imagination", 2020."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from framework.agent import Tensors
from framework.config.checks import Positive
from framework.config.schedule import ScheduledFraction, ScheduledNonNegative
from framework.distributed.ranks import Ranks

from ..nets.layers import move_towards
from .behaviour import Behaviour, Dream
from .latents import Gaussian, Latents
from .v1_v2 import DreamerV1V2Base


class BehaviourV1(Behaviour):
    """The actor climbs the gradient of the imagined returns, back through the dynamics."""

    settings: "DreamerV1.Settings"
    through_dynamics = True

    def gaussian(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        offset = math.log(math.expm1(self.settings.initial_std))  # the inverse of softplus
        return 5 * (mean / 5).tanh(), F.softplus(spread + offset) + 1e-4

    def bound(self, values: Tensor) -> Tensor:
        return values.tanh()

    def act(self, features: Tensor, explore: bool, mask: Tensor | None = None) -> Tensor:
        """Nothing keeps this actor random, so it explores by added noise."""
        s, n = self.settings, self.n_continuous
        policy = self.choices.restrict(self.policy(features), mask)
        if explore and policy.log_probs is not None:
            uniform = self.choices.log_probs(torch.zeros_like(policy.log_probs).flatten(-2))
            uniform = self.choices.restrict(replace(policy, log_probs=uniform), mask).log_probs
            assert uniform is not None
            share = self.scheduled_tensor(s.random_action_prob)
            probs = policy.log_probs.exp().lerp(uniform.exp(), share)
            policy.log_probs = probs.log()
        values, choices = policy.sample(explore).tensor_split([n], -1)
        noise = self.scheduled_tensor(s.action_noise) * torch.randn_like(values) if explore else 0
        return torch.cat([self.bound(values) + noise, choices], -1)

    def losses(
        self, dream: Dream, returns: Tensor, mask: Tensor, ranks: Ranks
    ) -> tuple[Tensors, Tensors]:
        return {"policy": -returns, "value": dream.value_loss(returns)}, {}

    def update_slow_critic(self, updates: int) -> None:
        """Keeps an exact copy, through which the actor's gradient passes without training it."""
        move_towards(self.slow_critic, self.critic, 1.0)


class DreamerV1(DreamerV1V2Base):
    """Dreamer with Gaussian latents."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(DreamerV1V2Base.Settings):
        """Explained in `configs/algo/dreamer_v1.yaml`."""

        min_std: Positive
        initial_std: Positive
        action_noise: ScheduledNonNegative
        random_action_prob: ScheduledFraction

    settings: Settings
    fixed_settings = ("latents", "min_std", "initial_std")
    allows_graphs = True

    def make_latents(self) -> Latents:
        return Gaussian(self.settings.latents, self.settings.min_std)

    def make_behaviour(self) -> Behaviour:
        return BehaviourV1(self)
