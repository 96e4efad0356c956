"""Many streams side by side, in this process or in subprocesses."""

import multiprocessing.connection
import os
import signal
import threading
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.typing import NDArray

from framework.config.schema import EnvConfig
from framework.envs.observations import Arrays
from framework.envs.stream import Restored, Stream
from framework.errors import FrameworkError
from framework.signals import STOP_SIGNALS


class _Failure(NamedTuple):
    error: FrameworkError


class _Host(gym.Env[Any, Any]):
    """Holds a stream inside a Gymnasium vector environment.

    Everything goes through `call`: the vector's own `step` insists on an autoreset whose pending
    flag cannot be saved, and an exception in a worker would leave the vector unable to close.
    """

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(
        self, index: int, trainer: int, config: EnvConfig, seed: int, replay_limit: int
    ) -> None:
        self._index, self._open = index, partial(Stream, config, seed, replay_limit)
        self._stream: Stream | None = None
        self._is_worker = os.getpid() != trainer
        if self._is_worker:
            _become_worker()

    def run(self, method: str, arguments: Sequence[Any] | None) -> Any:
        """Call a method of the stream, with this environment's own one of the `arguments`."""
        try:
            if self._stream is None:
                self._stream = self._open()
            own = () if arguments is None else (arguments[self._index],)
            return getattr(self._stream, method)(*own)
        except Exception as error:
            if not self._is_worker:
                raise
            if isinstance(error, FrameworkError):
                return _Failure(error)
            trace = traceback.format_exc().rstrip()
            return _Failure(FrameworkError(f"Environment {self._index} raised:\n{trace}"))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


def _become_worker() -> None:
    # A signal to the process group is for the trainer, which needs its workers to checkpoint.
    # Unlike SIG_IGN, a handler is not passed on to programs that the environment starts.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def follow_trainer() -> None:
        trainer = multiprocessing.parent_process()
        assert trainer is not None
        trainer.join()
        os._exit(1)

    threading.Thread(target=follow_trainer, daemon=True).start()


class Environments:
    """Steps every environment once, and returns one row for each."""

    def __init__(self, config: EnvConfig, seeds: Sequence[int], replay_limit: int) -> None:
        hosts = [
            partial(_Host, index, os.getpid(), config, seed, replay_limit)
            for index, seed in enumerate(seeds)
        ]
        # Not daemons, which may not start the processes that some simulators need.
        in_workers = partial(AsyncVectorEnv, shared_memory=False, daemon=False)
        self._vector: Any = SyncVectorEnv(hosts) if config.sync_env else in_workers(hosts)
        self._workers: list[Any] = getattr(self._vector, "processes", [])
        self._answered = True

    def step(self, actions: NDArray[np.float32]) -> tuple[Arrays, list[dict[str, float]]]:
        """Rows `[n_envs, ...]` without their actions, and the metrics of episodes that ended."""
        observations, rewards, *flags, metrics = zip(*self._run("step", actions), strict=True)
        rows = {key: np.array([item[key] for item in observations]) for key in observations[0]}
        rows["rewards"] = np.array(rewards, np.float32)[:, None]
        rows["is_first"], rows["terminated"], rows["truncated"] = np.array(flags)[..., None]
        return rows, [episode for episode in metrics if episode]

    def state_dict(self) -> list[dict[str, Any]]:
        return list(self._run("state_dict"))

    def load_state_dict(self, states: list[dict[str, Any]]) -> list[Restored]:
        return list(self._run("load_state_dict", states))

    def close(self) -> None:
        if self._answered and all(worker.is_alive() for worker in self._workers):
            self._vector.close()
            return
        self._vector.closed = True
        for worker in self._workers:
            worker.kill()
            worker.join()

    def _run(self, method: str, arguments: Any = None) -> tuple[Any, ...]:
        self._answered = not self._workers
        try:
            results = self._call("run", method, arguments)
        except (EOFError, ConnectionError):
            if not self._workers:
                raise
            raise FrameworkError(self._describe_death()) from None
        self._answered = True
        for result in results:
            if isinstance(result, _Failure):
                raise result.error
        return results

    def _call(self, *arguments: Any) -> tuple[Any, ...]:
        if not self._workers:
            return self._vector.call(*arguments)
        self._vector.call_async(*arguments)
        # The vector would wait for each worker in turn, and miss a death behind a slow one.
        waiting = set(self._vector.parent_pipes)
        sentinels = {worker.sentinel for worker in self._workers}
        while waiting:
            ready = multiprocessing.connection.wait([*waiting, *sentinels])
            if sentinels.intersection(ready):
                raise EOFError
            waiting.difference_update(ready)
        return self._vector.call_wait()

    def _describe_death(self) -> str:
        sentinels = [worker.sentinel for worker in self._workers]
        ended = multiprocessing.connection.wait(sentinels, timeout=5)
        index = sentinels.index(ended[0]) if ended else 0
        self._workers[index].join(timeout=5)
        code = self._workers[index].exitcode
        cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        return f"The process of environment {index} died with exit code {code}{cause}."
