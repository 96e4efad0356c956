"""Adam, for networks so small that a step of `torch.optim.Adam` is mostly bookkeeping."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from framework.errors import FrameworkError


class Adam(torch.optim.Optimizer):
    """Calls the fused kernel of `torch.optim.Adam` directly, with one count for each group.

    So a step must reach all of a group, or none. It runs no hooks, and takes no closure.
    """

    def __init__(
        self, parameters: ParamsT, lr: float, eps: float = 1e-8, weight_decay: float = 0.0
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "betas": (0.9, 0.999)}
        super().__init__(parameters, settings | {"steps": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, weights, gradients, means, squares in stepping(self):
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


def stepping(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Any, ...]]:
    """Counts a step of each group with gradients. Yields it, the weights, those, and 2 moments."""
    for group in optimizer.param_groups:
        rows = []
        for weight in group["params"]:
            if (gradient := weight.grad) is not None:
                state = optimizer.state[weight]
                if not state and group["steps"]:
                    raise FrameworkError(
                        f"{type(optimizer).__name__} counts the steps of a group as one, and a "
                        "tensor gets its first gradient late. Give that a group of its own."
                    )
                if not state:
                    state |= {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
                rows.append((weight, gradient, state["mean"], state["square"]))
        if rows:
            group["steps"] += 1
            yield group, *map(list, zip(*rows, strict=True))
