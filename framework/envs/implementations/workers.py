"""Environments that step side by side, in worker processes: `env.sync_env=False`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from framework.config.schema import Config
from framework.distributed.processes import Child, ProcessDiedError, poll_children, shut_down
from framework.envs.definitions import WithDefinitions
from framework.envs.implementations.shared_observations import SharedObservations
from framework.envs.implementations.stream_batch import Results, StreamBatch, make_guards
from framework.envs.implementations.worker_count import count_workers
from framework.envs.implementations.worker_process import serve_streams
from framework.envs.stream import Row, Stream
from framework.envs.watchdog import HangError, HangGuard
from framework.errors import FrameworkError
from framework.spaces import Spaces

log = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 60
_SECONDS_TO_CLOSE_IF_BUSY = 1  # after a failure, nobody needs the results that are still due


class _Worker(Child):
    """A process with some neighbouring environments, whose indices and guards are by position."""

    def __init__(
        self,
        serve: WithDefinitions,
        config: Config,
        rank: int,
        indices: dict[int, int],
        guards: dict[int, HangGuard],
        observations: SharedObservations,
    ) -> None:
        self.indices, self.guards = indices, guards
        guards[min(guards)].begin(timed=False)
        arguments = config, rank, indices, guards, observations
        super().__init__(f"Environment {indices[min(indices)]}", serve, *arguments, may_fork=True)

    def current_name(self) -> str:
        """The name of the environment that it is busy with, or was when it failed."""
        busy = (index for i, index in self.indices.items() if self.guards[i].is_in_call)
        return next((f"Environment {index}" for index in busy), self.name)

    def hung_guard(self) -> HangGuard | None:
        return next((guard for guard in self.guards.values() if guard.hang), None)

    def end_calls(self) -> None:
        for guard in self.guards.values():
            guard.end()

    def named(self, error: FrameworkError) -> FrameworkError:
        """`error` under the name of the environment that failed, in place of the worker's."""
        if not (text := str(error)).startswith(f"{self.name} "):
            return error
        losses = self.losses() if isinstance(error, ProcessDiedError) else ""
        return type(error)(self.current_name() + text.removeprefix(self.name) + losses)

    def losses(self) -> str:
        """A sentence to add to the news of its end, if it had several environments."""
        first, *others = self.indices.values()
        if not others:
            return ""
        return f" Environments {first} to {others[-1]} shared a worker, and are lost with it."


class WorkerEnvs(StreamBatch):
    """`Envs` whose streams are shared out among child processes. One that hangs is killed."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        indices: Sequence[int],
        rank: int,
        guards: Sequence[HangGuard],
    ) -> None:
        super().__init__(indices, guards or make_guards(config, indices, rank, remote=True))
        self._observations = SharedObservations(spaces, len(indices))
        self._workers: list[_Worker] = []
        self._busy: dict[_Worker, list[int]] = {}  # the positions whose results each one owes
        self._are_ready = False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            serve = WithDefinitions(serve_streams, config)
            for share in np.array_split(range(len(indices)), count_workers(config, len(indices))):
                own_indices = {i: indices[i] for i in share.tolist()}
                own_guards = {i: self._guards[i] for i in own_indices}
                self._workers.append(
                    _Worker(serve, config, rank, own_indices, own_guards, self._observations)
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
        for worker in workers:
            if worker in killed and not self._busy:
                name = worker.current_name()
                log.warning("%s hung as it was being closed, and was killed.", name)
            worker.end_calls()

    def _call_streams(
        self, method: Callable[..., Any], results: Results, arguments: Any = None
    ) -> None:
        if not self._are_ready:  # building an environment may take longer than a step may
            self._are_ready = True
            self._busy = {worker: [] for worker in self._workers}
            self._gather({})
        for worker in self._workers:
            if asked := [i for i in worker.indices if i not in results]:
                self._guards[asked[0]].begin()
                worker.send((method, asked, _select(arguments, asked)))
                self._busy[worker] = asked
        self._gather(results, are_rows=method is Stream.step)

    def _gather(self, results: Results, are_rows: bool = False) -> None:
        """Add what the busy workers send to `results`, and kill those that hang."""
        asked = list(self._busy)
        errors: dict[_Worker, FrameworkError] = {}
        while self._busy:
            for worker in list(self._busy):
                if hung := worker.hung_guard():
                    self._kill(worker, hung)
            for worker, answer in poll_children(self._busy).items():
                if isinstance(answer, ProcessDiedError):  # its report must not wait for a slow one
                    raise worker.named(answer)
                positions = self._busy.pop(worker)
                if isinstance(answer, FrameworkError):
                    errors[worker] = worker.named(answer)
                else:
                    answer = self._with_observations(positions, answer) if are_rows else answer
                    results.update(zip(positions, answer, strict=True))
                worker.end_calls()
        hangs = [hung.hang for worker in asked if (hung := worker.hung_guard())]
        for error in [*map(errors.get, asked), *hangs]:
            if error:
                raise error

    def _with_observations(self, positions: list[int], rows: list[tuple[Any, ...]]) -> list[Row]:
        observations = self._observations.read(positions)
        return [Row(seen, *rest) for seen, rest in zip(observations, rows, strict=True)]

    def _kill(self, worker: _Worker, hung: HangGuard) -> None:
        worker.kill()
        worker.end_calls()
        del self._busy[worker]
        if hung not in self._lost_with.values():  # a step follows a hang in a checkpoint
            hung.hang = HangError(f"{hung.hang}{worker.losses()}")
            self._lost_with |= dict.fromkeys(worker.indices, hung)


def _select(arguments: Any, positions: list[int]) -> Any:
    """An array stays one, as that pickles faster than its rows do."""
    if isinstance(arguments, np.ndarray):
        return arguments[positions]
    return arguments and [arguments[i] for i in positions]
