"""A process whose output goes to a file, and whose failure fits in a table's cell."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

POLL = 0.02  # seconds
SHOWN_LINES = 30


class JobError(Exception):
    """A process failed or ran out of time."""


class Job:
    """`python -m` with `command`. Leaving its `with` block kills it."""

    def __init__(self, command: list[str], log: Path, **variables: str) -> None:
        self._log, self._name = log, " ".join(command)
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", *command],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait_until(self, condition: Callable[[], object], deadline: float) -> None:
        """Raises `JobError` if the process ends, or `time.monotonic` passes `deadline`, before."""
        while True:
            has_ended = self.has_ended()  # read first, as its last act may meet the condition
            if condition():
                return
            if has_ended:
                raise self._failure()
            if time.monotonic() > deadline:
                self.kill()
                raise self._failure("out of time")
            time.sleep(POLL)

    def finish(self, deadline: float) -> None:
        self.wait_until(lambda: self._process.poll() == 0, deadline)

    def kill(self) -> None:
        """With its environments and its compiler's workers."""
        with suppress(psutil.NoSuchProcess):
            children = [] if self.has_ended() else psutil.Process(self._process.pid).children(True)
            self._process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.wait()

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def warnings(self) -> list[str]:
        """Ours. One may say that the run went on without graphs, or uncompiled."""
        return re.findall(r"^Warning: .*", self.output(), re.MULTILINE)

    def _failure(self, cause: str | None = None) -> JobError:
        lines = self.output().strip().splitlines()[-SHOWN_LINES:]
        cause = cause or f"exit code {self._process.returncode}"
        print("\n".join([f"--- {cause}: {self._name}", *lines]), file=sys.stderr)
        errors = [line for line in lines if re.match(r"[\w.]*Error\b", line)]
        return JobError(": ".join([cause, *(errors or lines)[-1:]]))
