"""How DreamerV3 copes with numbers of any size: symlog, two-hot targets and return scaling."""

import torch
from torch import Tensor, nn


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class Symlog(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return symlog(x)


class TwoHot(nn.Module):
    """Predicts a number as a distribution over an odd count of exponentially spaced bins.

    Both the weights and the mean are taken among the raw values, not in symlog space.
    """

    bins: Tensor

    def __init__(self, n_bins: int) -> None:
        super().__init__()
        positive = symexp(torch.linspace(0, 20, n_bins // 2 + 1))[1:]
        bins = torch.cat([-positive.flip(0), torch.zeros(1), positive])
        self.register_buffer("bins", bins, persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        probs, half = logits.detach().float().softmax(-1), len(self.bins) // 2
        # Mirrored bins cancel before they are summed, so that an untrained head predicts exactly 0.
        return ((probs[..., -half:] - probs[..., :half].flip(-1)) * self.bins[-half:]).sum(-1)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """The cross-entropy `[...]` of `logits` `[..., bins]`, summed over the targets `[...]`."""
        target = torch.stack(targets, -1).detach().clamp(self.bins[0], self.bins[-1])
        above = torch.bucketize(target, self.bins).clamp(min=1)
        low, high = self.bins[above - 1], self.bins[above]
        share = (target - low) / (high - low)
        picked = logits.float().log_softmax(-1).gather(-1, torch.cat([above - 1, above], -1))
        return -(picked * torch.cat([1 - share, share], -1)).sum(-1)


class ReturnScale(nn.Module):
    """The moving range from the 5th to the 95th percentile of returns, and at least 1."""

    percentiles: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("percentiles", torch.zeros(2))

    def forward(self, returns: Tensor, mask: Tensor) -> Tensor:
        counted = torch.where(mask, returns.detach(), torch.nan)
        self.percentiles.lerp_(counted.nanquantile(counted.new_tensor([0.05, 0.95])), self.rate)
        return (self.percentiles[1] - self.percentiles[0]).clamp(min=1)
