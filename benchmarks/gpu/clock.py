"""Both ends of the line between the benchmark and the clock in a contender's process.

The line is two named pipes, because the clock may be in an environment's subprocess.
"""

import json
import os
import select
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from benchmarks.speed.training_runs import Clock

VARIABLE = "BENCHMARK_CLOCK"


class Line:
    """The benchmark's end. A contender finds its own through `variables`."""

    def __init__(self, folder: Path, untimed: int, each_round: int) -> None:
        self.variables = {VARIABLE: json.dumps([str(folder), untimed, each_round])}
        pipes = folder / "answers", folder / "turns"
        for pipe in pipes:
            os.mkfifo(pipe)
        # For reading and writing, since a pipe that is opened for one waits for the other end.
        self._answers, self._turns = (pipe.open("r+b", buffering=0) for pipe in pipes)

    def give_turn(self) -> None:
        self._turns.write(b"\n")

    def has_answer(self) -> bool:
        return bool(select.select([self._answers], [], [], 0)[0])

    def answer(self) -> float:
        return float(self._answers.readline())

    def close(self) -> None:
        self._answers.close()
        self._turns.close()


def claim_clock(finish_work: Callable[[], object]) -> Clock | None:
    """The contender's one clock, unless another of its environments has it."""
    folder, untimed, each_round = json.loads(os.environ[VARIABLE])
    try:
        Path(folder, "claimed").touch(exist_ok=False)
    except FileExistsError:
        return None
    answers, turns = Path(folder, "answers").open("w"), Path(folder, "turns").open()  # noqa: SIM115
    return Clock(untimed, each_round, answers, turns, finish_work)


class Clocked(gym.Wrapper):
    """Of environments that step together, the first to step times them all."""

    # Around any wrapper that is not Gymnasium's, the trainer swaps the global random generators at
    # each step. That is a large part of a fast step, which a run without the clock does not pay.
    __module__ = "gymnasium.wrappers"
    _has_stepped, _clock = False, None

    def step(self, action: Any) -> tuple:
        if not self._has_stepped:  # some are only made to read their spaces
            self._has_stepped, self._clock = True, claim_clock(_wait_for_gpu)
        if self._clock:
            self._clock.tick()
        return self.env.step(action)


def _wait_for_gpu() -> None:
    """Otherwise the updates that are still queued would run in the pause, untimed."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
