"""Turns a request to stop into a flag, so that the loop can checkpoint first."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")  # not every system has all
STOP_SIGNALS = [number for number in signal.Signals if number.name in _STOP_NAMES]


class StopRequest:
    """Inside `with`, `received` becomes the number of the first signal. A second Ctrl-C raises.

    A child process is `patient` and never raises, as it may get one Ctrl-C by two ways.
    """

    def __init__(self, patient: bool = False) -> None:
        self._patient = patient
        self.received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it can have handlers
            numbers = [number for number in STOP_SIGNALS if not _is_under_nohup(number)]
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def is_requested(self) -> bool:
        return bool(self.received)

    def is_due(self, started_at: float, max_time: float | None) -> bool:
        """Whether a signal has come, or the time is up."""
        is_late = max_time is not None and time.monotonic() - started_at >= max_time
        return is_late or self.is_requested()

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received and number == signal.SIGINT and not self._patient:
            raise KeyboardInterrupt
        self.received = self.received or number


def _is_under_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
