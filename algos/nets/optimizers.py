"""The base class of our optimizers, whose steps a CUDA graph can replay."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from framework.config.schedule import peak
from framework.device.graphs import on_host
from framework.errors import FrameworkError

Group = dict[str, Any]


@dataclass
class _DeviceValues:
    """A group's step count and learning rate as tensors, as a graph would freeze numbers."""

    steps: Tensor
    rate: Tensor
    filled_with: float | None = None
    is_lent: bool = False  # whether `device_rate` has given the rate out, to be changed


class Optimizer(torch.optim.Optimizer):
    """An optimizer with one step count for each group, so a step updates all of a group or none.

    It runs no hooks, and takes no closure: on small networks, they cost as much as the step.
    """

    #: The tensors that it keeps for each weight.
    moments: ClassVar[tuple[str, ...]] = ("mean", "square")

    def __init__(self, parameters: ParamsT, **settings: Any) -> None:
        rate = {"lr": peak(settings["lr"])} if "lr" in settings else {}  # it may be a schedule
        super().__init__(parameters, settings | rate | {"steps": 0})
        self._device_values: dict[int, _DeviceValues] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._device_values = {}  # loading comes through here, and has replaced the counts

    def rate(self, group: Group) -> float:
        """The learning rate of a group's next step."""
        return group["lr"]

    def device_rate(self) -> Tensor:
        """The first group's learning rate, to change in place without waiting for the device."""
        group, values = self.param_groups[0], self._values_of(0)
        on_host(partial(self._fill_rate, group, values))
        values.is_lent = True
        return values.rate

    def state_dict(self) -> dict[str, Any]:
        if (values := self._device_values.get(0)) and values.is_lent:
            self.param_groups[0]["lr"] = values.filled_with = values.rate.item()
        return super().state_dict()

    def step_group(self, group: Group, steps: Tensor, rate: Tensor, *lists: list[Tensor]) -> None:
        """Updates one group. `lists` are the weights, their gradients, and each of the moments."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Updates the weights of all groups from their gradients."""
        for index, group in enumerate(self.param_groups):
            if rows := list(self._with_gradients(group)):
                values = self._values_of(index)
                on_host(partial(self._count_step, group, values))
                lists = map(list, zip(*rows, strict=True))
                self.step_group(group, values.steps.add_(1), values.rate, *lists)

    step.hooked = True  # type: ignore[attr-defined]  # or torch adds its profiler

    def _with_gradients(self, group: Group) -> Iterator[tuple[Tensor, ...]]:
        for weight in group["params"]:
            if (gradient := weight.grad) is not None:
                state = self.state[weight]
                if not state and group["steps"]:
                    raise FrameworkError(
                        f"{type(self).__name__} counts the steps of a group as one, and a "
                        f"tensor of shape {list(weight.shape)} gets its first gradient late, as "
                        "one does that was frozen. Give it a group of its own, or return one of "
                        "torch's optimizers from new_optimizer."
                    )
                if not state:
                    state |= {name: torch.zeros_like(weight) for name in self.moments}
                yield weight, gradient, *map(state.get, self.moments)

    def _values_of(self, index: int) -> _DeviceValues:
        """Makes a group's tensors on first use, in the types that the fused kernels read."""
        if values := self._device_values.get(index):
            return values
        like = self.param_groups[index]["params"][0]
        steps = like.new_full((), self.param_groups[index]["steps"], dtype=torch.float32)
        rate = like.new_zeros((), dtype=torch.float64 if like.is_cpu else torch.float32)
        return self._device_values.setdefault(index, _DeviceValues(steps, rate))

    def _count_step(self, group: Group, values: _DeviceValues) -> None:
        group["steps"] += 1
        self._fill_rate(group, values)

    def _fill_rate(self, group: Group, values: _DeviceValues) -> None:
        if (rate := self.rate(group)) != values.filled_with:
            values.rate.fill_(rate)
            values.filled_with = rate


def with_step_count(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Makes any optimizer count its `steps` in its first group, as ours do, and so save them."""
    if "steps" not in optimizer.param_groups[0]:
        optimizer.param_groups[0]["steps"] = 0
        optimizer.register_step_post_hook(lambda each, *_: on_host(partial(_count, each)))
    return optimizer


def _count(optimizer: torch.optim.Optimizer) -> None:
    optimizer.param_groups[0]["steps"] += 1
