"""Environments that step side by side, each in a worker process: `env.sync_env=False`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from framework.config.schema import Config
from framework.distributed.processes import (
    Channel,
    Child,
    ProcessDiedError,
    poll_children,
    shut_down,
)
from framework.envs.definitions import WithDefinitions
from framework.envs.implementations.stream_batch import (
    Results,
    StreamBatch,
    make_guards,
    make_stream,
)
from framework.envs.stream import Stream
from framework.envs.watchdog import HangGuard
from framework.errors import FrameworkError

log = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 60
_SECONDS_TO_CLOSE_IF_BUSY = 1  # after a failure, nobody needs the results that are still due


class WorkerEnvs(StreamBatch):
    """`Envs` whose streams each live in a child process. One that hangs is killed."""

    def __init__(
        self, config: Config, indices: Sequence[int], rank: int, guards: Sequence[HangGuard]
    ) -> None:
        super().__init__(indices, guards or make_guards(config, indices, rank, remote=True))
        self._workers: list[Child] = []
        self._busy: dict[Child, int] = {}  # the position of each worker that owes a result
        self._are_ready = False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            serve = WithDefinitions(_serve_stream, config)
            for index, guard in zip(indices, self._guards, strict=True):
                arguments = config, index, rank, guard
                self._workers.append(
                    Child(f"Environment {index}", serve, *arguments, may_fork=True)
                )
            on_failure.pop_all()

    def close(self) -> None:
        workers, self._workers = self._workers, []
        if not workers:
            return
        guard = HangGuard("A worker", remote=True)
        guard.begin()
        seconds = _SECONDS_TO_CLOSE_IF_BUSY if self._busy else _SECONDS_TO_CLOSE
        killed = shut_down(workers, seconds, lambda: bool(guard.hang))
        guard.end()
        if not self._busy:
            for worker in killed:
                log.warning("%s hung as it was being closed, and was killed.", worker.name)

    def _call_streams(
        self, method: Callable[..., Any], results: Results, arguments: Any = None
    ) -> None:
        if not self._are_ready:  # building an environment may take longer than a step may
            self._are_ready = True
            self._call_workers(_confirm_ready, {}, None, timed=False)
        self._call_workers(method, results, arguments, timed=True)

    def _call_workers(
        self, method: Callable[..., Any], results: Results, arguments: Any, timed: bool
    ) -> None:
        asked = [i for i in range(len(self._workers)) if i not in results]
        for i in asked:
            self._guards[i].begin(timed)
            self._workers[i].send((method, [] if arguments is None else [arguments[i]]))
        self._busy = {self._workers[i]: i for i in asked}
        self._wait_for(results)
        for error in [*map(results.get, asked), *(self._guards[i].hang for i in asked)]:
            if isinstance(error, FrameworkError):
                raise error

    def _wait_for(self, results: Results) -> None:
        """Collect what the busy workers send, and kill those that hang."""
        while self._busy:
            for worker in [worker for worker, i in self._busy.items() if self._guards[i].hang]:
                worker.kill()
                del self._busy[worker]
            for worker, result in poll_children(self._busy).items():
                if isinstance(
                    result, ProcessDiedError
                ):  # its report must not wait for a slow worker
                    raise result
                results[i := self._busy.pop(worker)] = result
                self._guards[i].end()


def _serve_stream(
    channel: Channel, config: Config, index: int, rank: int, guard: HangGuard
) -> None:
    """Run in a worker: call each method that the parent sends, until the parent hangs up."""
    with closing(make_stream(config, index, rank, guard)) as stream:
        for method, arguments in iter(channel.receive, None):
            channel.send(method(stream, *arguments))


def _confirm_ready(_: Stream) -> bool:
    return True
