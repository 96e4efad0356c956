"""DreamerV3's optimizer."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..nets.optimizers import Group, Optimizer


class LaProp(Optimizer):
    """Clips each tensor's gradient, divides it by its running RMS, and only then adds momentum.

    A gradient's norm is clipped to `clip` times that of its weights. The rate rises linearly over
    the first `warmup` steps.
    """

    found_inf: Tensor | None = None  # where a loss scaler sets it to 1, a step changes nothing

    def __init__(
        self,
        parameters: ParamsT,
        lr: float,
        clip: float = 0.3,
        warmup: int = 0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
    ) -> None:
        super().__init__(parameters, lr=lr, clip=clip, warmup=warmup, betas=betas, eps=eps)

    def rate(self, group: Group) -> float:
        """With the warm-up, and the momentum's bias correction."""
        steps = group["steps"]
        warmth = min(steps / max(group["warmup"], 1), 1)
        return group["lr"] * warmth / (1 - group["betas"][0] ** steps)

    def step_group(self, group: Group, steps: Tensor, rate: Tensor, *lists: list[Tensor]) -> None:
        weights, gradients, means, squares = lists
        limits = group["clip"] * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
        excess = (torch.stack(torch._foreach_norm(gradients)) / limits).clamp(min=1)
        torch._foreach_div_(gradients, excess.neg_().unbind())
        # mean = β1 mean + (1 - β1) gradient / rms, in one pass: that is AdamW's step on `means`,
        # against the negated gradient, with a rate of 1 - β1, a decay of 1 and no momentum.
        torch._fused_adamw_(
            means,
            gradients,
            gradients,
            squares,
            [],
            [steps] * len(means),
            lr=1 - group["betas"][0],
            beta1=0.0,
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=1.0,
            amsgrad=False,
            maximize=False,
            found_inf=self.found_inf,
        )
        torch._fused_sgd_(
            weights,
            means,
            [],
            lr=rate,
            weight_decay=0.0,
            momentum=0.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
            found_inf=self.found_inf,
        )
