"""The metrics of updates, which stay on a GPU until they are needed, as reading waits for it."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from framework.errors import FrameworkError
from framework.report.metrics import Averages

_MOST_UPDATES = 10_000  # that are left unread, however rarely a run logs


class UnreadMetrics:
    def __init__(self, averages: Averages, waits: bool) -> None:
        """Unless it `waits`, each update's metrics go to `averages` at once."""
        self._averages, self._waits = averages, waits
        self._updates: list[tuple[int, list[str], torch.Tensor]] = []

    def add(self, metrics: Mapping[str, Any], step: int) -> None:
        numbers = {key: _number(key, metric) for key, metric in metrics.items()}
        if self._waits and len({number.device for number in numbers.values()}) == 1:
            stacked = torch.stack([number.detach().reshape(()) for number in numbers.values()])
            self._updates.append((step, list(numbers), stacked))
            if len(self._updates) == _MOST_UPDATES:
                self.read()
        else:
            self.read()
            self._count({key: float(number.item()) for key, number in numbers.items()}, step)

    def read(self) -> None:
        """Call it before a log line, an evaluation or a save. It refuses NaN and infinity."""
        updates, self._updates = self._updates, []
        for step, keys, values in updates:
            self._count(dict(zip(keys, values.tolist(), strict=True)), step)

    def _count(self, values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            if not math.isfinite(value):
                raise FrameworkError(
                    f"'{key}' became {value} at step {step}. No checkpoint holds it; resume from "
                    "the last one with a lower learning rate, or check the scale of the "
                    "observations."
                )
        self._averages.add(values)


def _number(key: str, metric: Any) -> torch.Tensor:
    tensor = torch.as_tensor(metric)
    if tensor.numel() != 1:
        raise FrameworkError(f"The metric '{key}' must be one number, not {list(tensor.shape)}.")
    return tensor
