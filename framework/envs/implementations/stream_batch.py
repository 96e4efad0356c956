"""What the implementations that hold one `Stream` for each environment have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import Config
from framework.envs.protocol import Episodes, Restored, Step
from framework.envs.requests import Request
from framework.envs.stream import Stream, without_episode
from framework.envs.watchdog import HangError, HangGuard
from framework.state import randomness

log = logging.getLogger(__name__)

Results = dict[int, Any]  # by the position of a stream in its batch


class StreamBatch(ABC):
    """Implements `Envs` with one stream for each environment. A subclass says where they run."""

    gives_last_rows = False

    def __init__(self, indices: Sequence[int], guards: Sequence[HangGuard]) -> None:
        self.indices, self._guards = indices, guards
        self._pending_steps: Results = {}  # taken already, for the next `step` to return
        self._last_steps: Results = {}
        self._last_saved: Sequence[dict[str, Any]] = [{}] * len(indices)
        self._lost_with: dict[int, HangGuard] = {}  # whose hang ended each one's process

    def step(self, actions: NDArray[np.float32]) -> Step:
        steps = self._pending_steps
        self._call_streams(Stream.step, steps, actions)
        self._last_steps, self._pending_steps = steps, {}
        observations, rewards, *flags, metrics = zip(*_in_order(steps), strict=True)
        rows = {key: np.array([item[key] for item in observations]) for key in observations[0]}
        rows["rewards"] = np.array(rewards, np.float32)[:, None]
        columns = np.array(flags)[..., None]
        rows["is_first"], rows["terminated"], rows["truncated"] = columns[0], columns[1], columns[2]
        episodes: Episodes = {}
        for episode in filter(None, metrics):
            for key, value in episode.items():
                episodes.setdefault(key, []).append(value)
        return Step(rows, flags[0].count(False), episodes)

    def undo_step(self) -> None:
        self._pending_steps = self._last_steps

    def ask(self, request: Request) -> list[Any]:
        answers: Results = {}
        self._call_streams(Stream.answer, answers, [request] * len(self.indices))
        return _in_order(answers)

    def state_dict(self) -> dict[str, Any]:
        states: Results = {}
        hung_before = [guard for guard in self._guards if guard.hang]
        while len(states) < len(self._guards):  # again for each that hangs as it is saved
            for i, guard in enumerate(self._guards):
                if (cause := self._lost_with.get(i, guard)).hang:
                    states[i] = without_episode(self._last_saved[i]) | {"hung": cause.name}
            with suppress(HangError):
                self._call_streams(Stream.state_dict, states)
        for guard in self._guards:
            if guard.hang and guard not in hung_before:
                log.warning("%s It was being saved, and the checkpoint lacks it.", guard.hang)
        self._last_saved = _in_order(states)
        pending_steps = {i: tuple(step) for i, step in self._pending_steps.items()}
        return {"envs": self._last_saved, "ahead": pending_steps}

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        self._last_saved = state["envs"]
        # One that hung before its first checkpoint has nothing to load.
        loadable: list[Any] = [saved if "now" in saved else {} for saved in self._last_saved]
        results: Results = {}
        self._call_streams(Stream.load_state_dict, results, loadable)
        for i, saved in enumerate(self._last_saved):
            if "hung" in saved:
                results[i] = Restored(False, f"{saved['hung'].lower()} had hung")
        self._pending_steps = {
            i: step for i, step in state.get("ahead", {}).items() if not results[i].episode_lost
        }
        return _in_order(results)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _call_streams(
        self, method: Callable[..., Any], results: Results, arguments: Any = None
    ) -> None:
        """Add `method(stream i, arguments[i])` to `results`, for each `i` that it lacks.

        Without `arguments`, the method takes none. After a `HangError`, `results` has what the
        streams that live on returned, so that a second call does not repeat their work.
        """


def make_guards(config: Config, indices: Sequence[int], rank: int, remote: bool) -> list[HangGuard]:
    """One guard for each environment, under the name that messages give it."""
    of_rank = f" of rank {rank}" if config.fabric.world_size > 1 else ""
    return [HangGuard(f"Environment {index}{of_rank}", remote) for index in indices]


def make_stream(config: Config, index: int, rank: int, guard: HangGuard) -> Stream:
    """Build environment `index` of a rank. Each step of a replay gets its own `env.timeout`."""
    seed = randomness.derive(config.seed, "environments", index, rank)
    return Stream(config.env, seed, config.checkpoint.replay_limit, on_replay_step=guard.begin)


def _in_order(results: Results) -> list[Any]:
    return [results[i] for i in range(len(results))]
