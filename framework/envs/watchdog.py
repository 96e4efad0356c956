"""Notices an environment that hangs, in this process or in a child.

Every call into an environment goes through its `HangGuard`, which only counts the calls. A
`Watchdog` thread reads the counts, and takes one that stands still during a call for a hang.
"""

import ctypes
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawValue
from typing import Any, NoReturn, Self, TypeVar

from framework.config.schema import EnvConfig
from framework.errors import FrameworkError
from framework.system.signals import STOP_SIGNALS

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_AFTER_HANG = 3.0  # for a call once another has hung, as they may share a simulator
SECONDS_TO_UNWIND = 3.0  # for a call in this process, once it has been interrupted
_SECONDS_PER_CHECK = 0.25
_IDLE, _TIMED, _UNTIMED = range(3)
_CURRENT: ContextVar["Watchdog | None"] = ContextVar("watchdog", default=None)
_EXITING = threading.Lock()  # never released by a watchdog that has given up on the main thread


class HangError(FrameworkError):
    """An environment did not answer in time."""


class _Interrupt(BaseException):
    """Not an `Exception`, which an environment that retries would catch."""


@dataclass(slots=True)
class _Call:
    """The latest call into an environment."""

    number: int = 0
    kind: int = _IDLE


class _SharedCall(ctypes.Structure):
    """A `_Call` in memory that two processes share."""

    _fields_ = (("number", ctypes.c_int64), ("kind", ctypes.c_int64))


class HangGuard:
    """Lets the current `Watchdog`, if there is one, time the calls into one environment.

    A call in this process that takes too long is interrupted. For an environment in a child
    process, make the guard `remote` and hand it to the child. The watchdog cannot interrupt such a
    call, so whoever waits for the child must check `hang`.

    Attributes:
        name: What messages call the environment.
        hang: Set, for good, once a call has taken too long.
    """

    def __init__(self, name: str, remote: bool = False) -> None:
        self.name, self.remote = name, remote
        self.hang: HangError | None = None
        self._call: Any = RawValue(_SharedCall) if remote else _Call()
        if watchdog := _CURRENT.get():
            watchdog.watch(self)

    def begin(self, timed: bool = True) -> None:
        """Mark the start of a call. `env.timeout` limits it if `timed`, a stop request always."""
        self._call.number += 1
        self._call.kind = _TIMED if timed else _UNTIMED

    def end(self) -> None:
        self._call.kind = _IDLE

    def call(self, function: Callable[..., T], *arguments: Any, timed: bool = True) -> T:
        """Return `function(*arguments)`, or raise a `HangError` if that takes too long."""
        results: dict[int, T] = {}
        HangGuard.call_each([self], lambda _: function(*arguments), results, timed)
        return results[0]

    @staticmethod
    def call_each(
        guards: Sequence["HangGuard"],
        function: Callable[[int], T],
        results: dict[int, T],
        timed: bool = True,
    ) -> None:
        """Add `function(i)` to `results` for each `i` that it lacks, until a call hangs."""
        kind = _TIMED if timed else _UNTIMED
        for i, guard in enumerate(guards):
            if i in results:
                continue
            call = guard._call  # `begin` and `end` are written out, as this runs for every step
            try:
                call.number += 1
                call.kind = kind
                if not guard.hang:
                    result = function(i)
                call.kind = _IDLE
            except BaseException:  # an interrupted environment may raise anything
                call.kind = _IDLE
                if not guard.hang:
                    raise
            if guard.hang:
                with _EXITING:
                    raise guard.hang
            results[i] = result

    @property
    def is_in_call(self) -> bool:
        return bool(self._call.kind != _IDLE)

    def current_call(self) -> tuple[int, int]:
        """Return the number of the latest call, and its kind: idle, timed or untimed."""
        return self._call.number, self._call.kind


def close_guarded(name: str, close: Callable[[], None]) -> bool:
    """Close an environment of this process. If that hangs, warn and return False."""
    try:
        HangGuard(name).call(close)
    except HangError as error:
        log.warning("%s It was being closed.", error)
        return False
    return True


@contextmanager
def rescuing(rescue: Callable[[], None] | None) -> Iterator[None]:
    """Inside `with`, the current watchdog calls `rescue` before it ends the process."""
    if watchdog := _CURRENT.get():
        watchdog.rescue = rescue
    try:
        yield
    finally:
        if watchdog:
            watchdog.rescue = None


@dataclass
class _Watch:
    """How long the watchdog has seen one call go on."""

    guard: HangGuard
    call: tuple[int, int] = (0, _IDLE)
    seconds: float = 0.0
    seconds_after_stop: float = 0.0
    seconds_after_hang: float = 0.0
    signal: int = 0  # Python runs no handler until native code returns, so we note it ourselves


