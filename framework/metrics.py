"""Measures a run, and writes `metrics.jsonl` and TensorBoard events."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_fabric.loggers.tensorboard import TensorBoardLogger

from framework.config.schema import LoggerConfig
from framework.ranks import Ranks
from framework.run_folder import METRICS

log = logging.getLogger(__name__)


class Averages:
    """Sums each metric since the last `pop`."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, int]] = {}  # a total, and how many values it is of

    def add(self, values: Mapping[str, float], count: int = 1) -> None:
        for key, value in values.items():
            total, earlier = self.sums.get(key, (0.0, 0))
            self.sums[key] = total + value, earlier + count

    def pop(self, ranks: Ranks) -> dict[str, float]:
        """The means over all ranks' values, and the count of episodes."""
        merged, own, self.sums = Averages(), self.sums, {}
        for sums in ranks.gather(own):
            for key, (total, count) in sums.items():
                merged.add({key: total}, count)
        means = {key: total / count for key, (total, count) in merged.sums.items()}
        return means | {"episode/count": merged.sums.get("episode/return", (0, 0))[1]}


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
        self._board: TensorBoardLogger | None = None
        if config.name == "tensorboard":
            # `purge_step` makes TensorBoard forget the events from that step on.
            self._board = TensorBoardLogger(folder, "", "", purge_step=step + 1 if step else 0)
        (folder / METRICS).touch()
        self._file = (folder / METRICS).open("r+b", buffering=0)
        # The file's lines from `_offset` on. The last may still grow, and others wait for space.
        self._open: list[dict[str, Any]] = []
        self._offset = end = 0
        for offset, after, record in _read((parent or folder) / METRICS, step):
            if parent:
                self.write(record["step"], record)
            else:
                self._open, self._offset, end = [record], offset, after
        if not parent:
            self._file.truncate(end)

    def line(self, step: int) -> dict[str, Any]:
        """What has been logged for `step`, if no later one has been."""
        return self._open[-1] if self._open and self._open[-1]["step"] == step else {}

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Add a line, or add to the last one if it is of the same step."""
        if not self.line(step):
            self._open.append({"step": step})
        new = {key: value for key, value in values.items() if key not in self._open[-1]}
        self._open[-1] |= new
        with suppress(OSError):  # `sync` tries again, and reports it
            self._flush()
        self._tell_board(lambda board: board.log_metrics(new, step))

    def sync(self) -> None:
        """Make the lines so far at least as durable as the checkpoint that follows them."""
        self._flush()
        self._file.truncate()
        os.fsync(self._file.fileno())
        self._tell_board(lambda board: board.save())

    def close(self) -> None:
        self._file.close()
        self._tell_board(lambda board: board.finalize("success"))

    def _flush(self) -> None:
        lines = [json.dumps(record).encode() + b"\n" for record in self._open]
        data = b"".join(lines)
        self._file.seek(self._offset)
        while data:
            data = data[self._file.write(data) :]
        self._offset += sum(map(len, lines[:-1]))
        del self._open[:-1]

    def _tell_board(self, action: Callable[[TensorBoardLogger], None]) -> None:
        try:
            if self._board:
                action(self._board)
        except (OSError, ValueError) as raised:
            error = raised.__cause__ or raised  # Lightning calls a failed write a bad value
            if not isinstance(error, OSError):
                raise
            self._board = None
            log.warning("TensorBoard logging has stopped (%s). %s goes on.", error, METRICS)


def _read(path: Path, up_to: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The start, end and content of the readable lines up to a step."""
    end = 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        end += len(line)
        with suppress(ValueError, LookupError, TypeError):  # a kill or a person has torn it
            if (record := json.loads(line))["step"] <= up_to and line.endswith(b"\n"):
                yield end - len(line), end, record
