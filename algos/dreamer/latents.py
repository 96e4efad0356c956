"""The stochastic part `z` of a model state: categorical or Gaussian."""

from typing import Annotated, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from framework.config.checks import Count, Rule

Classes = Annotated[Count, Rule("at most 256", lambda n: n <= 256)]  # they are stored as uint8
_UNITS = 2**30  # in a probability of 1


class Latents(Protocol):
    """The distribution of `z`. It maps `[..., n_logits]` to parameters `[..., any, latents]`."""

    shape: tuple[int, int]  # of `z`
    n_logits: int

    def __call__(self, logits: Tensor) -> Tensor: ...

    def sample(self, parameters: Tensor) -> Tensor:
        """A `z` through which gradients reach the parameters."""

    def mode(self, parameters: Tensor) -> Tensor: ...

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        """KL(p || q) `[...]`, summed over the latents."""

    def pack(self, z: Tensor) -> Tensor:
        """`z` as a small column, since training rewrites it and each save then does too."""

    def unpack(self, column: Tensor) -> Tensor: ...


class Categorical(nn.Module):
    """One-hot latents `[..., classes, latents]`, as a softmax on a short last axis is slow."""

    class_indices: Tensor

    def __init__(self, latents: int, classes: int, unimix: float = 0.0) -> None:
        super().__init__()
        self.shape, self.n_logits, self.unimix = (classes, latents), classes * latents, unimix
        self.register_buffer("class_indices", torch.arange(classes)[:, None], persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        probs = logits.float().view(*logits.shape[:-1], *self.shape).softmax(-2)
        unimix = self.unimix or 1e-8  # a probability of 0 has no logarithm
        return (1 - unimix) * probs + unimix / self.shape[0]

    def sample(self, probs: Tensor) -> Tensor:
        # In whole numbers, as torch has no repeatable `cumsum` of floats on CUDA.
        cumulative = (probs.detach() * _UNITS).int().cumsum(-2, dtype=torch.int32)
        threshold = (torch.rand_like(probs[..., :1, :]) * _UNITS).int()
        z = self.unpack((cumulative[..., :-1, :] <= threshold).sum(-2))
        return z + (probs - probs.detach()) if probs.requires_grad else z  # straight through

    def mode(self, probs: Tensor) -> Tensor:
        return self.unpack(probs.argmax(-2))

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum((-2, -1))

    def pack(self, z: Tensor) -> Tensor:
        return z.max(-2).indices.to(torch.uint8)

    def unpack(self, column: Tensor) -> Tensor:
        return (column.unsqueeze(-2) == self.class_indices).float()


class Gaussian(nn.Module):
    """`z` is `[..., 1, latents]`, and the parameters are its means and then its deviations."""

    def __init__(self, latents: int, min_std: float) -> None:
        super().__init__()
        self.shape, self.n_logits, self.min_std = (1, latents), 2 * latents, min_std

    def forward(self, logits: Tensor) -> Tensor:
        mean, spread = logits.float().chunk(2, -1)
        return torch.stack([mean, F.softplus(spread) + self.min_std], -2)

    def sample(self, parameters: Tensor) -> Tensor:
        mean, std = parameters.chunk(2, -2)
        return mean.addcmul(std, torch.randn_like(std))

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters[..., :1, :]

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        (p_mean, p_std), (q_mean, q_std) = p.unbind(-2), q.unbind(-2)
        ratio, distance = p_std / q_std, (p_mean - q_mean) / q_std
        return (0.5 * (ratio.square() + distance.square() - 1) - ratio.log()).sum(-1)

    def pack(self, z: Tensor) -> Tensor:
        return z[..., 0, :].half()

    def unpack(self, column: Tensor) -> Tensor:
        return column.unsqueeze(-2).float()
