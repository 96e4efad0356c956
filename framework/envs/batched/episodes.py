"""The returns and lengths of a batched simulator's episodes, counted on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from framework.device import transfer
from framework.envs.protocol import Columns, Episodes, join_episodes
from framework.spaces.observations import Arrays


class EpisodeStatistics:
    """Counts a step on an accelerator only during the next one, so that the device never idles.

    Args:
        skips_first: The step after an episode's end is a reset, and so part of no episode.

    Attributes:
        n_resetting: The members for which the step after the latest counted one is a reset.
    """

    def __init__(self, num_envs: int, skips_first: bool) -> None:
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs)
        self._skips_first, self.n_resetting = skips_first, 0
        self._arriving: Callable[[], Arrays] | None = None
        self._finished: Episodes = {}

    def add(self, step: Columns) -> None:
        """Take `Outcome.episode`. The step before it must have been counted, by `catch_up`."""
        if transfer.is_remote(step["ended"]):
            self._arriving = transfer.download(step, step["ended"].device)
        else:
            self._count({key: transfer.to_array(values) for key, values in step.items()})

    def catch_up(self) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving:
            self._count(arriving())

    def pop(self) -> Episodes:
        """The episodes that have been counted to their end since the last call."""
        finished, self._finished = self._finished, {}
        return finished

    def drop_open_episodes(self) -> None:
        self.catch_up()
        self._returns[:] = self._lengths[:] = self.n_resetting = 0

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        counts = {"returns": self._returns.copy(), "lengths": self._lengths.copy()}
        return counts | {"n_resetting": self.n_resetting, "finished": self._finished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns, self._lengths = state["returns"], state["lengths"]
        self.n_resetting, self._finished = state["n_resetting"], state["finished"]

    def _count(self, step: Arrays) -> None:
        self._returns += step.pop("scores")[:, 0]
        self._lengths += 1
        ended = np.flatnonzero(step.pop("ended"))
        self.n_resetting = len(ended) * self._skips_first
        if not len(ended):
            return
        episodes = {"episode/return": self._returns[ended], "episode/length": self._lengths[ended]}
        for key, values in step.items():
            if len(reported := values[ended][np.isfinite(values[ended])]):
                episodes[key] = reported
        lists = {key: values.tolist() for key, values in episodes.items()}
        self._finished = join_episodes(self._finished, lists)
        self._returns[ended], self._lengths[ended] = 0, -int(self._skips_first)
