"""Adam, for networks so small that a step of `torch.optim.Adam` is mostly bookkeeping."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from framework.errors import FrameworkError


class Adam(torch.optim.Optimizer):
    """Calls the fused kernel of `torch.optim.Adam` directly, with one count for all tensors.

    So every step must reach the same tensors. It runs no hooks, and takes no closure.
    """

    def __init__(
        self, parameters: ParamsT, lr: float, eps: float = 1e-8, weight_decay: float = 0.0
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "betas": (0.9, 0.999)}
        super().__init__(parameters, settings | {"steps": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights, gradients, means, squares = begin_step(self, group)
            if not weights:
                continue
            steps = weights[0].new_full((), group["steps"], dtype=torch.float32)
            torch._fused_adam_(
                weights,
                gradients,
                means,
                squares,
                [],
                [steps] * len(weights),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                amsgrad=False,
                maximize=False,
            )

    step.hooked = True  # type: ignore[attr-defined]  # or torch adds a profiler that costs as much


def begin_step(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> list[list[Any]]:
    """Count a step. Returns the weights with a gradient, those, and their two running moments."""
    group["steps"] += 1
    rows = []
    for weight in group["params"]:
        if (gradient := weight.grad) is not None:
            state = optimizer.state[weight]
            if not state and group["steps"] > 1:
                raise FrameworkError(
                    f"{type(optimizer).__name__} counts the steps of all its tensors as one, and "
                    "one of them gets its first gradient late. Give that an optimizer of its own."
                )
            if not state:
                state |= {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
            rows.append((weight, gradient, state["mean"], state["square"]))
    return [list(column) for column in zip(*rows, strict=True)] or [[], [], [], []]
