"""`fabric.precision=16-mixed`: scales losses, so that small gradients survive float16.

The rule and the kernels are those of `torch.amp.GradScaler`. That class reads each overflow on the
host, unless the optimizer also takes over the unscaling, and a CUDA graph can hold no such read.
"""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.state.trainables import name_of

log = logging.getLogger(__name__)

FIRST_SCALE, LEAST_SCALE = 2.0**16, 2.0**-24
GROWTH_INTERVAL = 2000  # steps without an overflow, after which the scale doubles


class LossScaler:
    """The scale of one optimizer's losses. An overflow halves it, and skips the step."""

    def __init__(self, scale: float = FIRST_SCALE, good_steps: int = 0) -> None:
        self._scale = torch.tensor(scale, dtype=torch.float32)
        self._good_steps = torch.tensor(good_steps, dtype=torch.int32)
        self._found_inf = torch.zeros_like(self._scale)

    def to(self, device: torch.device) -> "LossScaler":
        vars(self).update({name: tensor.to(device) for name, tensor in vars(self).items()})
        return self

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self._scale

    def unscale(self, gradients: list[Any]) -> None:
        """Divide the gradients by the scale, and note whether any has overflowed."""
        self._found_inf.zero_()
        for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
            alike = [g._values() if g.is_sparse else g for g in gradients if g.dtype == dtype]
            torch._amp_foreach_non_finite_check_and_unscale_(
                alike, self._found_inf, self._scale.reciprocal()
            )

    def step(self, optimizer: Any) -> None:
        """Step, unless `unscale` found an overflow, and adapt the scale.

        An optimizer whose own class declares `found_inf` skips without the host's help. A subclass
        may have changed the step, so it must declare that again.
        """
        if "found_inf" in vars(type(optimizer)):
            optimizer.found_inf = self._found_inf
            optimizer.step()
            optimizer.found_inf = None
        elif not self._found_inf.item():
            optimizer.step()
        torch._amp_update_scale_(
            self._scale, self._good_steps, self._found_inf, 2.0, 0.5, GROWTH_INTERVAL
        )
        self._scale.clamp_(min=LEAST_SCALE)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale.item(), "good_steps": self._good_steps.item()}


class LossScalers:
    """One scaler for each optimizer of an agent, as their losses differ in size and in timing."""

    def __init__(self) -> None:
        self._by_name: dict[str, LossScaler] = {}
        self._by_optimizer = WeakKeyDictionary[Optimizer, LossScaler]()

    def of(self, agent: nn.Module, optimizer: Optimizer, device: torch.device) -> LossScaler:
        """An optimizer that takes the place of another also takes over its scaler."""
        if optimizer not in self._by_optimizer:
            name = name_of(agent, optimizer) or "other optimizers"
            self._by_optimizer[optimizer] = self._by_name.setdefault(name, LossScaler()).to(device)
        return self._by_optimizer[optimizer]

    def state_dict(self) -> dict[str, Any]:
        states = {name: scaler.state_dict() for name, scaler in self._by_name.items()}
        for name in (name for name in states if states[name]["scale"] == LEAST_SCALE):
            log.warning(
                "The gradients of the agent's %s are not finite at any scale, so its steps are "
                "skipped. Try fabric.precision=bf16-mixed or 32-true.",
                name,
            )
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self._by_name = {name: LossScaler(**state) for name, state in states.items()}
        self._by_optimizer.clear()
