"""PPO: Schulman et al., "Proximal Policy Optimization Algorithms", 2017."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.optimizer import ParamsT

from framework.agent import Tensors
from framework.config.checks import Count, Positive, Repeats
from framework.config.schedule import Schedule, ScheduledPositive
from framework.device.compiling import compilable
from framework.device.graphs import capturable
from framework.errors import ConfigError
from framework.spaces import Spaces

from .actor_critic import ActorCritic, take
from .base import for_each_row, logged, with_extra
from .nets.adam import Adam
from .nets.optimizers import Optimizer

_LOWEST_RATE, _HIGHEST_RATE, _RATE_FACTOR = 1e-5, 1e-2, 1.5
_MOST_TO_SORT = 2**14  # steps; beyond it, shuffling by sorting would show in a CPU's time
_KL_OF_ROUNDING = 1e-10  # before an update's first step, the KL says nothing about the rate


def clipped_objective(log_ratio: Tensor, advantages: Tensor, clip: Tensor) -> Tensor:
    """min(r A, clip(r, 1 - ε, 1 + ε) A): a change of the policy gains at most ε |A|."""
    gain = log_ratio.expm1() * advantages
    return advantages + gain.clamp(max=clip * advantages.abs())


def value_error(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """The squared error; with `clip`, moving further than that from `old` earns nothing."""
    error = F.mse_loss(values, returns, reduction="none")
    if clip is None:
        return error
    return torch.maximum(error, (old + (values - old).clamp(-clip, clip) - returns).square())


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """Lower if `kl` is over twice the desired one, and higher if it is under half."""
    lower = (rate / _RATE_FACTOR).clamp(min=_LOWEST_RATE)
    higher = (rate * _RATE_FACTOR).clamp(max=_HIGHEST_RATE)
    is_small = (kl > _KL_OF_ROUNDING) & (kl < desired_kl / 2)
    return lower.where(kl > 2 * desired_kl, higher.where(is_small, rate))


def shuffled(n_items: int, batch_size: int, epochs: int, device: torch.device) -> Tensor:
    """Indices `[minibatches, size]`. All have one size, with `n_items` as evenly spread padding."""
    count = math.ceil(n_items / batch_size)
    size = math.ceil(n_items / count)
    if device.type == "cpu" and n_items > _MOST_TO_SORT:
        order = torch.stack([torch.randperm(n_items) for _ in range(epochs)])
    else:
        order = torch.rand(epochs, n_items, device=device).argsort()
    order = F.pad(order, (0, size * count - n_items), value=n_items)
    return order.view(-1, size, count).mT.reshape(-1, size)


class PPO(ActorCritic):
    """Proximal policy optimization with the clipped objective."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(ActorCritic.Settings):
        """Explained in `configs/algo/ppo.yaml`."""

        update_epochs: Repeats
        per_rank_batch_size: Count
        clip_coef: ScheduledPositive
        clip_value: Positive | None
        target_kl: Positive | None
        anneal_clip_coef: bool
        anneal_ent_coef: bool
        desired_kl: Positive | None = None

        def __post_init__(self) -> None:
            if self.desired_kl is not None and isinstance(self.lr, Schedule):
                raise ConfigError(
                    "'algo.desired_kl' and a schedule would both set the learning rate. "
                    "Give algo.lr a number, or set algo.desired_kl=null."
                )
            if self.desired_kl is not None and self.anneal_lr:
                raise ConfigError(
                    "'algo.desired_kl' and algo.anneal_lr would both set the learning rate. "
                    "Set algo.anneal_lr=False, or algo.desired_kl=null."
                )

    settings: Settings
    allows_graphs = True
    _extra_names: tuple[str, ...] = ()  # of the user's losses, which are the last of the terms

    def __init__(self, settings: Settings, spaces: Spaces, feature_size: int | None = None) -> None:
        super().__init__(settings, spaces, feature_size)
        self.optimizer = self._optimizer_for(self.parameters(), settings.lr)
        self.adapts_rate = settings.desired_kl is not None

    def new_optimizer(self, parameters: ParamsT, lr: float) -> torch.optim.Optimizer:
        return Adam(parameters, lr, eps=1e-5)

    def improve(self, steps: Tensors) -> Tensors:
        s = self.settings
        # As tensors, since the compiler and graphs would take each number for a constant.
        clip = steps["_mask"].new_full((), self.annealed(s.clip_coef, s.anneal_clip_coef))
        ent_coef = clip.new_full((), self.annealed(s.ent_coef, s.anneal_ent_coef))
        history = []
        for minibatch in self.minibatches(steps):
            if s.target_kl is not None:
                terms, divergence = self.terms_and_divergence(minibatch, clip, ent_coef)
                if divergence > s.target_kl:
                    history.append(terms)
                    break
            history.append(self.gradient_step(minibatch, clip, ent_coef))
        metrics = self._metrics_of(torch.stack(history, 1), clip)
        return metrics | {"policy/lr": self.device_rate().clone()} if self.adapts_rate else metrics

    @capturable
    def gradient_step(self, minibatch: Tensors, clip: Tensor, ent_coef: Tensor) -> Tensor:
        """Takes one optimizer step on a minibatch, and returns the terms of its loss."""
        loss, terms = self.loss(minibatch, clip, ent_coef)
        if desired_kl := self.settings.desired_kl:
            rate = self.device_rate()
            rate.copy_(adapted_rate(rate, self.divergence(terms, clip), desired_kl))
        self.optimize(self.optimizer, loss, self.settings.max_grad_norm)
        return terms

    def device_rate(self) -> Tensor:
        """The learning rate that `desired_kl` adapts. The optimizer saves it."""
        if not isinstance(self.optimizer, Optimizer):
            raise ConfigError(
                f"'algo.desired_kl' cannot adapt the rate of {type(self).__name__}'s optimizer. "
                "Use framework.algos.nets.adam.Adam, which keeps its rate on the device."
            )
        return self.optimizer.device_rate()

    @capturable
    @torch.no_grad()
    def terms_and_divergence(
        self, minibatch: Tensors, clip: Tensor, ent_coef: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Evaluates a minibatch without training on it, for early stopping by `target_kl`."""
        _, terms = self.loss(minibatch, clip, ent_coef)
        return terms, self.divergence(terms, clip)

    def minibatches(self, steps: Tensors) -> Iterator[Tensors]:
        """Yields the shuffled minibatches of all epochs, each with its advantages."""
        n_steps = len(steps["_mask"])
        order = self.order(n_steps, steps["_mask"].device)
        indices = order % n_steps
        small = {key: column[indices] for key, column in steps.items() if key.startswith("_")}
        small["_mask"] *= order < n_steps
        small = self.with_advantages(small)
        large = {key: column for key, column in steps.items() if key not in small}
        for chosen, *columns in zip(indices, *small.values(), strict=True):
            yield take(large, chosen) | dict(zip(small, columns, strict=True))

    def order(self, n_steps: int, device: torch.device) -> Tensor:
        """The indices of each minibatch's steps, in the form that `shuffled` returns."""
        s = self.settings
        return shuffled(n_steps, s.per_rank_batch_size, s.update_epochs, device)

    def minibatch_features(self, steps: Tensors) -> Tensor:
        return self.encoder(steps)

    @compilable
    def loss(self, steps: Tensors, clip: Tensor, ent_coef: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its terms: five of `[batch]`, the KL if it is used, and a user's own."""
        s, features = self.settings, self.minibatch_features(steps)
        policy, values = self._for_rows(features, steps)
        # An episode's last row holds no real action, and its ratio could overflow.
        log_ratio = (policy.log_prob(steps["actions"]) - steps["_log_probs"]) * steps["_mask"]
        objective = clipped_objective(log_ratio, steps["_advantages"], clip)
        error = value_error(values, steps["_values"], steps["_returns"], s.clip_value)
        entropy = policy.entropy()
        extra = for_each_row(self.extra_losses(steps, features), features)
        if extra:
            self._extra_names = tuple(extra)
        value_loss = self.scheduled_tensor(s.vf_coef) * error
        losses = value_loss - (objective + ent_coef * entropy if s.ent_coef else objective)
        with torch.no_grad():
            kl = [policy.kl_from(steps)] if self.adapts_rate else []
            ours = steps["_weights"], objective, error, entropy, log_ratio, *kl
            terms = torch.stack([*ours, *extra.values()])
        return (steps["_weights"] * sum(extra.values(), losses)).sum(), terms

    def divergence(self, terms: Tensor, clip: Tensor) -> Tensor:
        """The KL divergence from the old policy, averaged over ranks so that they act alike."""
        return self.ranks.join(self._metrics_of(terms, clip)["policy/kl"][None]).mean()

    def _metrics_of(self, terms: Tensor, clip: Tensor) -> Tensors:
        weights, objective, error, entropy, log_ratio, *more = terms
        drift = log_ratio.expm1()
        extra = dict(zip(reversed(self._extra_names), reversed(more), strict=False))
        each = {
            "loss/policy": -objective,
            "loss/value": error,
            "policy/entropy": entropy,
            "policy/kl": more[0] if len(more) > len(extra) else drift - log_ratio,
            "policy/clipped": drift.abs() > clip,
        }
        each = with_extra(each, logged(extra))
        return {key: (weights * values).sum(-1).mean() for key, values in each.items()}
