"""Trains in a temporary folder, for the sake of the run's metrics."""

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

import framework

Lines = list[dict[str, float]]
Table = Iterator[list[str]]  # the cells of the header, and then of each row


def in_this_process(words: list[str]) -> None:
    with redirect_stdout(io.StringIO()):
        framework.train(words)


def in_a_new_process(words: list[str]) -> None:
    command = [sys.executable, "-m", "framework", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def metrics_of(overrides: str, train: Callable[[list[str]], None] = in_this_process) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        train([*overrides.split(), f"run_dir={folder}/run"])
        return list(map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines()))


def steps_a_second(lines: Lines) -> float:
    """Over the second half of the lines, by when all has warmed up."""
    first, last = lines[(len(lines) - 1) // 2], lines[-1]
    return (last["step"] - first["step"]) / (last["time/total"] - first["time/total"])
