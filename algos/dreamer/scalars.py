"""How Dreamers predict numbers, and cope with those of any size: symlog, two-hot, scaling."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels import pick

_ROUNDING = 1e-4  # logits that are closer than this may differ only in how they were summed


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class Symlog(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return symlog(x)


class Histogram(NamedTuple):
    """A number's distribution over bins `[..., bins]`."""

    logits: Tensor
    bins: Tensor

    def mean(self) -> Tensor:
        """The outer bins are near 5e8, so their weights must cancel exactly while they are equal.

        Bins that no target has reached have the first one's logit, but for rounding. That is
        dropped, and so is their common probability, as the bins sum to 0.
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
    """Reads logits as a `Histogram` over an odd count of exponentially spaced bins.

    Both the weights and the mean are taken among the raw values, not in symlog space.
    """

    bins: Tensor

    def __init__(self, n_bins: int) -> None:
        super().__init__()
        positive = symexp(torch.linspace(0, 20, n_bins // 2 + 1))[1:]
        bins = torch.cat([-positive.flip(0), torch.zeros(1), positive])
        self.register_buffer("bins", bins, persistent=False)

    def forward(self, logits: Tensor) -> Histogram:
        return Histogram(logits.float(), self.bins)


class Estimate(NamedTuple):
    """A number's distribution before DreamerV3: a Gaussian of variance 1."""

    value: Tensor

    def mean(self) -> Tensor:
        return self.value

    def loss(self, target: Tensor) -> Tensor:
        return 0.5 * (self.value - target.detach()).square()


class UnitGaussian(nn.Module):
    def forward(self, outputs: Tensor) -> Estimate:
        return Estimate(outputs[..., 0].float())


class ReturnScale(nn.Module):
    """The moving range from the 5th to the 95th percentile of returns, and at least 1."""

    levels: Tensor
    percentiles: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("levels", torch.tensor([0.05, 0.95]), persistent=False)
        self.register_buffer("percentiles", torch.zeros(2))

    def forward(self, returns: Tensor, mask: Tensor) -> Tensor:
        counted = torch.where(mask, returns.detach(), torch.nan)
        self.percentiles.lerp_(counted.nanquantile(self.levels), self.rate)
        return (self.percentiles[1] - self.percentiles[0]).clamp(min=1)
