"""The base class of the built-in agents: where a user's encoder, loss and optimizer go in."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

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

log = logging.getLogger("framework")


class BuiltInAgent(RenamedMethods, Agent):
    """An agent whose subclasses may override `extra_losses` and `new_optimizer`."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Agent.Settings):
        lr: ScheduledPositive
        encoder: Factory | None = None

    _rates: Sequence[float] = ()  # as `_set_rates` left them
    _has_warned = False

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

    def _set_rates(self, groups: list[dict[str, Any]], rates: list[float]) -> None:
        """Sets each group's rate for an update, and warns once if that undoes another's change."""
        if any(group["lr"] != rate for group, rate in zip(groups, self._rates, strict=False)):
            self._warn_of_undone_rate()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        vars(self)["_rates"] = rates  # `nn.Module` is slow to set it

    def _warn_of_undone_rate(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s sets a group's 'lr' before each update, which has undone a change to it. "
                "Change the group's 'initial_lr' instead.",
                type(self).__name__,
            )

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


def with_extra(ours: Tensors, extra: Tensors) -> Tensors:
    """Joins a user's losses, or their metrics, to ours, none of which they may replace."""
    for name in extra.keys() & ours.keys():
        raise FrameworkError(
            f"The agent has a '{name}' of its own. Give the extra loss another name."
        )
    return ours | extra


def logged(losses: Tensors) -> Tensors:
    """The losses under the names of their metrics."""
    return {f"loss/{name}": loss for name, loss in losses.items()}
