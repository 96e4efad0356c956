"""Timing calls that are too short to time one by one."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

WARM_UP, ROUND = 0.02, 0.1  # seconds


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def spread(seconds: list[float]) -> str:
    return f"{duration(min(seconds))} to {duration(max(seconds))}"


def flush(folder: Path) -> None:
    """Write a folder's mapped files to the disk now, and not while something is being timed."""
    for path in folder.rglob("*.memmap"):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def repeat(call: Callable[[], object], seconds: float) -> float:
    """The mean seconds of a call. It doubles the calls, so that the clock is rarely read."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        for _ in range(count + 1):
            call()
        count += count + 1
    return elapsed / count


def rounds_of(call: Callable[[], object]) -> Iterator[float]:
    while True:
        repeat(call, WARM_UP)  # the contender before has pushed this one out of the caches
        yield repeat(call, ROUND)
