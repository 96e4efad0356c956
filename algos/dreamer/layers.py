"""The building blocks of all Dreamers, which are DreamerV3's, with its initialization."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
_EPS = 1e-4


def _initial(weight: Tensor, fan_in: int, scale: float = 1.0) -> None:
    with torch.no_grad():
        # 1.1368 makes up for the variance that the truncation removes.
        nn.init.trunc_normal_(weight, a=-2, b=2).mul_(1.1368 * scale / math.sqrt(fan_in))


def _initialized(layer: Layer, scale: float = 1.0, fan_in: int | None = None) -> Layer:
    _initial(layer.weight, fan_in or layer.weight[0].numel(), scale)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def linear(
    inputs: int, outputs: int, scale: float = 1.0, fan_in: int | None = None, bias: bool = True
) -> nn.Linear:
    """Where it is one part of a wider layer, `fan_in` is the width of the whole."""
    return _initialized(nn.Linear(inputs, outputs, bias), scale, fan_in)


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return _initialized(nn.Conv2d(inputs, outputs, kernel_size=5, padding=2))


def tanh(x: Tensor) -> Tensor:
    """On the CPU, torch's own takes up to four times as long."""
    return (2 * (2 * x).sigmoid_()).sub_(1) if x.is_cpu else x.tanh()


class NormAct(nn.Module):
    """RMSNorm in float32 over the last axis, then SiLU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        x, scale = x.float(), self.scale
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.silu(F.rms_norm(x, scale.shape, scale, _EPS))
        if torch.is_grad_enabled():
            return _NormActOnCPU.apply(x, scale)  # type: ignore[no-untyped-call]
        return F.silu((x * _inverse_rms(x)).mul_(scale), inplace=True)


def _inverse_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, _EPS).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _NormActOnCPU(torch.autograd.Function):
    """Torch has no CPU kernel for RMSNorm, and autograd would make a dozen passes over `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        factor = _inverse_rms(x)
        normed = (x * factor).mul_(scale)
        ctx.save_for_backward(x, scale, factor, normed)
        return F.silu(normed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, scale, factor, normed = ctx.saved_tensors
        grad, size = torch.ops.aten.silu_backward.default(grad, normed), x.shape[-1]
        # RMSNorm is LayerNorm with a mean that is fixed at 0, so that term is added back.
        to_x, to_scale, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, [size], torch.zeros_like(factor), factor, scale, None, [True, True, False]
        )
        return to_x.add_((grad @ scale)[..., None].mul_(factor), alpha=1 / size), to_scale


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

    def __init__(
        self, blocks: int, inputs: int, outputs: int, fan_in: int | None = None, bias: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs)) if bias else None
        _initial(self.weight, fan_in or blocks * inputs)  # the whole input's width, not a block's

    def forward(self, x: Tensor) -> Tensor:
        x, bias = x.transpose(0, 1), self.bias
        x = torch.bmm(x, self.weight) if bias is None else torch.baddbmm(bias, x, self.weight)
        return x.transpose(0, 1)
