"""Distributions as plain tensor code, which costs far less a call than `torch.distributions`."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from framework.spaces.actions import Actions

from .kernels import has_rows, one_hot, pick

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_MANY_ROWS = 4096
_NEVER = -1e9  # a logit; with infinity, the entropy would be NaN


def sample_categorical(log_probs: Tensor) -> Tensor:
    """Indices `[...]` from `[..., classes]`, by the Gumbel-max trick."""
    return (log_probs - torch.empty_like(log_probs).exponential_().log_()).argmax(-1)


def normal_log_prob(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of `mean + std * noise`, summed over the last axis."""
    return (-_HALF_LOG_2PI - log_std.addcmul(noise, noise, value=0.5)).sum(-1)


@dataclass
class ActionDistribution:
    """Independent Gaussians, then categoricals. Either part is None if the space has none."""

    mean: Tensor | None  # [..., n_continuous]
    log_std: Tensor | None
    log_probs: Tensor | None  # [..., n_choices, most options]

    def sample(self, explore: bool = True) -> Tensor:
        """Actions `[..., size]`: drawn, or else the most likely."""
        parts = []
        if self.mean is not None and self.log_std is not None:
            noise = torch.randn_like(self.mean) * self.log_std.exp() if explore else 0
            parts.append(self.mean + noise)
        if self.log_probs is not None:
            chosen = sample_categorical(self.log_probs) if explore else self.log_probs.argmax(-1)
            parts.append(chosen.float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def log_prob(self, actions: Tensor) -> Tensor:
        parts = []
        if self.mean is not None and self.log_std is not None:
            noise = (actions[..., : self.mean.shape[-1]] - self.mean) / self.log_std.exp()
            parts.append(normal_log_prob(noise, self.log_std))
        if self.log_probs is not None:
            choices = actions[..., -self.log_probs.shape[-2] :, None].long()
            parts.append(pick(self.log_probs, choices).sum((-2, -1)))
        return sum(parts[1:], parts[0])

    def entropy(self) -> Tensor:
        parts = []
        if self.mean is not None and self.log_std is not None:
            parts.append((self.log_std + 0.5 + _HALF_LOG_2PI).expand_as(self.mean).sum(-1))
        if self.log_probs is not None:
            parts.append(-(self.log_probs.exp() * self.log_probs).sum((-2, -1)))
        return sum(parts[1:], parts[0])

    def as_columns(self) -> dict[str, Tensor]:
        """The parameters of each row, to keep beside it for `kl_from`."""
        columns = {} if self.log_probs is None else {"_old_log_probs": self.log_probs}
        if self.mean is not None and self.log_std is not None:
            log_std = self.log_std.clone().expand_as(self.mean)
            columns |= {"_old_mean": self.mean, "_old_log_std": log_std}
        return columns

    def kl_from(self, old: dict[str, Tensor]) -> Tensor:
        """KL(old || self), given the `as_columns` of the old distribution."""
        parts = []
        if self.mean is not None and self.log_std is not None:
            shift = (old["_old_mean"] - self.mean) / self.log_std.exp()
            spread = _excess(2 * (old["_old_log_std"] - self.log_std))
            parts.append(0.5 * (spread + shift.square()).sum(-1))
        if self.log_probs is not None:
            log_probs = old["_old_log_probs"]
            parts.append((log_probs.exp() * _excess(self.log_probs - log_probs)).sum((-2, -1)))
        return sum(parts[1:], parts[0])


def _excess(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r. In this form, a KL divergence keeps its precision near 0."""
    log_ratio = log_ratio.clamp(max=80)  # beyond it, float32 overflows
    return log_ratio.expm1() - log_ratio


class Choices(nn.Module):
    """The discrete part of an action space, each choice padded to the same number of options."""

    padding: Tensor | None
    places: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.shape = len(actions.categories), max(actions.categories, default=0)
        self.n_logits = math.prod(self.shape)
        exists = torch.arange(self.shape[1]) < torch.tensor(actions.categories)[:, None]
        padding = torch.where(exists, 0.0, _NEVER) if len(set(actions.categories)) > 1 else None
        self.register_buffer("padding", padding, persistent=False)
        # Where an action mask, which has no padding, holds each logit's option.
        self.register_buffer("places", exists.flatten().cumsum(0) - 1, persistent=False)

    def log_probs(self, logits: Tensor) -> Tensor | None:
        if not self.n_logits:
            return None
        logits, padding = logits.view(*logits.shape[:-1], *self.shape), self.padding
        logits = logits if padding is None else logits + padding
        is_many = logits.is_cpu and logits.ndim == 3 and has_rows(logits, _MANY_ROWS)
        if is_many and logits.stride(0) == 1:
            # With the rows last, as they lie in memory, a CPU does many of them in one instruction.
            return logits.movedim(0, -1).log_softmax(1).movedim(-1, 0)
        return logits.log_softmax(-1)

    def restrict(
        self, policy: ActionDistribution, mask: Tensor | None = None
    ) -> ActionDistribution:
        """The policy over the legal options alone, which a mask `[..., options]` marks."""
        if mask is None or policy.log_probs is None:
            return policy
        is_legal = mask if self.padding is None else mask.index_select(-1, self.places)
        logits = policy.log_probs.where(is_legal.view(*mask.shape[:-1], *self.shape), _NEVER)
        return replace(policy, log_probs=logits.log_softmax(-1))

    def one_hot(self, choices: Tensor) -> Tensor:
        if not self.n_logits:
            return choices
        return one_hot(choices, self.shape[1]).flatten(-2).float()
