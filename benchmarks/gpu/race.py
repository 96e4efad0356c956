"""Times rows of contenders. All warm up at once, and then each has the GPU to itself in turn."""

import re
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from benchmarks.speed.timing import duration, spread

from .clock import Line
from .job import Job, JobError
from .options import Options
from .rows import Contender, Row
from .table import join_notes, print_header, print_row

ROUND_LIMIT = 60  # seconds
OUT_OF_MEMORY = re.compile(r"out of (GPU )?memory|RESOURCE_EXHAUSTED|ALLOC_FAILED", re.IGNORECASE)
COLUMNS = "Work", "Contender", "Parameters", "Median", "Fastest to slowest round", "A second"
COLUMNS += "Ready after", "Target", "Notes"


class Runner:
    """A contender's process, and what it has measured."""

    def __init__(self, contender: Contender, root: Path, stack: ExitStack) -> None:
        self.contender, self._started = contender, time.monotonic()
        self.seconds: list[float] = []  # of a unit of work, in each round
        self.ready_after = 0.0
        self.failure: str | None = None
        folder = Path(tempfile.mkdtemp(dir=root))
        self._line = Line(folder, contender.untimed, contender.each_round)
        stack.enter_context(closing(self._line))
        command = contender.command + [f"run_dir={folder / 'run'}"] * (not contender.peer)
        self.job = stack.enter_context(Job(command, folder / "log", **self._line.variables))

    def warm_up(self, deadline: float) -> None:
        self._answer(deadline)
        self.ready_after = time.monotonic() - self._started

    def time_round(self) -> None:
        if not self.failure:
            self._line.give_turn()
            if seconds := self._answer(time.monotonic() + ROUND_LIMIT):
                self.seconds.append(seconds / self.contender.work_per_step)

    def lacked_memory(self) -> bool:
        return bool(OUT_OF_MEMORY.search(self.job.output()))

    def notes(self) -> list[str]:
        return [f"**Failed**, {self.failure}"] * bool(self.failure) + self.job.warnings()

    def figures(self) -> list[str]:
        count = re.search(r"([\d,]+) parameters", self.job.output())
        if not self.seconds:
            return [""] * 5
        median = statistics.median(self.seconds)
        times = duration(median), spread(self.seconds), f"{1 / median:,.1f}"
        return [count[1] if count else "", *times, f"{self.ready_after:.0f} s"]

    def _answer(self, deadline: float) -> float | None:
        try:
            self.job.wait_until(self._line.has_answer, deadline)
        except JobError as error:
            self.failure = str(error)
            return None
        return self._line.answer()


def race(rows: list[Row], options: Options, root: Path) -> None:
    print_header(*COLUMNS)
    deadline = time.monotonic() + options.time_limit
    # The pool is left last, as its threads wait for the processes.
    with ThreadPoolExecutor(max_workers=64) as pool, ExitStack() as stack:

        def warm_up(runners: Iterable[Runner]) -> None:
            list(pool.map(lambda runner: runner.warm_up(deadline), runners))

        fields = [
            {name: Runner(each, root, stack) for name, each in _entrants(row, options).items()}
            for row in rows
        ]
        warm_up(runner for field in fields for runner in field.values())
        for row, field in zip(rows, fields, strict=True):
            # Together they may not fit in the GPU. Those get another try once the rest have left.
            crowded = [name for name, runner in field.items() if runner.lacked_memory()]
            for name in crowded:
                field[name].job.kill()
            _take_turns([field[name] for name in field if name not in crowded], options.rounds)
            again = {name: Runner(row.contenders[name], root, stack) for name in crowded}
            warm_up(again.values())
            _take_turns(list(again.values()), options.rounds)
            _report(row, field | again)


def _entrants(row: Row, options: Options) -> dict[str, Contender]:
    return {
        name: contender
        for name, contender in row.contenders.items()
        if _is_installed(contender) and not any(word in name for word in options.without)
    }


def _is_installed(contender: Contender) -> bool:
    return not contender.peer or bool(find_spec(contender.peer))


def _take_turns(runners: list[Runner], rounds: int) -> None:
    for runner in runners * rounds:
        runner.time_round()
    for runner in runners:
        runner.job.kill()


def _report(row: Row, field: dict[str, Runner]) -> None:
    medians = {
        name: statistics.median(each.seconds) for name, each in field.items() if each.seconds
    }
    peers = [name for name, contender in row.contenders.items() if contender.peer]
    for place, (name, contender) in enumerate(row.contenders.items()):
        if runner := field.get(name):
            aims = [aim for aim in row.targets if aim.who == name and name in medians]
            verdicts = "; ".join(aim.verdict(medians, peers) for aim in aims)
            cells = [*runner.figures(), verdicts, join_notes(runner.notes())]
        else:
            cells = [""] * 6 + ["Skipped" if _is_installed(contender) else "Not installed"]
        print_row("" if place else row.work, name, *cells)
