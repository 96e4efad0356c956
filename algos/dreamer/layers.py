"""DreamerV3's building blocks, with its initialization."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def _initial(weight: Tensor, fan_in: int, scale: float = 1.0) -> None:
    with torch.no_grad():
        # 1.1368 makes up for the variance that the truncation removes.
        nn.init.trunc_normal_(weight, a=-2, b=2).mul_(1.1368 * scale / math.sqrt(fan_in))


def _initialized(layer: Layer, scale: float = 1.0) -> Layer:
    _initial(layer.weight, layer.weight[0].numel(), scale)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    return _initialized(nn.Linear(inputs, outputs), scale)


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return _initialized(nn.Conv2d(inputs, outputs, kernel_size=5, padding=2))


class NormAct(nn.Module):
    """RMSNorm in float32 over the last axis, then SiLU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.rms_norm(x.float(), self.scale.shape, self.scale, eps=1e-4))


class ChannelNormAct(NormAct):
    """The same over the channels of `[batch, channels, height, width]`."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def mlp(
    inputs: int, width: int, layers: int, outputs: int | None = None, scale: float = 1.0
) -> nn.Sequential:
    """Hidden layers and, if `outputs` is given, a last one whose weights are scaled by `scale`."""
    modules: list[nn.Module] = []
    for size in [inputs] + [width] * (layers - 1):
        modules += [linear(size, width), NormAct(width)]
    return nn.Sequential(*modules, *([] if outputs is None else [linear(width, outputs, scale)]))


class BlockLinear(nn.Module):
    """A block-diagonal layer: `[batch, blocks, inputs]` to `[batch, blocks, outputs]`."""

    def __init__(self, blocks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs))
        _initial(self.weight, fan_in=blocks * inputs)  # the whole input's width, not one block's

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.transpose(0, 1), self.weight).transpose(0, 1)
