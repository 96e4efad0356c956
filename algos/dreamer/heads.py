"""The output distributions of the reward head and the critic, and the symlog transform."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..nets.kernels import pick

_ROUNDING = 1e-4  # logits that are closer than this may differ only in how they were summed


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class Symlog(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return symlog(x)


class TwoHotDistribution(NamedTuple):
    """A number's distribution over bins `[..., bins]`."""

    logits: Tensor
    bins: Tensor

    def mean(self) -> Tensor:
        """The expected value `[...]`.

        The outer bins are near ±5e8, so equal probabilities there must cancel exactly. Bins that no
        target has reached have the first bin's logit, but for rounding. We drop that rounding, and
        subtract their common probability, which changes nothing as the bins sum to 0.
        """
        logits = self.logits.detach()
        probs = F.hardshrink(logits - logits[..., :1], _ROUNDING).softmax(-1)
        return probs.sub_(probs[..., :1].clone()).mul_(self.bins).sum(-1)

    def loss(self, *targets: Tensor) -> Tensor:
        """The cross-entropy `[...]` against each two-hot target `[...]`, summed."""
        target = torch.stack(targets, -1).detach().clamp(self.bins[0], self.bins[-1])
        above = torch.bucketize(target, self.bins).clamp(1, len(self.bins) - 1)  # NaN is past all
        low, high = self.bins[above - 1], self.bins[above]
        share = (target - low) / (high - low)
        log_probs = pick(self.logits.log_softmax(-1), torch.cat([above - 1, above], -1))
        return -(log_probs * torch.cat([1 - share, share], -1)).sum(-1)


class TwoHot(nn.Module):
    """Reads logits as a `TwoHotDistribution` over an odd count of exponentially spaced bins.

    Both the weights and the mean are taken among the raw values, not in symlog space.
    """

    bins: Tensor

    def __init__(self, n_bins: int) -> None:
        super().__init__()
        positive = symexp(torch.linspace(0, 20, n_bins // 2 + 1))[1:]
        bins = torch.cat([-positive.flip(0), torch.zeros(1), positive])
        self.register_buffer("bins", bins, persistent=False)

    def forward(self, logits: Tensor) -> TwoHotDistribution:
        return TwoHotDistribution(logits.float(), self.bins)


class UnitGaussianDistribution(NamedTuple):
    """A Gaussian of variance 1, with which DreamerV1 and DreamerV2 predict a number."""

    value: Tensor

    def mean(self) -> Tensor:
        return self.value

    def loss(self, target: Tensor) -> Tensor:
        return 0.5 * (self.value - target.detach()).square()


class UnitGaussian(nn.Module):
    def forward(self, outputs: Tensor) -> UnitGaussianDistribution:
        return UnitGaussianDistribution(outputs[..., 0].float())
