"""Runs a tanh `Ensemble` on a large batch in pieces, each of which stays in a CPU's cache."""

from typing import Any

import torch
from torch import Tensor

from .kernels import has_rows, uses_cpu_kernels
from .layers import Ensemble, Linears

_LEAST_ROWS = 4096  # below it, a whole batch's hidden layers fit in the cache
_PIECE = 512


def is_worthwhile(x: Tensor) -> bool:
    """Whether `run_in_pieces` is right for this input, and faster than the ensemble itself."""
    if not (uses_cpu_kernels(x) and has_rows(x, _LEAST_ROWS)):
        return False
    return x.dtype == torch.float32 and not (x.requires_grad or torch.is_autocast_enabled("cpu"))


def run_in_pieces(networks: Ensemble, x: Tensor) -> Tensor:
    """`networks(x)`, for an ensemble of only linear layers and tanh."""
    layers = [layer for layer in networks.layers if isinstance(layer, Linears)]
    parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
    return _Piecewise.apply(x, torch.is_grad_enabled(), *parameters)  # type: ignore[no-untyped-call]


class _Piecewise(torch.autograd.Function):
    """Hidden layers are `[copies, rows, width]`, in which BLAS finds weights' gradients soonest."""

    @staticmethod
    def forward(context: Any, x: Tensor, keeps: bool, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[::2], parameters[1::2]
        hidden = [(w.mT.contiguous(), b.mT) for w, b in zip(weights[:-1], biases, strict=False)]
        context.weights, context.inputs, outputs = weights, [], []
        for piece in x.split(_PIECE):
            inputs = [piece.expand(len(weights[0]), -1, -1)]
            for weight, bias in hidden:
                inputs.append(torch.baddbmm(bias, inputs[-1], weight).tanh_())
            outputs.append(torch.baddbmm(biases[-1], weights[-1], inputs[-1].mT))
            if keeps:
                context.inputs.append(inputs)
        return torch.cat(outputs, 2).mT

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights = context.weights
        of_weights = [torch.zeros_like(weight) for weight in weights]
        of_weights[0] = of_weights[0].mT.contiguous().mT  # BLAS is slow to fill few columns
        of_biases = [weight.new_zeros(weight.shape[:2]) for weight in weights]
        pieces = zip(context.inputs, gradients[0].split(_PIECE, 1), strict=True)
        for inputs, gradient in reversed(list(pieces)):  # the last ones are still in the cache
            for depth in reversed(range(len(weights))):
                of_weights[depth].baddbmm_(gradient.mT, inputs[depth])
                of_biases[depth] += gradient.sum(1)
                if depth:
                    gradient = torch.bmm(gradient, weights[depth])
                    torch.ops.aten.tanh_backward(gradient, inputs[depth], grad_input=gradient)
        pairs = zip(of_weights, of_biases, strict=True)
        return None, None, *(each for weight, bias in pairs for each in (weight, bias[..., None]))
