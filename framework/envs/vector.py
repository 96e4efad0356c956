"""Many streams side by side, in this process or in one process each."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import Config
from framework.distributed.processes import Child, Death, Line, dismiss, listen
from framework.envs.definitions import WithDefinitions
from framework.envs.stream import Restored, Step, Stream, without_episode
from framework.envs.watchdog import HangError, Pulse, close_watched
from framework.errors import FrameworkError
from framework.spaces.observations import Arrays
from framework.state import randomness

log = logging.getLogger(__name__)

Answers = dict[int, Any]  # by the position of a stream


class _WatchedStream(Stream):
    """Gives each step of a replay its own `env.timeout`."""

    def __init__(self, pulse: Pulse, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pulse = pulse

    def step(self, action: NDArray[np.float32]) -> Step:
        self._pulse.begin()
        return super().step(action)


class Environments:
    """Steps the environments `indices` of a rank once each, and returns one row for each.

    An actor passes the `pulses` that the learner watches.
    """

    def __init__(
        self, config: Config, indices: Sequence[int], rank: int = 0, pulses: Sequence[Pulse] = ()
    ) -> None:
        self.indices, is_local = indices, config.env.sync_env
        of_rank = f" of rank {rank}" * (config.fabric.world_size > 1)
        self._pulses = pulses or [Pulse(f"Environment {i}{of_rank}", not is_local) for i in indices]
        self._streams: list[Stream] = []
        self._workers: list[Child] = []
        self._busy: dict[Child, int] = {}
        self._are_built = is_local
        self._ahead: Answers = {}  # steps that were taken, and that no buffer holds yet
        self._returned: Answers = {}
        self._saved: Sequence[dict[str, Any]] = [{}] * len(indices)  # in the latest checkpoint
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            host = WithDefinitions(_host, config)
            for i, pulse in zip(indices, self._pulses, strict=True):
                seed = randomness.derive(config.seed, "environments", i, rank)
                arguments = pulse, config.env, seed, config.checkpoint.replay_limit
                if is_local:
                    self._streams.append(pulse.call(_WatchedStream, *arguments, timed=False))
                else:
                    self._workers.append(Child(f"Environment {i}", host, *arguments, may_fork=True))
            on_failure.pop_all()

    def step(self, actions: NDArray[np.float32]) -> tuple[Arrays, list[dict[str, float]]]:
        """Rows `[n_envs, ...]` without their actions, and the metrics of episodes that ended.

        After a `HangError`, the steps that the others took are part of the state.
        """
        steps = self._ask(Stream.step, self._ahead, actions)
        self._returned, self._ahead = self._ahead, {}
        observations, rewards, *flags, metrics = zip(*steps, strict=True)
        rows = {key: np.array([item[key] for item in observations]) for key in observations[0]}
        rows["rewards"] = np.array(rewards, np.float32)[:, None]
        columns = np.array(flags)[..., None]
        rows["is_first"], rows["terminated"], rows["truncated"] = columns[0], columns[1], columns[2]
        return rows, [episode for episode in metrics if episode]

    def undo_step(self) -> None:
        """Have the next `step`, also after a resume, return what the last one did."""
        self._ahead = self._returned

    take_back = undo_step

    def state_dict(self) -> dict[str, Any]:
        """An environment that has hung gets its state before, with the episode cut."""
        states: Answers = {}
        known = [pulse for pulse in self._pulses if pulse.hang]
        while len(states) < len(self._pulses):
            for i, pulse in enumerate(self._pulses):
                if pulse.hang:
                    states[i] = without_episode(self._saved[i]) | {"hung": pulse.name}
            with suppress(HangError):
                self._ask(Stream.state_dict, states)
        for pulse in self._pulses:
            if pulse.hang and pulse not in known:
                log.warning("%s It was being saved, and the checkpoint lacks it.", pulse.hang)
        ahead = {i: tuple(step) for i, step in self._ahead.items()}
        self._saved = [states[i] for i in sorted(states)]
        return {"envs": self._saved, "ahead": ahead}

    def load_state_dict(self, state: dict[str, Any]) -> list[Restored]:
        """Returns how each environment fared. One whose episode is cut will be reset."""
        self._saved = state["envs"]
        loadable: list[Any] = [saved if "now" in saved else {} for saved in self._saved]
        results = self._ask(Stream.load_state_dict, {}, loadable)
        for i, saved in enumerate(self._saved):
            if "hung" in saved:
                results[i] = Restored(False, f"{saved['hung'].lower()} had hung")
        ahead = state.get("ahead", {})
        self._ahead = {i: step for i, step in ahead.items() if not results[i].is_cut}
        return results

    def close(self) -> None:
        streams, self._streams = self._streams, []
        for stream, pulse in reversed(list(zip(streams, self._pulses, strict=False))):
            if not close_watched(pulse.name, stream.close):
                break  # the others would most likely keep us waiting too
        if workers := self._workers:
            self._workers, pulse = [], Pulse("A worker", remote=True)
            pulse.begin()
            patience = 1 if self._busy else 60  # no answer is needed now
            late = dismiss(workers, patience, lambda: bool(pulse.hang))
            pulse.end()
            for worker in [] if self._busy else late:
                log.warning("%s hung as it was being closed, and was killed.", worker.name)

    def _ask(self, method: Callable[..., Any], answers: Answers, items: Any = None) -> list[Any]:
        """Call a method of each stream that has no answer yet, with its own of the `items`."""
        if not self._are_built:  # which may take longer than a step may
            self._are_built = True
            self._ask_workers(id, {}, None, timed=False)
        if not (streams := self._streams):
            self._ask_workers(method, answers, items)
        elif items is None:
            Pulse.call_each(self._pulses, lambda i: method(streams[i]), answers)
        else:
            Pulse.call_each(self._pulses, lambda i: method(streams[i], items[i]), answers)
        return [answers[i] for i in range(len(self._pulses))]

    def _ask_workers(
        self, method: Callable[..., Any], answers: Answers, items: Any, timed: bool = True
    ) -> None:
        asked = [i for i in range(len(self._workers)) if i not in answers]
        for i in asked:
            self._pulses[i].begin(timed)
            self._workers[i].send((method, [] if items is None else [items[i]]))
        self._busy = {self._workers[i]: i for i in asked}
        while self._busy:
            for worker in [worker for worker, i in self._busy.items() if self._pulses[i].hang]:
                worker.kill()
                del self._busy[worker]
            for worker, answer in listen(self._busy).items():
                if isinstance(answer, Death):  # it must not wait behind a slow worker
                    raise answer
                answers[i := self._busy.pop(worker)] = answer
                self._pulses[i].end()
        for error in [*map(answers.get, asked), *(self._pulses[i].hang for i in asked)]:
            if isinstance(error, FrameworkError):
                raise error


def _host(line: Line, *arguments: Any) -> None:
    with closing(_WatchedStream(*arguments)) as stream:
        for method, own in iter(line.receive, None):
            line.send(method(stream, *own))
