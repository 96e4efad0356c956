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

from framework import randomness
from framework.config.schema import EnvConfig
from framework.envs.observations import Arrays
from framework.envs.stream import Restored, Step, Stream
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

    def __init__(self, index: int, parent: int, *arguments: Any) -> None:
        self._index, self._arguments = index, arguments
        self._stream: Stream | None = None
        self._is_worker = os.getpid() != parent
        if self._is_worker:
            _become_worker(seed=arguments[1])

    def run(self, method: str, arguments: Sequence[Any] | None) -> Any:
        try:
            function = getattr(self, f"_{method}")
            return function() if arguments is None else function(arguments[self._index])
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

    def _open(self) -> None:
        self._stream = Stream(*self._arguments)

    def _step(self, action: NDArray[np.float32]) -> Step:
        assert self._stream is not None
        return self._stream.step(action)

    def _state_dict(self) -> dict[str, Any]:
        assert self._stream is not None
        return self._stream.state_dict() | {"globals": self._is_worker and randomness.capture()}

    def _load_state_dict(self, state: dict[str, Any]) -> Restored:
        assert self._stream is not None
        restored = self._stream.load_state_dict(state)
        if self._is_worker and state["globals"]:
            randomness.restore(state["globals"])
        return restored


def _become_worker(seed: int) -> None:
    # A signal to the process group is for the trainer, which needs its workers to checkpoint.
    # Unlike SIG_IGN, a handler is not passed on to programs that the environment starts.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    randomness.seed(seed)  # or forked workers would all draw the same numbers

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
        self._vector = SyncVectorEnv(hosts) if config.sync_env else AsyncVectorEnv(hosts, False)
        self._workers: list[Any] = getattr(self._vector, "processes", [])
        self._answered = True
        try:
            self._run("open")
        except BaseException:
            self.close()
            raise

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
            results = self._vector.call("run", method, arguments)
        except (EOFError, ConnectionError):
            if not self._workers:
                raise
            raise FrameworkError(self._describe_death()) from None
        self._answered = True
        for result in results:
            if isinstance(result, _Failure):
                raise result.error
        return results

    def _describe_death(self) -> str:
        sentinels = [worker.sentinel for worker in self._workers]
        ended = multiprocessing.connection.wait(sentinels, timeout=5)
        index = sentinels.index(ended[0]) if ended else 0
        self._workers[index].join(timeout=5)
        code = self._workers[index].exitcode
        cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        return f"The process of environment {index} died with exit code {code}{cause}."