class Watchdog:
    """Inside `with`, a thread enforces `env.timeout` and stop requests on each new `HangGuard`.

    Native code may never return to be interrupted. The watchdog then ends the process, after
    calling `rescue` on another thread.
    """

    def __init__(self, config: EnvConfig, must_stop: Callable[[], bool] = bool) -> None:
        self.rescue: Callable[[], None] | None = None
        self._config, self._must_stop = config, must_stop
        self._watches: dict[str, _Watch] = {}
        self._has_hung = False
        is_main = threading.current_thread() is threading.main_thread()
        self._can_interrupt = is_main and os.name == "posix"

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            reader, writer = map(stack.enter_context, socket.socketpair())
            if self._can_interrupt:
                handler = signal.signal(signal.SIGVTALRM, self._interrupt) or signal.SIG_DFL
                stack.callback(signal.signal, signal.SIGVTALRM, handler)
                writer.setblocking(False)
                earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
                stack.callback(signal.set_wakeup_fd, earlier)
            (thread := threading.Thread(target=self._run, args=[reader], daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(writer.shutdown, socket.SHUT_WR)
            stack.callback(_CURRENT.reset, _CURRENT.set(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def watch(self, guard: HangGuard) -> None:
        """Start to watch a guard, in place of any earlier one of the same name."""
        if guard.remote or self._can_interrupt:
            self._watches = self._watches | {guard.name: _Watch(guard)}  # the thread iterates

    def _run(self, signals: socket.socket) -> None:
        signals.settimeout(_SECONDS_PER_CHECK)
        then = time.perf_counter()
        while True:
            try:
                if not (received := signals.recv(256)):
                    return
            except TimeoutError:
                received = b""
            stop_signal = next((number for number in received if number in STOP_SIGNALS), 0)
            now = time.perf_counter()
            seconds = min(now - then, 4 * _SECONDS_PER_CHECK)  # a suspended job has not hung
            then = now
            for watch in self._watches.values():
                self._check(watch, seconds, stop_signal)

    def _check(self, watch: _Watch, seconds: float, stop_signal: int) -> None:
        guard = watch.guard
        if (call := guard.current_call()) != watch.call or call[1] == _IDLE:
            watch.call, watch.signal = call, stop_signal
            watch.seconds = watch.seconds_after_stop = watch.seconds_after_hang = 0.0
            return
        watch.signal = watch.signal or stop_signal
        watch.seconds += seconds
        if watch.signal or self._has_hung or self._must_stop():
            watch.seconds_after_stop += seconds
        if not guard.hang and (reason := self._why_overdue(watch)):
            guard.hang = HangError(f"{guard.name} ({self._config.id}) hung: {reason}")
            self._has_hung = True
            if not guard.remote:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
        elif guard.hang and not guard.remote:
            watch.seconds_after_hang += seconds
            if watch.seconds_after_hang >= SECONDS_TO_UNWIND:
                self._end_process(watch)

    def _why_overdue(self, watch: _Watch) -> str | None:
        timeout = self._config.timeout
        if timeout and watch.call[1] == _TIMED and watch.seconds >= timeout:
            return (
                f"it did not answer within env.timeout={timeout:g} seconds. "
                "If it is only slow, raise that, or set it to null."
            )
        limit = SECONDS_AFTER_HANG if self._has_hung else self._config.stop_timeout
        if limit and watch.seconds_after_stop >= limit:
            advice = "" if self._has_hung else " If it is only slow, raise env.stop_timeout."
            return f"it did not answer for {limit:g} seconds while the run was stopping.{advice}"
        return None

    def _interrupt(self, *_: object) -> None:
        for watch in self._watches.values():
            if (
                watch.guard.hang
                and not watch.guard.remote
                and watch.guard.current_call()[1] != _IDLE
            ):
                raise _Interrupt

    def _end_process(self, watch: _Watch) -> None:
        """End the process from another thread, as the main one is stuck in native code."""
        is_first = _EXITING.acquire(blocking=False)
        if is_first and watch.guard.current_call()[1] == _IDLE:  # it has returned just now
            _EXITING.release()
            return
        self._watches = {name: w for name, w in self._watches.items() if w is not watch}
        rescue = self.rescue if is_first else None  # or else the rescue has hung in turn
        threading.Thread(target=_exit, args=[watch, rescue], daemon=True).start()


def _exit(watch: _Watch, rescue: Callable[[], None] | None) -> NoReturn:
    try:
        log.error("%s It cannot be interrupted, so this process ends.", watch.guard.hang)
        if rescue:
            rescue()
    except Exception as error:
        log.error("No checkpoint was saved: %s", error)
    finally:
        os._exit(128 + watch.signal if watch.signal else 1)
