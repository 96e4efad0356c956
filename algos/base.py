"""The base class of the built-in agents: where a user's encoder, loss and optimizer go in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from framework.agent import Agent, Tensors
from framework.config.schedule import Schedule, ScheduledPositive, peak
from framework.config.targets import Factory
from framework.errors import FrameworkError
from framework.spaces.observations import MASK

from .nets.adam import Adam
from .nets.optimizers import with_step_count
from .renamed import RenamedMethods


class BuiltInAgent(RenamedMethods, Agent):
    """An agent whose subclasses may override `extra_losses` and `new_optimizer`."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Agent.Settings):
        lr: ScheduledPositive
        encoder: Factory | None = None

    def extra_losses(self, batch: Tensors, features: Tensor) -> Tensors:
        """Terms to add to the loss, by name: each one number, or one for each row of `features`."""
        return {}

    def new_optimizer(self, parameters: ParamsT, lr: float) -> torch.optim.Optimizer:
        """Makes each of the agent's optimizers. If a schedule sets the rate, `lr` is its peak."""
        return Adam(parameters, lr)

    def _mask_in(self, rows: Tensors) -> tuple[Tensor, ...]:
        """The action mask as one argument or none, as a user's override may not take one."""
        return (rows[MASK],) if self.spaces.action_mask else ()

    def _optimizer_for(self, parameters: ParamsT, rate: float | Schedule) -> torch.optim.Optimizer:
        return with_step_count(self.new_optimizer(parameters, peak(rate)))

    @contextmanager
    def _following(
        self, rate: float | Schedule, *optimizers: torch.optim.Optimizer
    ) -> Iterator[None]:
        """Meanwhile, a schedule scales each group's rate. Checkpoints hold the unscaled ones."""
        scaled = optimizers if isinstance(rate, Schedule) else ()
        peaks = [(group, group["lr"]) for each in scaled for group in each.param_groups]
        for group, lr in peaks:
            group["lr"] = lr * self.scheduled(rate) / peak(rate)
        try:
            yield
        finally:
            for group, lr in peaks:
                group["lr"] = lr


def for_each_row(losses: Tensors, features: Tensor) -> Tensors:
    """A user's losses in the shape of the rows. Another shape would broadcast without a word."""
    for name, loss in losses.items():
        if loss.ndim and loss.shape != features.shape[:-1]:
            raise FrameworkError(
                f"The extra loss '{name}' has the shape {list(loss.shape)}. It must be one number, "
                f"or one for each row: {list(features.shape[:-1])}."
            )
    return {name: loss.float().expand(features.shape[:-1]) for name, loss in losses.items()}


def logged(losses: Tensors) -> Tensors:
    """The losses under the names of their metrics."""
    return {f"loss/{name}": loss for name, loss in losses.items()}
