"""DreamerV3's optimizer."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..adam import stepping


class LaProp(torch.optim.Optimizer):
    """Clips each tensor's gradient, divides it by its running RMS, and only then adds momentum.

    A gradient's norm is clipped to `clip` times that of its weights. The rate rises linearly over
    the first `warmup` steps.
    """

    def __init__(
        self,
        parameters: ParamsT,
        lr: float,
        clip: float = 0.3,
        warmup: int = 0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
    ) -> None:
        settings = {"lr": lr, "clip": clip, "warmup": warmup, "betas": betas, "eps": eps}
        super().__init__(parameters, settings | {"steps": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, weights, grads, means, squares in stepping(self):
            steps, (beta1, beta2) = group["steps"], group["betas"]

            limits = group["clip"] * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
            excess = (torch.stack(torch._foreach_norm(grads)) / limits).clamp(min=1)
            torch._foreach_div_(grads, excess.unbind())

            torch._foreach_lerp_(squares, torch._foreach_mul(grads, grads), 1 - beta2)
            rms = torch._foreach_div(squares, 1 - beta2**steps)
            torch._foreach_sqrt_(rms)
            torch._foreach_add_(rms, group["eps"])
            torch._foreach_div_(grads, rms)

            torch._foreach_lerp_(means, grads, 1 - beta1)
            rate = group["lr"] * min(steps / max(group["warmup"], 1), 1)
            torch._foreach_add_(weights, means, alpha=-rate / (1 - beta1**steps))
