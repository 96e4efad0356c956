"""Faster copies of layers, for a loop over time that calls them at every step.

Autograd would cast each weight and add to its gradient at every step, which costs more than the
step. A step's copy has the weight detached and cast once, and adds its own slice of one
`[time, batch, ...]` tensor to the product. That tensor's gradient and the inputs of all steps then
give the weight's gradient in one product.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .layers import BlockLinear, Linear, NormAct, norm_act, product, to_autocast_dtype

Layer = Callable[[Tensor], Tensor]
_KNOWN = (nn.Sequential, nn.Linear, Linear, BlockLinear, NormAct)


class StepLayers:
    """One time step's copies, as attributes named after their layers. A call runs them in turn."""

    def __init__(self, names: Iterable[str], layers: Iterable[Layer]) -> None:
        self._in_turn = tuple(layers)
        vars(self).update(zip(names, self._in_turn, strict=True))

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self._in_turn:
            x = layer(x)
        return x


def unroll(
    layers: dict[str, nn.Module], steps: int, batch: int, trainable: bool
) -> list[StepLayers]:
    """Copies the layers for each of `steps` steps. Call each copy once, on `[batch, ...]`.

    Unless they are `trainable`, gradients pass through them and do not reach their weights.
    """
    each = [_copies(layer, steps, batch, trainable) for layer in layers.values()]
    return [StepLayers(layers, at_step) for at_step in zip(*each, strict=True)]


def _copies(layer: nn.Module, steps: int, batch: int, trainable: bool) -> list[Any]:
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_hooks
    if type(layer) not in _KNOWN or any(hooks):  # a user's: only it knows what it does
        return [layer] * steps
    if isinstance(layer, nn.Sequential):
        return unroll(dict(layer.named_children()), steps, batch, trainable)
    if isinstance(layer, NormAct):
        scale = layer.scale if trainable else layer.scale.detach()
        return list(map(_Norm, scale.expand(steps, -1)))
    assert isinstance(layer, nn.Linear | BlockLinear)
    weight = layer.weight.mT if isinstance(layer, nn.Linear) else layer.weight
    cast, shape = to_autocast_dtype(weight.detach()), (*weight.shape[:-2], weight.shape[-1])
    bias = None if layer.bias is None else layer.bias.view(1, *shape)
    if not trainable:
        return [_Product(cast, None if bias is None else bias.detach(), None)] * steps
    bias = weight.new_zeros(1, *shape) if bias is None else bias
    inputs = [_Input() for _ in range(steps)]
    offsets = _Offsets.apply(weight, bias, inputs, batch)  # type: ignore[no-untyped-call]
    return [_Product(cast, *at_step) for at_step in zip(offsets, inputs, strict=True)]


class _Norm:
    def __init__(self, scale: Tensor) -> None:
        self._scale = scale

    def __call__(self, x: Tensor) -> Tensor:
        return norm_act(x, self._scale)


class _Input:
    """Records a step's input. Kept on `_Product`, it would tie the backward pass into a cycle."""

    value: Tensor


class _Product:
    def __init__(self, weight: Tensor, offset: Tensor | None, record: _Input | None) -> None:
        self._weight, self._offset, self._record = weight, offset, record

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self._weight.dtype)
        if self._record is not None:
            # The compiler fails to rebuild some results that are detached views of others.
            self._record.value = x.detach().clone() if torch.compiler.is_compiling() else x.detach()
        return product(x, self._weight, self._offset)


class _Offsets(torch.autograd.Function):
    """The bias, for each step and row. Its backward pass runs after those of all steps."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, inputs: list[_Input], batch: int) -> Tensor:
        ctx.inputs = inputs
        return bias.expand(len(inputs), batch, *bias.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs = torch.cat([each.value for each in ctx.inputs])
        gradient = gradient.flatten(0, 1)
        to_outputs = gradient.to(inputs.dtype)
        if inputs.ndim == 2:
            to_weight = (to_outputs.mT @ inputs).mT  # laid out as `nn.Linear` keeps it
        else:
            to_weight = inputs.permute(1, 2, 0) @ to_outputs.transpose(0, 1)
        return to_weight, gradient.sum(0, keepdim=True), None, None
