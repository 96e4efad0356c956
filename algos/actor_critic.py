"""The base class of A2C and PPO: an actor, a critic, and the returns along a rollout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from framework.agent import Rollouts, Tensors
from framework.config.checks import Count, Fraction, Positive, Width
from framework.config.schedule import Schedule, ScheduledNonNegative, peak
from framework.config.targets import Factory
from framework.device.graphs import capturable
from framework.spaces import Spaces

from .base import BuiltInAgent
from .nets import piecewise
from .nets.distributions import ActionDistribution, Choices
from .nets.encoders import Encoder, Network, Shape, unchanged
from .nets.kernels import has_rows
from .nets.layers import Activation, Ensemble, init_orthogonal
from .nets.normalization import Normalizer, RewardScaler
from .nets.numpy_actor import NumpyActor
from .nets.own_encoder import OwnEncoder, as_when_acting, share_buffers
from .nets.returns import replayed_returns

_LARGE_BATCH = 512  # rows, from which acting is mostly arithmetic, and half of that the critic's
_HUGE_BATCH = 2**15  # rows, from which hidden layers outgrow the cache, and dwarf the rollout
_PIECE = 4096


def standardize(values: Tensor, weights: Tensor) -> Tensor:
    """Gives `values` a mean of 0 and a deviation of 1 along the last axis; `weights` sum to 1."""
    centred = values - (weights * values).sum(-1, keepdim=True)
    return centred / ((weights * centred.square()).sum(-1, keepdim=True).sqrt() + 1e-8)


def take(rows: Tensors, indices: Tensor) -> Tensors:
    return {key: column.index_select(0, indices) for key, column in rows.items()}


def _normalized(size: int) -> Network:
    return Normalizer(size), size


class ActorCritic(BuiltInAgent):
    """An on-policy actor-critic agent. A subclass makes `optimizer`, and defines `improve`."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(BuiltInAgent.Settings):
        rollout_steps: Count
        gamma: Fraction
        gae_lambda: Fraction
        vf_coef: ScheduledNonNegative
        ent_coef: ScheduledNonNegative
        normalize_advantages: bool
        normalize_observations: bool
        normalize_rewards: bool
        hidden_sizes: list[Width]
        activation: Activation
        max_grad_norm: Positive | None
        anneal_lr: bool

    settings: Settings
    optimizer: torch.optim.Optimizer
    #: Whether `improve` sets the learning rate, from how far the policy has left the rollout's.
    adapts_rate = False
    fixed_settings = ("activation", "normalize_observations", "normalize_rewards")
    renamed_methods: ClassVar = {"judge": "policy_and_values", "weigh": "with_advantages"}

    def __init__(self, settings: Settings, spaces: Spaces, feature_size: int | None = None) -> None:
        """`feature_size` is that of the networks' input, if it is not the encoder's output."""
        super().__init__(settings, spaces)
        s, n_continuous = settings, spaces.actions.n_continuous
        self.learns_from = Rollouts(s.rollout_steps)
        self.encoder = self._make_encoder(spaces.observations)
        self.choices = Choices(spaces.actions)
        # The actor and the critic share no weights, but each layer of both is one product.
        sizes = [*s.hidden_sizes, n_continuous + self.choices.n_logits]
        self.networks = Ensemble(2, [feature_size or self.encoder.size, *sizes], s.activation)
        self.log_std = nn.Parameter(torch.zeros(n_continuous)) if n_continuous else None
        self.reward_scaler = RewardScaler() if s.normalize_rewards else None
        for part in self.children():
            if not isinstance(part, OwnEncoder):  # whose weights may be pretrained
                init_orthogonal(part)
        to_actions, to_values = self.networks.layers[-1].get_parameter("weight").detach()
        nn.init.orthogonal_(to_actions, 0.01)
        nn.init.orthogonal_(to_values[:1])  # the critic's other outputs are never read
        # A user's subclass may have changed the policy, which a shortcut would not follow.
        self._is_built_in = type(self).__module__.startswith(f"{__package__}.")
        self._numpy_actor: NumpyActor | None = None
        self._is_plain_tanh = self._is_built_in and s.activation == "tanh"
        if self._is_plain_tanh:
            self._numpy_actor = NumpyActor(self.networks, n_continuous, self.choices)

    def _make_encoder(self, shapes: Mapping[str, Shape]) -> Encoder:
        s = self.settings
        vector_network = _normalized if s.normalize_observations else unchanged
        if isinstance(s.encoder, Factory):
            return OwnEncoder(s.encoder, shapes, vector_network)
        return Encoder(shapes, vector_network)

    def policy_and_values(self, features: Tensor) -> tuple[ActionDistribution, Tensor]:
        """The policy, and the values `[batch]`."""
        if self._is_plain_tanh and piecewise.is_worthwhile(features):
            outputs = piecewise.run_in_pieces(self.networks, features)
        elif has_rows(features, _HUGE_BATCH):
            # The last piece takes the remainder: a few rows alone would be rounded differently.
            pieces = features.tensor_split([*range(_PIECE, len(features) - _PIECE + 1, _PIECE)])
            outputs = torch.cat([self.networks(piece).mT for piece in pieces], 2).mT
        else:
            outputs = self.networks(features)
        actor, critic = outputs.float().unbind()
        return self._distribution(actor), critic[:, 0]

    def _distribution(self, actor: Tensor) -> ActionDistribution:
        n = self.spaces.actions.n_continuous
        mean, logits = actor.tensor_split([n], 1) if n else (None, actor)
        return ActionDistribution(mean, self.log_std, self.choices.log_probs(logits))

    @capturable
    def act(
        self, observation: Tensors, state: Tensors, explore: bool
    ) -> tuple[Tensor, Tensors, Tensors]:
        action, extras = self.choose(self.encoder(observation), explore)
        return action, state, extras

    def choose(self, features: Tensor, explore: bool) -> tuple[Tensor, Tensors]:
        """The actions for these features, and the extra columns to store with them."""
        numpy_actor = self._numpy_actor
        if explore and not self.rows_lag and numpy_actor and numpy_actor.supports(features):
            return numpy_actor.sample(features, self.log_std), {}
        if self._is_built_in and has_rows(features, _LARGE_BATCH):
            policy = self._distribution(self.networks.first(features).float())
        else:
            policy, _ = self.policy_and_values(features)
        action = policy.sample(explore)
        # Without lag, the update has the policy that acted, and computes log-probabilities in bulk.
        return action, {"log_probs": policy.log_prob(action)} if self.rows_lag else {}

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        s = self.settings
        with as_when_acting(self.encoder):
            steps = self.prepare(batch)
        if not self.adapts_rate:
            anneals = s.anneal_lr and not isinstance(s.lr, Schedule)
            self.optimizer.param_groups[0]["lr"] = self.annealed(peak(s.lr), anneals)
        with self._following(s.lr, self.optimizer):
            metrics = self.improve(steps)
        share_buffers(self.encoder, self.ranks)
        # Last, so that the update normalized the observations as acting did.
        if isinstance(self.encoder.vectors, Normalizer):
            # A member's newest row, the one before its padding, is counted in the next rollout.
            mask = self.ranks.join(batch["_mask"][1:].flatten()) if "_mask" in batch else None
            self.encoder.vectors.observe(self.ranks.join(self.encoder.join_vectors(steps)), mask)
        return metrics, {}

    def improve(self, steps: Tensors) -> Tensors:
        """Train on what `prepare` returned, and return the metrics."""
        raise NotImplementedError

    @capturable
    @torch.no_grad()
    def prepare(self, rollout: Tensors) -> Tensors:
        """Flattens a rollout to `[steps * n_envs, ...]`, with its returns, values and log-probs.

        The added keys begin with an underscore, as no observation's does.
        """
        s, rewards = self.settings, rollout["rewards"]
        rows = {key: rollout[key].flatten(0, 1) for key in (*self.spaces.observations, "actions")}
        policy, rows["_values"] = self.policy_and_values(self.rollout_features(rollout))
        values = rows["_values"].view(rewards.shape[:2])
        if self.rows_lag:
            rows["_log_probs"] = rollout["log_probs"].flatten()
        else:
            rows["_log_probs"] = policy.log_prob(rows["actions"])
        if self.adapts_rate:
            rows |= policy.as_columns()
        if self.reward_scaler is not None:
            is_first = self.ranks.join(rollout["is_first"], 1)
            is_real = self.ranks.join(rollout["_mask"], 1) if "_mask" in rollout else None
            self.reward_scaler.observe(self.ranks.join(rewards, 1), is_first, s.gamma, is_real)
            rewards = self.reward_scaler(rewards)
        returns, mask = replayed_returns(rollout, rewards[..., 0], values, s.gamma, s.gae_lambda)
        steps = {key: column[: returns.numel()] for key, column in rows.items()}
        return steps | {"_returns": returns.flatten(), "_mask": mask.flatten().float()}

    def rollout_features(self, rollout: Tensors) -> Tensor:
        """Encodes a rollout as `[rows, size]`, in pieces, as its images may not fit at once."""
        rows = {key: rollout[key].flatten(0, 1) for key in self.spaces.observations}
        if not list(self.encoder.parameters()):  # only vectors, and no layers to fill the memory
            return self.encoder(rows)
        indices = torch.arange(rollout["rewards"].numel(), device=rollout["rewards"].device)
        return torch.cat([self.encoder(take(rows, piece)) for piece in indices.split(512)])

    def with_advantages(self, steps: Tensors) -> Tensors:
        """Adds `_advantages`, and the `_weights` of a masked mean along the last axis."""
        weights = steps["_mask"] / steps["_mask"].sum(-1, keepdim=True).clamp(min=1)
        advantages = steps["_returns"] - steps["_values"]  # GAE
        if self.settings.normalize_advantages:
            advantages = standardize(advantages, weights)
        return steps | {"_weights": weights, "_advantages": advantages}
