"""How the commands that read a run show their messages and errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from framework.errors import FrameworkError


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Keeps stdout for the result: what an environment prints must not get into the JSON."""
    from framework.system.display import showing_messages  # rich is slow to import

    with showing_messages(), redirect_stdout(sys.stderr):
        yield


@contextmanager
def explaining_read_errors() -> Iterator[None]:
    """Turns an `OSError` into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise FrameworkError(f"Cannot read {error.filename}: {error.strerror}.") from None
