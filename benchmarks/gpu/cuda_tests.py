"""The tests that need a GPU."""

import time
from pathlib import Path

from tests.runs import ROOT

from .job import Job, JobError
from .options import Options

TITLE = "Tests"


def run(options: Options, folder: Path) -> None:
    workers = 0 if options.is_rehearsal else 6
    command = ["pytest", str(ROOT / "tests" / "cuda"), "-q", "--tb=short", f"-n={workers}"]
    with Job(command, folder / "log") as job:
        try:
            job.wait_until(job.has_ended, time.monotonic() + options.time_limit)
        except JobError:
            print("**Out of time.**\n")
        print(f"```\n{job.output().strip()}\n```")
