"""Dreamer: Hafner et al., "Dream to Control: Learning Behaviors by Latent Imagination", 2020."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from framework.agent import Tensors
from framework.config.checks import Fraction, NonNegative, Positive
from framework.ranks import Ranks

from ..adam import Adam
from ..layers import move_towards
from .agent import Dreamer
from .behaviour import Behaviour, Dream
from .latents import Gaussian, Latents
from .layers import mlp
from .scalars import UnitGaussian


class EarlyDreamer(Dreamer):
    """The first two predict numbers as Gaussians, and give each part its own Adam rate."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Dreamer.Settings):
        reward_scale: Positive
        actor_lr: Positive
        critic_lr: Positive
        max_grad_norm: Positive | None

    settings: Settings

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return super().update(batch | {"rewards": self.settings.reward_scale * batch["rewards"]})

    def make_head(self, layers: int) -> nn.Module:
        return mlp(self.feature_size, self.settings.hidden_size, layers, 1).append(UnitGaussian())

    def make_optimizer(self) -> Adam:
        s, self.max_grad_norm = self.settings, self.settings.max_grad_norm
        return Adam(self.parameter_groups(s.actor_lr, s.critic_lr), s.lr, eps=1e-5)


class BehaviourV1(Behaviour):
    """The actor climbs the gradient of the imagined returns, back through the dynamics."""

    settings: "DreamerV1.Settings"
    through_dynamics = True

    def gaussian(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        offset = math.log(math.expm1(self.settings.initial_std))  # the inverse of softplus
        return 5 * (mean / 5).tanh(), F.softplus(spread + offset) + 1e-4

    def bound(self, values: Tensor) -> Tensor:
        return values.tanh()

    def act(self, features: Tensor, explore: bool) -> Tensor:
        """Nothing keeps this actor random, so it explores by added noise."""
        s, policy, n = self.settings, self.policy(features), self.n_continuous
        if explore and policy.log_probs is not None:
            uniform = self.choices.log_probs(torch.zeros_like(policy.log_probs).flatten(-2))
            assert uniform is not None
            policy.log_probs = policy.log_probs.exp().lerp(uniform.exp(), s.epsilon).log()
        values, choices = policy.sample(explore).tensor_split([n], -1)
        noise = s.action_noise * torch.randn_like(values) if explore else 0
        return torch.cat([self.bound(values) + noise, choices], -1)

    def losses(
        self, dream: Dream, returns: Tensor, counted: Tensor, ranks: Ranks
    ) -> tuple[Tensors, Tensors]:
        return {"policy": -returns, "value": dream.value_loss(returns)}, {}

    def follow_critic(self, updates: int) -> None:
        """The copy only lets the actor's gradient pass through the critic without training it."""
        move_towards(self.slow_critic, self.critic, 1.0)


class DreamerV1(EarlyDreamer):
    @dataclass(frozen=True, kw_only=True)
    class Settings(EarlyDreamer.Settings):
        """Explained in `configs/algo/dreamer_v1.yaml`."""

        min_std: Positive
        initial_std: Positive
        action_noise: NonNegative
        epsilon: Fraction

    settings: Settings

    def make_latents(self) -> Latents:
        return Gaussian(self.settings.latents, self.settings.min_std)

    def make_behaviour(self) -> Behaviour:
        return BehaviourV1(self)
