"""PPO: Schulman et al., "Proximal Policy Optimization Algorithms", 2017."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from framework.agent import Agent, Rollouts, Tensors
from framework.config.checks import Count, Fraction, NonNegative, Positive
from framework.spaces import Spaces

from .distributions import ActionDistribution, Choices
from .encoders import Encoder, unchanged
from .layers import Activation, init_orthogonal, mlp
from .normalization import Normalizer, RewardScaler
from .returns import masked_mean, replayed_returns


def clipped_objective(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_error(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """The squared error; with `clip`, moving further than that from `old` earns nothing."""
    error = (values - returns).square()
    if clip is None:
        return error
    return torch.maximum(error, (old + (values - old).clamp(-clip, clip) - returns).square())


def standardize(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - masked_mean(values, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)


class PPO(Agent):
    @dataclass(frozen=True, kw_only=True)
    class Settings(Agent.Settings):
        """Explained in `configs/algo/ppo.yaml`."""

        rollout_steps: Count
        update_epochs: Count
        per_rank_batch_size: Count
        gamma: Fraction
        gae_lambda: Fraction
        clip_coef: Positive
        clip_value: Positive | None
        vf_coef: NonNegative
        ent_coef: NonNegative
        target_kl: Positive | None
        normalize_advantages: bool
        normalize_observations: bool
        normalize_rewards: bool
        hidden_sizes: list[Count]
        activation: Activation
        lr: Positive
        max_grad_norm: Positive | None
        anneal_lr: bool
        anneal_clip_coef: bool
        anneal_ent_coef: bool

    settings: Settings
    fixed_settings = ("activation", "normalize_observations", "normalize_rewards")

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        s, n_continuous = settings, spaces.actions.n_continuous
        self.learns_from = Rollouts(s.rollout_steps)
        self.encoder = Encoder(
            spaces.observations,
            (lambda size: (Normalizer(size), size)) if s.normalize_observations else unchanged,
        )
        self.choices = Choices(spaces.actions)
        trunk = [self.encoder.size, *s.hidden_sizes]
        self.actor = mlp([*trunk, n_continuous + self.choices.n_logits], s.activation)
        self.critic = mlp([*trunk, 1], s.activation)
        self.log_std = nn.Parameter(torch.zeros(n_continuous)) if n_continuous else None
        self.reward_scaler = RewardScaler() if s.normalize_rewards else None
        init_orthogonal(self.encoder)
        init_orthogonal(self.actor, last_gain=0.01)
        init_orthogonal(self.critic, last_gain=1.0)
        self.optimizer = torch.optim.Adam(self.parameters(), s.lr, eps=1e-5, fused=True)

    def policy(self, features: Tensor) -> ActionDistribution:
        outputs, n = self.actor(features).float(), self.spaces.actions.n_continuous
        if n == 0:
            return ActionDistribution(None, None, self.choices.log_probs(outputs))
        log_probs = self.choices.log_probs(outputs[..., n:])
        return ActionDistribution(outputs[..., :n], self.log_std, log_probs)

    def act(
        self, observation: Tensors, state: Tensors, explore: bool
    ) -> tuple[Tensor, Tensors, Tensors]:
        return self.policy(self.encoder(observation)).sample(explore), state, {}

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        s, steps = self.settings, self.prepare(batch)
        self.optimizer.param_groups[0]["lr"] = self.annealed(s.lr, s.anneal_lr)
        history = []
        for minibatch in self.minibatches(steps):
            loss, metrics = self.loss(minibatch)
            history.append(torch.stack(list(metrics.values())).detach())
            if s.target_kl is not None and metrics["policy/kl"] > s.target_kl:
                break
            self.optimize(self.optimizer, loss, s.max_grad_norm)
        # Only now, so that the steps were judged with the statistics that they were taken with.
        if isinstance(self.encoder.vectors, Normalizer):
            self.encoder.vectors.observe(self.encoder.join_vectors(steps))
        return dict(zip(metrics, torch.stack(history).mean(0), strict=True)), {}

    @torch.no_grad()
    def prepare(self, rollout: Tensors) -> Tensors:
        """The steps `[steps * n_envs, ...]`, with all that the old policy made of them.

        The added keys begin with an underscore, as no observation's does.
        """
        s, rewards = self.settings, rollout["rewards"]
        rows = {key: rollout[key].flatten(0, 1) for key in (*self.spaces.observations, "actions")}
        # In pieces, as a whole rollout of images may not fit through the encoder.
        pieces = torch.arange(len(rows["actions"])).split(max(s.per_rank_batch_size, 512))
        features = torch.cat([self.encoder(_take(rows, piece)) for piece in pieces])
        values = self.critic(features).float().view(rewards.shape[:2])
        rows["_log_probs"] = self.policy(features).log_prob(rows["actions"])
        rows["_values"] = values.flatten()
        if self.reward_scaler is not None:
            rewards = self.reward_scaler(rewards, rollout["is_first"], s.gamma)
        # GAE is the λ-return less the value.
        returns, mask = replayed_returns(rollout, rewards[..., 0], values, s.gamma, s.gae_lambda)
        steps = {key: column[: returns.numel()] for key, column in rows.items()}
        return steps | {"_returns": returns.flatten(), "_mask": mask.flatten().float()}

    def minibatches(self, steps: Tensors) -> Iterator[Tensors]:
        n_steps = len(steps["_mask"])
        n_minibatches = math.ceil(n_steps / self.settings.per_rank_batch_size)
        for _ in range(self.settings.update_epochs):
            for indices in torch.randperm(n_steps).tensor_split(n_minibatches):
                yield _take(steps, indices)

    def loss(self, steps: Tensors) -> tuple[Tensor, Tensors]:
        s, mask, features = self.settings, steps["_mask"], self.encoder(steps)
        policy, values = self.policy(features), self.critic(features)[:, 0].float()
        # An episode's last row holds no real action, and its ratio could overflow.
        log_ratio = (policy.log_prob(steps["actions"]) - steps["_log_probs"]) * mask
        advantages = steps["_returns"] - steps["_values"]
        if s.normalize_advantages:
            advantages = standardize(advantages, mask)
        clip = self.annealed(s.clip_coef, s.anneal_clip_coef)
        drift = log_ratio.detach().expm1()
        terms = {
            "loss/policy": -clipped_objective(log_ratio, advantages, clip),
            "loss/value": value_error(values, steps["_values"], steps["_returns"], s.clip_value),
            "policy/entropy": policy.entropy(),
            "policy/kl": drift - log_ratio.detach(),
            "policy/clipped": drift.abs() > clip,
        }
        means = {key: masked_mean(term, mask) for key, term in terms.items()}
        bonus = self.annealed(s.ent_coef, s.anneal_ent_coef) * means["policy/entropy"]
        return means["loss/policy"] + s.vf_coef * means["loss/value"] - bonus, means


def _take(rows: Tensors, indices: Tensor) -> Tensors:
    return {key: column[indices] for key, column in rows.items()}
