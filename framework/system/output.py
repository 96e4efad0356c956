"""Keeps a process alive when its standard output or error cannot be written.

Ctrl-C also ends the `tee` that a run is piped to, just as the run has a checkpoint to write.
"""

import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN)


class _GuardedStream:
    """Drops the text that `stream` refuses, whether it is ours or an environment's."""

    def __init__(self, stream: TextIO, is_stdout: bool) -> None:
        self._stream, self._is_stdout = stream, is_stdout
        self.has_failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._write, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._attempt(getattr(self._stream, "flush", int))  # `print` asks only for `write`

    def _write(self, text: str) -> None:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            self._stream.write(text.encode("ascii", "backslashreplace").decode())

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except (OSError, ValueError) as error:  # the second, if the stream has been closed
            with suppress(OSError, ValueError, AttributeError):  # not every stream has a file
                self._discard(for_good=getattr(error, "errno", None) not in _MAY_PASS)
            is_news, self.has_failed = not self.has_failed, True
            if is_news and self._is_stdout and sys.stderr:
                warning = f"Warning: Standard output cannot be written ({error}). Work goes on."
                print(warning, file=sys.stderr, flush=True)

    def _discard(self, for_good: bool) -> None:
        """Python would try the buffered text again as it exits, and change the exit code to 120."""
        descriptor = self._stream.fileno()
        original = os.dup(descriptor)
        try:
            _point_to_null(descriptor)
            self._stream.flush()
        finally:
            if not for_good:
                os.dup2(original, descriptor)
            os.close(original)


@contextmanager
def guarding_output() -> Iterator[None]:
    """Inside, no write to `sys.stdout` or `sys.stderr` raises."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # the next file would get this number, and all that a simulator prints
            _point_to_null(descriptor)
    with ExitStack() as stack:
        for stream, redirect in (sys.stderr, redirect_stderr), (sys.stdout, redirect_stdout):
            if stream is not None and not isinstance(stream, _GuardedStream):
                guarded: Any = _GuardedStream(stream, is_stdout=redirect is redirect_stdout)
                stack.enter_context(redirect(guarded))
                stack.callback(guarded.flush)
        yield


def has_stdout_failed() -> bool:
    return getattr(sys.stdout, "has_failed", False) is True


def _point_to_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
