"""Keeps the present value of each of an agent's schedules on its device, where graphs read it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from framework.config.schedule import Schedule
from framework.errors import FrameworkError


class Schedules:
    """The schedules among an agent's settings. They follow its progress, and so save no state."""

    def __init__(self, settings: Any) -> None:
        found = dict(_find(settings))
        self._settings, self._names, self._schedules = settings, list(found), list(found.values())
        self.values = torch.zeros(len(found))

    def advance(self, progress: float) -> None:
        for index, schedule in enumerate(self._schedules):
            self.values[index].fill_(self.number(schedule, progress))

    def number(self, schedule: Schedule, progress: float) -> float:
        total_steps = self._settings.total_steps
        return schedule.at(round(progress * total_steps), total_steps)

    def tensor(self, setting: float | Schedule) -> float | Tensor:
        """A schedule's present value, which changes in place. A number stays as it is."""
        if not isinstance(setting, Schedule):
            return setting
        for index, schedule in enumerate(self._schedules):
            if schedule is setting:
                return self.values[index]
        raise FrameworkError(f"{setting} has no tensor, as it is not one of the agent's settings.")

    def metrics(self) -> dict[str, Tensor]:
        return {f"schedule/{name}": self.values[index] for index, name in enumerate(self._names)}


def _find(settings: Any, prefix: str = "") -> Iterator[tuple[str, Schedule]]:
    for field in dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ():
        value = getattr(settings, field.name, None)
        if isinstance(value, Schedule):
            yield prefix + field.name, value
        else:
            yield from _find(value, f"{prefix}{field.name}.")
