"""The plain networks of the model-free algorithms."""

import itertools
import math
from typing import Literal

import torch
from torch import Tensor, nn

Activation = Literal["tanh", "relu", "silu"]
_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "silu": nn.SiLU}


class Linears(nn.Module):
    """Independent linear layers as one product: `[copies, batch, ...]` in and out."""

    def __init__(self, copies: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # as `nn.Linear` does
        self.weight = nn.Parameter(torch.empty(copies, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(copies, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


def mlp(sizes: list[int], activation: Activation, copies: int | None = None) -> nn.Sequential:
    """Layers from `sizes[0]` to `sizes[-1]`. With `copies`, it gives `[copies, batch, ...]`."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layer = nn.Linear(inputs, outputs) if copies is None else Linears(copies, inputs, outputs)
        layers += [layer, _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def init_orthogonal(network: nn.Module, last_gain: float = math.sqrt(2)) -> None:
    layers = [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)


@torch.no_grad()
def move_towards(slow: nn.Module, fast: nn.Module, rate: float) -> None:
    """One step of an exponential moving average of the parameters."""
    for average, current in zip(slow.parameters(), fast.parameters(), strict=True):
        average.lerp_(current, rate)
