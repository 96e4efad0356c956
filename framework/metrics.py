"""Measures a run, and writes `metrics.jsonl` and TensorBoard events."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.loggers.logger import Logger
from lightning.fabric.loggers.tensorboard import TensorBoardLogger

from framework.config.schema import LoggerConfig

METRICS = "metrics.jsonl"


class Averages:
    """The mean of each metric since the last `pop`."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            total, count = self.sums.get(key, (0.0, 0))
            self.sums[key] = total + value, count + 1

    def pop(self) -> dict[str, float]:
        sums, self.sums = self.sums, {}
        return {key: total / count for key, (total, count) in sums.items()}


class Stopwatch:
    """Splits the wall time of a run among its activities."""

    def __init__(self) -> None:
        activities = ("env", "act", "store", "sample", "update", "eval", "log", "checkpoint")
        self.seconds = dict.fromkeys(activities, 0.0)
        self.start()

    def start(self) -> None:
        self._last = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Count the time since the last lap as `activity`."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._last
        self._last = now

    def metrics(self) -> dict[str, float]:
        seconds = self.seconds | {"total": sum(self.seconds.values())}
        return {f"time/{activity}": round(value, 4) for activity, value in seconds.items()}


class MetricsLog:
    """One line a step. Opening it drops what an earlier process logged after `step`."""

    def __init__(
        self, folder: Path, config: LoggerConfig, step: int, parent: Path | None = None
    ) -> None:
        """A fork begins with the history of the run in `parent`."""
        self._loggers: list[Logger] = []
        if config.name == "tensorboard":
            # `purge_step` makes TensorBoard forget the events from that step on.
            logger = TensorBoardLogger(folder, "", "", purge_step=step + 1 if step else 0)
            self._loggers.append(logger)
        path = folder / METRICS
        path.touch()
        self._file = path.open("r+b")
        self.last: dict[str, Any] = {}
        self._last_offset = end = 0
        for line, record in _read((parent or folder) / METRICS, step):
            if parent:
                self.write(record["step"], record)
            self.last, self._last_offset, end = record, end, end + len(line)
        self._file.truncate(end)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Add a line, or add to the last one if it is of the same step."""
        if self.last.get("step") != step:
            self.last, self._last_offset = {"step": step}, self._file.seek(0, os.SEEK_END)
        new = {key: value for key, value in values.items() if key not in self.last}
        self.last |= new
        self._file.seek(self._last_offset)
        self._file.write(json.dumps(self.last).encode() + b"\n")
        self._file.flush()
        for logger in self._loggers:
            logger.log_metrics(new, step)

    def sync(self) -> None:
        """Make the lines so far at least as durable as the checkpoint that follows them."""
        os.fsync(self._file.fileno())
        for logger in self._loggers:
            logger.save()

    def close(self) -> None:
        self._file.close()
        for logger in self._loggers:
            logger.finalize("success")


def _read(path: Path, up_to: int) -> list[tuple[bytes, dict[str, Any]]]:
    """The lines up to a step. A kill may have torn the last one."""
    lines = []
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if record is None or record["step"] > up_to or not line.endswith(b"\n"):
            break
        lines.append((line, record))
    return lines
