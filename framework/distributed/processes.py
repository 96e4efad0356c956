"""Child processes that end with their parent, and leave stopping the run to it."""

import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from framework.errors import FrameworkError
from framework.system.output import guarding_output
from framework.system.signals import STOP_SIGNALS, StopRequest

AnyChild = TypeVar("AnyChild", bound="Child")


class ProcessDiedError(FrameworkError):
    """A child process ended without sending a result."""


class Channel:
    """Sends by value, where `multiprocessing` would only lend tensors while the sender lives."""

    def __init__(self, pipe: multiprocessing.connection.Connection) -> None:
        self.pipe = pipe
        self.stop = StopRequest(patient=True)  # the signals that a child has had

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the next to receive finds that out
            self.pipe.send_bytes(pickle.dumps(message))

    def receive(self) -> Any:
        """The next message, or None if the other end has hung up."""
        try:
            message = self.pipe.recv_bytes()
        except (EOFError, OSError):  # the latter also if it died in the middle of a message
            return None
        return pickle.loads(message)


class Child(Channel):
    """A process that runs `work(channel, *arguments)`, where `channel` is its end of this channel.

    Neither CUDA nor torch's threads survive a fork, so only work that needs neither `may_fork`.
    """

    def __init__(
        self, name: str, work: Callable[..., None], *arguments: Any, may_fork: bool = False
    ) -> None:
        context: Any = multiprocessing.get_context(None if may_fork else "spawn")
        ours, theirs = context.Pipe()
        super().__init__(ours)
        self.name = name
        self.process = context.Process(target=_serve, args=(name, theirs, work, arguments))
        if context.get_start_method() != "fork" and os.name == "posix":
            multiprocessing.resource_tracker.ensure_running()  # starting it lets signals through
        _block_signals(True)  # until the child has handlers, which may be seconds away
        try:
            self.process.start()
        finally:
            _block_signals(False)
            theirs.close()

    def kill(self) -> None:
        """End it, and the processes that it has started, such as a simulator's server."""
        if self.process.is_alive():
            with suppress(psutil.Error):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
            self.process.kill()
        self.process.join(timeout=1)  # not even that ends a read from a lost network disk

    def died_error(self) -> ProcessDiedError:
        self.process.join(timeout=5)
        code = self.process.exitcode
        cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        return ProcessDiedError(f"{self.name} died with exit code {code}{cause}.")


def poll_children(children: Collection[AnyChild]) -> dict[AnyChild, Any]:
    """The next message of each child that has one within a moment.

    That of a child that has failed or died is a `FrameworkError`.
    """
    # A death need not close a pipe, since a simulator's own processes may have inherited it.
    messages = dict.fromkeys(child for child in children if not child.process.is_alive())
    ready = multiprocessing.connection.wait([child.pipe for child in children], timeout=0.1)
    messages |= {child: child.receive() for child in children if child.pipe in ready}
    return {
        child: child.died_error() if message is None else message
        for child, message in messages.items()
    }


def shut_down(
    children: Collection[Child], patience: float, should_give_up: Callable[[], bool] = bool
) -> list[Child]:
    """Hang up, and wait this many seconds for them to exit. Kills and returns the others."""
    for child in children:
        if not child.pipe.closed:
            child.send(None)  # closing is not enough, as a forked child holds our end too
            child.pipe.close()
    deadline = time.monotonic() + patience
    for child in children:
        while child.process.is_alive() and time.monotonic() < deadline and not should_give_up():
            child.process.join(0.1)  # it may not notice the exit, for the reason in `poll_children`
    late = [child for child in children if child.process.is_alive()]
    for child in late:
        child.kill()
    return late


def _serve(name: str, pipe: Any, work: Callable[..., None], arguments: Any) -> None:
    # Spawning has made itself the default, with which an environment's workers would each have
    # to import everything again.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.set_wakeup_fd(-1)  # a fork would tell the parent's watchdog of its own signals
    channel = Channel(pipe)
    channel.stop.__enter__()  # never left, so that a late signal cannot cut the exit short
    _block_signals(False)
    try:
        with guarding_output():
            work(channel, *arguments)
    except FrameworkError as error:
        channel.send(error)
    except Exception as error:
        summary = f"{name} raised {type(error).__name__}: {error}".splitlines()[0]
        channel.send(FrameworkError(f"{summary}\n{traceback.format_exc().rstrip()}"))


def _block_signals(are_blocked: bool) -> None:
    if os.name == "posix":
        signal.pthread_sigmask(
            signal.SIG_BLOCK if are_blocked else signal.SIG_UNBLOCK, STOP_SIGNALS
        )


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
