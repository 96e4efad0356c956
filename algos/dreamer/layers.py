"""The building blocks of all Dreamers, which are DreamerV3's, with its initialization."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..nets.kernels import uses_cpu_kernels

_EPS = 1e-4


def _truncated_normal_(weight: Tensor, fan_in: int, scale: float = 1.0) -> None:
    with torch.no_grad():
        # 1.1368 makes up for the variance that the truncation removes.
        nn.init.trunc_normal_(weight, a=-2, b=2).mul_(1.1368 * scale / math.sqrt(fan_in))


def initialize(layer: nn.Linear | nn.Conv2d, scale: float = 1.0, fan_in: int | None = None) -> None:
    _truncated_normal_(layer.weight, fan_in or layer.weight[0].numel(), scale)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


class Linear(nn.Linear):
    """A linear layer. If it is one part of a wider layer, `fan_in` is the width of the whole."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        scale: float = 1.0,
        fan_in: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, bias)
        initialize(self, scale, fan_in)

    def forward(self, x: Tensor) -> Tensor:
        """Pads the width to eights in bfloat16, where other widths are slow and round unevenly."""
        extra = -self.out_features % 8
        if not extra or self.bias is None or not is_autocasting(x):
            return super().forward(x)
        weight, bias = F.pad(self.weight, (0, 0, 0, extra)), F.pad(self.bias, (0, extra))
        return F.linear(x, weight, bias)[..., :-extra]


def is_autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def to_autocast_dtype(x: Tensor) -> Tensor:
    """Casts `x` to the precision of matrix products, if autocast is on."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_autocasting(x) else x


def tanh_(x: Tensor) -> Tensor:
    """A tanh that may overwrite `x`. On the CPU, torch's own takes up to four times as long."""
    return (
        x.new_full((), -1).add(x.mul_(2).sigmoid_(), alpha=2) if uses_cpu_kernels(x) else x.tanh()
    )


class NormAct(nn.Module):
    """RMSNorm in float32 over the last axis, then SiLU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return norm_act(x, self.scale)


def norm_act(x: Tensor, scale: Tensor) -> Tensor:
    x = x.float()
    if not uses_cpu_kernels(x) or torch.compiler.is_compiling():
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


def mlp(
    inputs: int, width: int, layers: int, outputs: int | None = None, scale: float = 1.0
) -> nn.Sequential:
    """Hidden layers and, if `outputs` is given, a last one whose weights are scaled by `scale`."""
    modules: list[nn.Module] = []
    for size in [inputs] + [width] * (layers - 1):
        modules += [Linear(size, width), NormAct(width)]
    return nn.Sequential(*modules, *([] if outputs is None else [Linear(width, outputs, scale)]))


class BlockLinear(nn.Module):
    """A block-diagonal layer: `[batch, blocks, inputs]` to `[batch, blocks, outputs]`."""

    def __init__(
        self, blocks: int, inputs: int, outputs: int, fan_in: int | None = None, bias: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs)) if bias else None
        _truncated_normal_(
            self.weight, fan_in or blocks * inputs
        )  # the whole input's width, not a block's

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, None if self.bias is None else self.bias.transpose(0, 1))


def product(x: Tensor, weight: Tensor, offset: Tensor | None) -> Tensor:
    """`x @ weight + offset`. A weight with three axes has a matrix for each block of `x`."""
    if weight.ndim == 2:
        return _product(x, weight, offset)
    by_block = None if offset is None else offset.transpose(0, 1)
    return _product(x.transpose(0, 1), weight, by_block).transpose(0, 1)


def _product(x: Tensor, weight: Tensor, offset: Tensor | None) -> Tensor:
    if offset is None:
        return x @ weight
    if uses_cpu_kernels(x):
        return (torch.addmm if weight.ndim == 2 else torch.baddbmm)(offset, x, weight)
    return x @ weight + offset  # the compiler fuses this sum into whatever comes next
