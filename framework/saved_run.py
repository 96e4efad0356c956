"""`framework.load_run`: what a run's folder holds, as Python values."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.checkpoint import run_folder
from framework.config.mappings import Overrides, as_words
from framework.errors import CheckpointError
from framework.policy import Policy, load_policy


class SavedRun:
    """A run as it stood when `load_run` read it.

    Attributes:
        folder: The run's folder.
        config: Its config as nested dicts, as in `config["algo"]["lr"]`.
        metrics: An array for `"step"` and for each metric, with one entry for each logged step.
            It is NaN at the steps where that metric was not logged.
    """

    def __init__(self, folder: Path, overrides: Overrides = ()) -> None:
        self.folder, self._overrides = folder, as_words(overrides)
        self.config: dict[str, Any] = run_folder.read_config(folder)
        self.metrics: dict[str, NDArray[Any]] = _as_columns(run_folder.read_metrics(folder))

    @cached_property
    def policy(self) -> Policy:
        """That of the newest checkpoint, as `load_policy` gives it. It is loaded on first use."""
        return load_policy(self.folder, overrides=self._overrides)

    def curve(self, name: str = "episode/return") -> tuple[NDArray[Any], NDArray[Any]]:
        """The steps at which a metric was logged, and its values there."""
        if name not in self.metrics:
            raise KeyError(f"{self.folder} has not logged '{name}', only {list(self.metrics)}.")
        is_logged = ~np.isnan(self.metrics[name])
        return self.metrics["step"][is_logged], self.metrics[name][is_logged]

    def __repr__(self) -> str:
        return f"<run {self.folder} at step {max(self.metrics['step'], default=0)}>"


def load_run(path: str | Path, *, overrides: Overrides = ()) -> SavedRun:
    """The config, the metrics and the policy of the run in a folder. It may still be training.

    It needs neither the environment nor the callbacks. `overrides` go to `load_policy`.

    Raises:
        CheckpointError: The folder holds no run.
    """
    folder = Path(path).expanduser()
    if not run_folder.read_config(folder):
        fault = f"it has no readable {run_folder.CONFIG}" if folder.exists() else "it is not there"
        raise CheckpointError(
            f"'{folder}' is not a run's folder: {fault}. For one checkpoint, use load_policy."
        )
    return SavedRun(folder, overrides)


def _as_columns(lines: list[dict[str, Any]]) -> dict[str, NDArray[Any]]:
    names = dict.fromkeys(name for line in lines for name in line if name != "step")
    columns = {name: np.array([line.get(name, np.nan) for line in lines], float) for name in names}
    return {"step": np.array([line["step"] for line in lines], np.int64), **columns}
