"""What a person sees: messages, the summary and progress bars."""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from framework.system import notebook
from framework.system.output import guarding_output, has_stdout_failed

# Paths and ids are the user's text, so nothing is read as markup, and nothing is wrapped.
# In a notebook too they are plain text, where Rich would make an output of each line.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


class Messages(logging.Handler):
    """A quiet console shows only warnings that may be this rank's alone, once `rank` is set."""

    rank = 0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and (self.rank or not console.quiet):
            origin = f" on rank {self.rank}" if self.rank else ""
            print(f"Warning{origin}: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            console.print(record.getMessage())
            if has_stdout_failed() and not console.quiet:  # it may say how to resume
                print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def showing_messages(quiet: bool = False) -> Iterator[Messages]:
    """Print what the `framework` logger is told, and keep Lightning's chatter out.

    All ranks but the first are `quiet`, as they would say the same.
    """
    ours, theirs = logging.getLogger("framework"), logging.getLogger("lightning_fabric")
    levels, flags = (ours.level, theirs.level), (ours.propagate, console.quiet)
    ours.addHandler(messages := Messages())
    ours.setLevel(ours.level or logging.INFO)
    theirs.setLevel(logging.WARNING)
    ours.propagate, console.quiet = False, quiet
    try:
        with guarding_output():
            yield messages
    finally:
        ours.removeHandler(messages)
        ours.setLevel(levels[0])
        theirs.setLevel(levels[1])
        ours.propagate, console.quiet = flags


def table(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


class _Meter:
    """A bar on a terminal or in a notebook, and else lines. It first shows after `wait` seconds."""

    def __init__(self, wait: float, transient: bool) -> None:
        columns = BarColumn(bar_width=20), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, transient=transient, auto_refresh=False)
        self._task, self._due_at = self._bar.add_task(""), time.monotonic() + wait
        self._in_notebook = notebook.NotebookBar() if notebook.is_kernel() else None
        self._is_transient = transient

    def close(self) -> None:
        if self._in_notebook and self._is_transient:
            self._in_notebook.erase()
        if self._bar.live.is_started:
            self._bar.stop()

    def _draw(self, done: int, total: int, text: str) -> None:
        self._due_at = time.monotonic() + _interval()
        if self._in_notebook:
            self._in_notebook.draw(done, total, text)
        elif _is_terminal():
            self._bar.start()
            self._bar.update(self._task, completed=done, total=total, description=text)
            self._bar.refresh()
        else:
            console.print(text)


class TrainingProgress(_Meter):
    def __init__(self, step: int, total: int) -> None:
        super().__init__(_interval(), transient=False)
        self.returns: deque[float] = deque(maxlen=20)
        self._total, self._history = total, deque([(time.monotonic(), step)], maxlen=60)

    def show(self, step: int, last: bool = False) -> None:
        if (now := time.monotonic()) < self._due_at and not last:
            return
        then, earlier = self._history[0]
        self._history.append((now, step))
        speed = (step - earlier) / max(now - then, 1e-9)
        text = f"step {step:,}/{self._total:,}  {speed:,.0f}/s"
        if self.returns:
            text += f"  return {sum(self.returns) / len(self.returns):.1f}"
        if speed and not last:
            text += f"  {timedelta(seconds=round((self._total - step) / speed))} left"
        self._draw(step, self._total, text)


class TransferProgress(_Meter):
    """A buffer's `progress` callback, which shows itself only if the work is long."""

    def __init__(self, label: str) -> None:
        super().__init__(wait=1.0, transient=True)
        self._label = label

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due_at:
            self._draw(done, total, f"{self._label}: {done / max(total, 1):.0%}")


def _is_terminal() -> bool:
    return console.is_terminal and not notebook.is_piped_to_notebook()


def _interval() -> float:
    return 0.5 if notebook.is_kernel() or _is_terminal() else 10.0
