"""Measures a run, and writes that to `metrics.jsonl` and to its logger."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from lightning_fabric.utilities import rank_zero_only
from numpy.typing import NDArray
from PIL import Image

from framework.checkpoint.run_folder import METRICS, PICTURES, safe_name
from framework.config.schema import Config
from framework.errors import ConfigError, FrameworkError
from framework.report.loggers import LOGGERS, Logger, Outcome
from framework.state import randomness
from sheeprl_buffers.system import sync_file

log = logging.getLogger(__name__)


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

    def state_dict(self) -> dict[str, float]:
        return dict(self.seconds)

    def load_state_dict(self, seconds: dict[str, float]) -> None:
        self.seconds |= seconds

    def metrics(self) -> dict[str, float]:
        seconds = self.seconds | {"total": sum(self.seconds.values())}
        return {f"time/{activity}": round(value, 4) for activity, value in seconds.items()}


class MetricsLog:
    """One line a step. Opening it drops what an earlier process logged after `step`.

    Attributes:
        outcome: What the logger is told on leaving `with`, unless an exception says otherwise.
    """

    def __init__(self, folder: Path, config: Config, step: int, parent: Path | None = None) -> None:
        """A fork begins with the history of the run in `parent`."""
        folder = self._folder = folder.absolute()  # a logger's own process may be elsewhere
        self._name, self._has_logger_failed = config.logger.name, False
        self.outcome: Outcome = "finished"
        earlier = list(_read_lines((parent or folder) / METRICS, step))
        history = [line for *_, line in earlier]
        try:
            with _isolating_logger():
                self._logger = LOGGERS[self._name](folder, config, step, history)
        except FrameworkError:
            raise
        except Exception as error:
            raise ConfigError(f"logger={self._name} cannot start: {error}") from error
        (folder / METRICS).touch()
        self._file = (folder / METRICS).open("r+b", buffering=0)
        # The file's lines from `_offset` on. The last may still grow, and others wait for space.
        self._offset, end, _ = earlier[-1] if earlier and not parent else (0, 0, None)
        self._pending = history if parent else history[-1:]
        self._file.truncate(end)

    def line(self, step: int) -> dict[str, Any]:
        """What has been logged for `step`, if no later one has been."""
        return self._pending[-1] if self._pending and self._pending[-1]["step"] == step else {}

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Add a line, or add to the last one if it is of the same step."""
        if not self.line(step):
            self._pending.append({"step": step})
        new = {key: value for key, value in values.items() if key not in self._pending[-1]}
        self._pending[-1] |= new
        with suppress(OSError):  # `sync` tries again, and reports it
            self._flush()
        self._call_logger(lambda logger: logger.log({"step": step} | new))

    def show(self, step: int, name: str, pixels: NDArray[np.uint8]) -> None:
        file = self._folder / PICTURES / f"{safe_name(name)}_step_{step}.png"
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(file)
        self._call_logger(lambda logger: logger.log_picture(step, name, file))

    def sync(self) -> None:
        """Make the lines so far at least as durable as the checkpoint that follows them."""
        self._flush()
        self._file.truncate()
        sync_file(self._file)
        self._call_logger(lambda logger: logger.flush())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.outcome = "failed" if isinstance(error, Exception) else "stopped"
        self._file.close()
        if self._has_logger_failed:  # it may still take the outcome, and its warning was given
            with suppress(Exception), _isolating_logger():
                self._logger.close(self.outcome)
        self._call_logger(lambda logger: logger.close(self.outcome))

    def _flush(self) -> None:
        lines = [json.dumps(record).encode() + b"\n" for record in self._pending]
        data = b"".join(lines)
        self._file.seek(self._offset)
        while data:
            data = data[self._file.write(data) :]
        self._offset += sum(map(len, lines[:-1]))
        del self._pending[:-1]

    def _call_logger(self, action: Callable[[Logger], None]) -> None:
        """A logger's failure must not end the run."""
        try:
            if not self._has_logger_failed:
                with _isolating_logger():
                    action(self._logger)
        except Exception as error:
            self._has_logger_failed, cause = True, error.__cause__ or error
            log.warning("logger=%s has stopped (%s). %s goes on.", self._name, cause, METRICS)


@contextmanager
def _isolating_logger() -> Iterator[None]:
    """The random numbers that a logger draws must not change the run.

    Lightning's loggers are silent unless `SLURM_PROCID` and the like are 0, but each task of one
    `srun` may be a run of its own.
    """
    lightning: Any = rank_zero_only
    rank, lightning.rank = lightning.rank, 0
    try:
        with randomness.preserved():
            yield
    finally:
        lightning.rank = rank


def _read_lines(path: Path, up_to: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The start, end and content of the readable lines up to a step."""
    end = 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        end += len(line)
        with suppress(ValueError, LookupError, TypeError):  # a kill or a person has torn it
            if (record := json.loads(line))["step"] <= up_to and line.endswith(b"\n"):
                yield end - len(line), end, record
