"""What our optimizers share, so that a graph can replay their steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from framework.device.graphs import on_host
from framework.errors import FrameworkError

Group = dict[str, Any]


@dataclass
class _Scalars:
    """A group's count and rate on its device, as a graph would freeze numbers."""

    steps: Tensor
    rate: Tensor
    filled_with: float | None = None


class Optimizer(torch.optim.Optimizer):
    """Has one count for each group, so a step must reach all of a group, or none.

    It runs no hooks, and takes no closure: on small networks, they cost as much as the step.
    """

    #: The tensors that it keeps for each weight.
    moments: ClassVar[tuple[str, ...]] = ("mean", "square")

    def __init__(self, parameters: ParamsT, **settings: Any) -> None:
        super().__init__(parameters, settings | {"steps": 0})
        self._scalars: dict[int, _Scalars] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._scalars = {}  # loading comes through here, and has replaced the counts

    def rate(self, group: Group) -> float:
        return group["lr"]

    def descend(self, group: Group, steps: Tensor, rate: Tensor, *lists: list[Tensor]) -> None:
        """One group's step. `lists` are the weights, their gradients, and each of the moments."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for index, group in enumerate(self.param_groups):
            if rows := list(self._reached(group)):
                scalars = self._scalars.get(index) or self._make_scalars(index, rows[0][0])
                on_host(partial(self._count, group, scalars))
                lists = map(list, zip(*rows, strict=True))
                self.descend(group, scalars.steps.add_(1), scalars.rate, *lists)

    step.hooked = True  # type: ignore[attr-defined]  # or torch adds its profiler

    def _reached(self, group: Group) -> Iterator[tuple[Tensor, ...]]:
        for weight in group["params"]:
            if (gradient := weight.grad) is not None:
                state = self.state[weight]
                if not state and group["steps"]:
                    raise FrameworkError(
                        f"{type(self).__name__} counts the steps of a group as one, and a "
                        "tensor gets its first gradient late. Give that a group of its own."
                    )
                if not state:
                    state |= {name: torch.zeros_like(weight) for name in self.moments}
                yield weight, gradient, *map(state.get, self.moments)

    def _make_scalars(self, index: int, like: Tensor) -> _Scalars:
        """In the types that the fused kernels read."""
        steps = like.new_full((), self.param_groups[index]["steps"], dtype=torch.float32)
        rate = like.new_zeros((), dtype=torch.float64 if like.is_cpu else torch.float32)
        return self._scalars.setdefault(index, _Scalars(steps, rate))

    def _count(self, group: Group, scalars: _Scalars) -> None:
        group["steps"] += 1
        if (rate := self.rate(group)) != scalars.filled_with:
            scalars.rate.fill_(rate)
            scalars.filled_with = rate
