"""SAC: Haarnoja et al., "Soft Actor-Critic Algorithms and Applications", 2018.

With other settings it is DroQ: Hiraoka et al., "Dropout Q-Functions for Doubly Efficient
Reinforcement Learning", 2022.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor, nn

from framework.agent import Tensors, Transitions
from framework.config.checks import (
    BatchSize,
    Count,
    Fraction,
    Natural,
    Positive,
    Repeats,
    Rule,
    Width,
)
from framework.config.schedule import Schedule
from framework.config.targets import Factory
from framework.device.compiling import compilable
from framework.device.graphs import capturable
from framework.errors import ConfigError
from framework.spaces import Spaces

from .base import BuiltInAgent, for_each_row, logged, with_extra
from .nets.distributions import normal_log_prob
from .nets.encoders import Encoder, Network, Shape, bounded_cnn
from .nets.layers import Activation, Ensemble, move_towards
from .nets.own_encoder import OwnEncoder, share_buffers

Pooling = Literal["min", "mean"]


def squashed_normal(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action `tanh(mean + std * noise)`, and its log-density."""
    raw = mean.addcmul(log_std.exp(), noise)
    # The slope of tanh is 1 / cosh², and it scales the density as a deviation does.
    log_cosh = raw.logaddexp(-raw) - math.log(2)
    return raw.tanh(), normal_log_prob(noise, log_std.sub(log_cosh, alpha=2))


def soft_value(q_values: Tensor, log_prob: Tensor, alpha: Tensor, of: Pooling = "min") -> Tensor:
    """The soft value Q - alpha log π, with the lowest or the mean of Q `[critics, batch]`."""
    return (q_values.amin(0) if of == "min" else q_values.mean(0)) - alpha * log_prob


def _means(losses: Tensors, batch: Tensors, features: Tensor) -> Tensors:
    weights = batch.get("_weights", 1)
    return {name: (weights * loss).mean() for name, loss in for_each_row(losses, features).items()}


