"""Many streams side by side, in this process or in one process each."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework import randomness
from framework.config.schema import Config
from framework.envs.observations import Arrays
from framework.envs.stream import Stream
from framework.errors import FrameworkError
from framework.processes import Child, Death, Line, dismiss, listen


class Environments:
    """Steps the environments `indices` of a rank once each, and returns one row for each."""

    def __init__(self, config: Config, indices: Sequence[int], rank: int = 0) -> None:
        self.indices = indices
        self._streams: list[Stream] = []
        self._workers: list[Child] = []
        self._busy: set[Child] = set()
        for i in indices:
            seed = randomness.derive(config.seed, "environments", i, rank)
            arguments = config.env, seed, config.checkpoint.replay_limit
            if config.env.sync_env:
                self._streams.append(Stream(*arguments))
            else:
                self._workers.append(Child(f"Environment {i}", _host, *arguments, may_fork=True))

    def step(self, actions: NDArray[np.float32]) -> tuple[Arrays, list[dict[str, float]]]:
        """Rows `[n_envs, ...]` without their actions, and the metrics of episodes that ended."""
        observations, rewards, *flags, metrics = zip(*self.map(Stream.step, actions), strict=True)
        rows = {key: np.array([item[key] for item in observations]) for key in observations[0]}
        rows["rewards"] = np.array(rewards, np.float32)[:, None]
        columns = np.array(flags)[..., None]
        rows["is_first"], rows["terminated"], rows["truncated"] = columns[0], columns[1], columns[2]
        return rows, [episode for episode in metrics if episode]

    def map(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a method of each stream, with its own item of each of the `arguments`."""
        if self._streams:
            return list(map(method, self._streams, *arguments))
        for worker, *own in zip(self._workers, *arguments, strict=True):
            worker.send((method, own))
        answers, self._busy = dict.fromkeys(self._workers), set(self._workers)
        while self._busy:
            for worker, answer in listen(self._busy).items():
                if isinstance(answer, Death):  # it must not wait behind a slow worker
                    raise answer
                answers[worker] = answer
                self._busy.remove(worker)
        for answer in answers.values():
            if isinstance(answer, FrameworkError):
                raise answer
        return list(answers.values())

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()
        dismiss(self._workers, patience=1 if self._busy else 60)  # no answer is needed now


def _host(line: Line, *arguments: Any) -> None:
    with closing(Stream(*arguments)) as stream:
        for method, own in iter(line.receive, None):
            line.send(method(stream, *own))
