"""Adam, for networks so small that a step of `torch.optim.Adam` is mostly bookkeeping."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizers import Group, Optimizer


class Adam(Optimizer):
    """Calls the fused kernel of `torch.optim.Adam` directly. A graph can replay its steps."""

    found_inf: Tensor | None = None  # where a loss scaler sets it to 1, a step changes nothing

    def __init__(
        self, parameters: ParamsT, lr: float, eps: float = 1e-8, weight_decay: float = 0.0
    ) -> None:
        super().__init__(parameters, lr=lr, eps=eps, weight_decay=weight_decay, betas=(0.9, 0.999))

    def step_group(self, group: Group, steps: Tensor, rate: Tensor, *lists: list[Tensor]) -> None:
        weights, gradients, means, squares = lists
        torch._fused_adam_(
            weights,
            gradients,
            means,
            squares,
            [],
            [steps] * len(weights),
            lr=rate,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            amsgrad=False,
            maximize=False,
            found_inf=self.found_inf,
        )