class Critic(nn.Module):
    """The Q-functions and the encoders, which only their loss trains.

    The actor reads the features of `encoder`, and not those of `privileged`: `env.critic_keys`.
    """

    def __init__(
        self,
        s: "SAC.Settings",
        encoder: Encoder,
        action_size: int,
        privileged: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.privileged = encoder, privileged
        inputs = encoder.size + (privileged.size if privileged else 0) + action_size
        sizes = [inputs, *s.hidden_sizes, 1]
        self.q = Ensemble(s.n_critics, sizes, s.activation, s.critic_dropout, s.critic_layer_norm)

    def encode(self, batch: Tensors, prefix: str = "") -> Tensor:
        """The actor's features, and after them the privileged ones."""
        features = self.encoder(batch, prefix)
        if self.privileged:
            return torch.cat([features, self.privileged(batch, prefix)], -1)
        return features

    def for_actor(self, features: Tensor) -> Tensor:
        return features[:, : self.encoder.size] if self.privileged else features

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.q(torch.cat([features, actions], -1)).squeeze(-1).float()


class SAC(BuiltInAgent):
    """Soft actor-critic with a learned temperature, `alpha`."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(BuiltInAgent.Settings):
        """Explained in `configs/algo/sac.yaml`."""

        replay_ratio: Positive
        learning_starts: Natural
        per_rank_batch_size: BatchSize
        gamma: Fraction
        n_step: Repeats
        tau: Fraction
        n_critics: Repeats
        critic_dropout: Annotated[Fraction, Rule("less than 1", lambda rate: rate < 1)]
        critic_layer_norm: bool
        actor_every: Count
        actor_value: Pooling
        initial_alpha: Positive
        target_entropy: float | Schedule | None
        hidden_sizes: list[Width]
        activation: Activation

    settings: Settings
    fixed_settings = ("activation",)
    allows_graphs = takes_critic_keys = True
    renamed_methods: ClassVar = {"follow_critic": "update_target"}

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        s, actions = settings, spaces.actions
        if actions.categories or not actions.bounded:
            raise ConfigError(
                f"SAC needs a Box of actions with finite bounds, not {spaces.action_space}. "
                "Use exp=ppo or exp=dreamer_v3, which take any."
            )
        self.learns_from = Transitions(
            batch_size=s.per_rank_batch_size,
            replay_ratio=s.replay_ratio,
            learning_starts=s.learning_starts,
            random_start=True,
            n_step=s.n_step,
            gamma=s.gamma,
        )
        encoder = self._make_encoder(spaces.observations)
        hidden = spaces.critic_observations
        privileged = Encoder(hidden, image_network=self.image_network) if hidden else None
        self.critic = Critic(s, encoder, actions.size, privileged)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        sizes = [encoder.size, *s.hidden_sizes, 2 * actions.size]
        self.actor = Ensemble(1, sizes, s.activation)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(s.initial_alpha)))
        self.target_entropy = -actions.size if s.target_entropy is None else s.target_entropy
        self.critic_optimizer = self._optimizer_for(self.critic.parameters(), s.lr)
        self.actor_optimizer = self._optimizer_for([*self.actor.parameters(), self.log_alpha], s.lr)

    def _make_encoder(self, shapes: Mapping[str, Shape]) -> Encoder:
        if isinstance(self.settings.encoder, Factory):
            return OwnEncoder(self.settings.encoder, shapes)
        return Encoder(shapes, image_network=self.image_network)

    def image_network(self, shape: Shape) -> Network:
        return bounded_cnn(shape)

    def policy(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A sampled action in [-1, 1], which stands for the space's bounds, and its log-density."""
        mean, log_std = self.gaussian(features)
        return squashed_normal(mean, log_std, torch.randn_like(mean))

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(features).squeeze(0).float().chunk(2, -1)
        return mean, log_std.clamp(-20, 2)

    @capturable
    def act(
        self, observation: Tensors, state: Tensors, explore: bool
    ) -> tuple[Tensor, Tensors, Tensors]:
        mean, log_std = self.gaussian(self.critic.encoder(observation))
        raw = mean.addcmul(log_std.exp(), torch.randn_like(mean)) if explore else mean
        return raw.tanh(), state, {}

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        updates = self.critic_optimizer.param_groups[0]["steps"]
        with self._following(self.settings.lr, self.critic_optimizer, self.actor_optimizer):
            results = self.learn(batch, updates % self.settings.actor_every == 0)
        share_buffers(self.critic.encoder, self.ranks, self.target.encoder)
        return results

    @capturable
    def learn(self, batch: Tensors, with_actor: bool) -> tuple[Tensors, Tensors]:
        alpha, features = self.log_alpha.detach().exp(), self.critic.encode(batch)
        critic_loss, q_value, errors = self.critic_loss(batch, features, alpha)
        shared = self.critic.for_actor(features)
        extra = _means(self.extra_losses(batch, shared), batch, shared)
        self.optimize(self.critic_optimizer, sum(extra.values(), critic_loss))
        metrics = {"loss/critic": critic_loss, "value/q": q_value}
        if with_actor:
            actor_loss, entropy = self.actor_loss(features.detach(), alpha)
            alpha_loss = self.log_alpha * (entropy - self.scheduled_tensor(self.target_entropy))
            of_actor = _means(self.extra_actor_losses(batch, shared.detach()), batch, shared)
            self.optimize(self.actor_optimizer, sum(of_actor.values(), actor_loss + alpha_loss))
            metrics |= {"loss/actor": actor_loss, "policy/entropy": entropy, "policy/alpha": alpha}
            extra = with_extra(extra, of_actor)
        self.update_target()
        # The floor keeps a row that happens to fit from never being drawn again.
        return with_extra(metrics, logged(extra)), {"_priorities": errors + 1e-6}

    def extra_actor_losses(self, batch: Tensors, features: Tensor) -> Tensors:
        """Terms for the actor's loss. Those of `extra_losses` train the critics and the encoder."""
        return {}

    def update_target(self) -> None:
        move_towards(self.target, self.critic, self.settings.tau)

    @compilable
    def critic_loss(
        self, batch: Tensors, features: Tensor, alpha: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the mean Q-value, and each transition's absolute error."""
        target = self.q_target(batch, alpha)
        q_values = self.critic(features, batch["actions"])
        errors = q_values - target
        loss = 0.5 * (batch.get("_weights", 1) * errors.square()).mean(1).sum()
        return loss, q_values.detach().mean(), errors.detach().abs().mean(0)

    @torch.no_grad()
    def q_target(self, batch: Tensors, alpha: Tensor) -> Tensor:
        action, log_prob = self.policy(self.critic.encoder(batch, "next_"))
        q_values = self.target(self.target.encode(batch, "next_"), action)
        value = soft_value(q_values, log_prob, alpha)
        return batch["rewards"][:, 0] + batch["_discounts"][:, 0] * value

    @compilable
    def actor_loss(self, features: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the policy's entropy."""
        action, log_prob = self.policy(self.critic.for_actor(features))
        value = soft_value(
            self.critic(features, action), log_prob, alpha, self.settings.actor_value
        )
        return -value.mean(), -log_prob.detach().mean()
