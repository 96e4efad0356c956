"""Whether a run comes out the same, bit for bit, when it is repeated, killed, or run eagerly.

Weights, optimizers, the buffer and the metrics are compared.
"""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests import runs

from .job import Job, JobError
from .options import BOXING, GRAPHS, TINY_DREAMER, TINY_PPO, TINY_SAC, TUNED, Options
from .table import join_notes, print_header, print_row

TITLE = "Exactness"
DREAMER = f"{BOXING} algo=dreamer_v3_12m buffer.size=2000"


class Case(NamedTuple):
    overrides: str
    tiny: str
    steps: int
    tiny_steps: int


CASES = {
    "dreamer_v3": Case(f"{DREAMER} {TUNED}", TINY_DREAMER, 600, 120),
    "dreamer_v3_uncompiled": Case(f"{DREAMER} {GRAPHS}", TINY_DREAMER, 600, 120),
    "sac": Case(f"exp=sac {TUNED}", TINY_SAC, 2000, 400),
    "ppo_atari": Case(f"exp=ppo_atari {TUNED}", TINY_PPO, 8192, 256),
}


class Comparison:
    """The runs of one case, which start at once."""

    def __init__(self, case: Case, options: Options, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack, self._jobs = folder, stack, {}
        self._deadline = time.monotonic() + options.time_limit
        total = self._total = case.tiny_steps if options.is_rehearsal else case.steps
        schedule = f"algo.total_steps={total} checkpoint.every={total // 5}"
        schedule += f" logger.every={total // 20} logger=none"
        if case.overrides.startswith(DREAMER):
            schedule += f" algo.learning_starts={total // 4}"
        words = options.words(f"{case.overrides} {schedule}", case.tiny)
        folder.mkdir()
        self._start("first", words)
        # A cache of its own, or it would take over the first run's choice of kernels.
        self._start("repeated", words, TORCHINDUCTOR_CACHE_DIR=str(folder / "cache"))
        self._start("killed", words)
        self._start("eager", [*words, "algo.graphs=False"])

    def cells(self) -> list[object]:
        try:
            step = self._kill_and_resume()
            resumed = f"from step {step}: {self._compare('resumed', 'killed')}"
        except JobError as error:
            resumed = _failed(error)
        results = self._compare("repeated", "repeated"), resumed, self._compare("eager", "eager")
        warnings = [warning for job in self._jobs.values() for warning in job.warnings()]
        return [self._total, *results, join_notes(warnings)]

    def _start(self, name: str, words: list[str], **variables: str) -> None:
        command = ["framework", *words, f"run_dir={self._folder / name}"]
        job = Job(command, self._folder / f"{name}.log", **variables)
        self._jobs[name] = self._stack.enter_context(job)

    def _kill_and_resume(self) -> int:
        """Kill a run once it has a checkpoint with updates in it. Returns that one's step."""
        job, run = self._jobs["killed"], self._folder / "killed"
        job.wait_until(lambda: max(runs.steps(run), default=0) > self._total / 3, self._deadline)
        job.kill()
        if (step := runs.steps(run)[-1]) >= self._total:
            raise JobError("the run ended before it could be killed")
        command = ["framework", f"checkpoint.resume_from={run}"]
        self._jobs["resumed"] = self._stack.enter_context(
            Job(command, run.with_name("resumed.log"))
        )
        return step

    def _compare(self, job: str, run: str) -> str:
        try:
            self._jobs["first"].finish(self._deadline)
            self._jobs[job].finish(self._deadline)
            keys = runs.differences(self._folder / "first", self._folder / run)
        except Exception as error:  # a checkpoint that cannot be read is a result too
            return _failed(error)
        return f"**{len(keys)} differ**: {_first_of_each_kind(keys)}" if keys else "identical"


def _failed(error: Exception) -> str:
    return join_notes([f"**Failed**, {error}"])


def _first_of_each_kind(keys: list[str]) -> str:
    """The first differing line of metrics tells when two runs parted."""
    firsts = {key.split("/")[1]: key for key in reversed(keys)}
    return ", ".join(f"`{key}`" for key in reversed(firsts.values()))


def run(options: Options, folder: Path) -> None:
    print_header("Case", "Steps", "Repeated", "Killed and resumed", "Without graphs", "Notes")
    # The pool is left last, as its threads wait for the processes.
    with ThreadPoolExecutor(len(CASES)) as pool, ExitStack() as stack:
        names = {
            pool.submit(Comparison(case, options, folder / name, stack).cells): name
            for name, case in CASES.items()
            if name in options.rows
        }
        for future in as_completed(names):
            print_row(f"`{names[future]}`", *future.result())
