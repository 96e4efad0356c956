"""Decides when the agent updates, and on which rows."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from lightning_fabric import Fabric

from framework.agent import Agent, Replay, Rollouts, Sequences, Tensors, Transitions
from framework.device.transfer import download, to_arrays, upload, wait_for, works_apart
from framework.errors import ConfigError
from framework.report.metrics import Averages, Stopwatch
from framework.spaces.observations import Arrays
from framework.state import randomness
from framework.training.unread import UnreadMetrics
from sheeprl_buffers import Buffer, NotEnoughData, Prioritized

log = logging.getLogger(__name__)


@dataclass
class Schedule:
    """Earns `replay_ratio` updates for each of a rank's steps after the warm-up."""

    filling_since: int = 0  # the step at which the buffer was last empty
    counted: int = 0
    owed: float = 0.0

    def due(self, step: int, replay: Replay, n_ranks: int) -> int:
        warm_at = self.filling_since + replay.learning_starts
        self.owed += replay.replay_ratio / n_ranks * max(step - max(self.counted, warm_at), 0)
        self.counted = step
        due = int(self.owed + 1e-9)  # ten times 0.1 must make one
        self.owed -= due
        return due


class _Batch(NamedTuple):
    rows: Arrays  # as they were sampled
    tensors: Tensors


class _Outcome(NamedTuple):
    ids: Any  # of the batch's rows; a rollout has none
    new_values: Callable[[], Arrays]


class Learner:
    """A GPU works on an update long after `Agent.update` has returned.

    Meanwhile the host stores the new values from the update before it, and samples the batch for
    the one after it. This lag is always one update, whatever the timing, and checkpoints hold what
    is under way. On the CPU, nothing is left under way when `learn` returns.
    """

    def __init__(self, agent: Agent, buffer: Buffer, fabric: Fabric, dry_run: bool) -> None:
        self._agent, self._buffer, self._fabric, self._dry_run = agent, buffer, fabric, dry_run
        self._source, self._n_envs = agent.learns_from, buffer.n_envs * agent.ranks.count
        self._replay = self._source if isinstance(self._source, Replay) else Replay(batch_size=0)
        self._device, self._lags = fabric.device, works_apart(fabric.device)
        self.schedule, self.averages = Schedule(), Averages()
        self.unread = UnreadMetrics(self.averages, waits=self._lags)
        self.updates = 0
        self._set_training = _mode_switch(agent)
        self._has_starved = False
        self._unstored: _Outcome | None = None
        self._next_batch: _Batch | None = None
        self._last_batch: Tensors = {}

    def acts_at_random(self, step: int) -> bool:
        """Only in the first warm-up, which rows from another run shorten."""
        warm_at = self._replay.learning_starts + min(self.schedule.filling_since, 0)
        return self._replay.random_start and step < warm_at

    def set_progress(self, step: int) -> None:
        # It stops short of 1, or the last rollout would be learnt at a rate annealed to 0.
        source, total = self._source, self._agent.settings.total_steps
        last_share = source.steps * self._n_envs if isinstance(source, Rollouts) else 0
        self._agent.progress = min(step, max(total - last_share, 0)) / total

    def learn(self, step: int, rollout: Arrays | None, watch: Stopwatch) -> int:
        """Make the updates that are due at `step`, and return how many they were."""
        before = self.updates
        self.set_progress(step)
        if rollout:
            self._update(step, self._upload(rollout, watch), watch)
            wait_for(self._device)  # as acting is about to
        elif isinstance(self._source, Replay):
            self._learn_from_replay(step, watch)
        if self.updates > before:
            if rollout or not self._lags:
                self._store()
            watch.lap("update")
        return self.updates - before

    def pictures(self) -> Arrays:
        """Drawing them leaves no trace in the run, and compiles nothing."""
        eagerly = torch.compiler.set_stance if self._agent.settings.compile else nullcontext
        with torch.no_grad(), randomness.preserved(), eagerly("force_eager"):
            return to_arrays(self._agent.pictures(self._last_batch)) if self._last_batch else {}

    def first_update_step(self) -> int:
        """The fewest steps after which a new run can update."""
        source = self._source
        if isinstance(source, Rollouts):
            return source.steps * self._n_envs
        window = (source.length - 1) * self._n_envs if isinstance(source, Sequences) else 1
        first = math.ceil(self._agent.ranks.count / source.replay_ratio)
        return max(source.learning_starts + first, window)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "schedule": asdict(self.schedule)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.schedule = state["updates"], Schedule(**state["schedule"])

    def under_way(self) -> dict[str, Any]:
        """This rank's part of the state, which goes with the rows of its buffer."""
        batch, outcome = self._next_batch, self._unstored
        return {
            "batch": batch and batch.rows,
            "outcome": outcome and (outcome.ids, outcome.new_values()),
        }

    def take_up(self, under_way: dict[str, Any]) -> None:
        if rows := under_way["batch"]:
            self._next_batch = self._upload(rows, Stopwatch())
        if outcome := under_way["outcome"]:
            self._unstored = _Outcome(outcome[0], lambda: outcome[1])

    def _learn_from_replay(self, step: int, watch: Stopwatch) -> None:
        due = self.schedule.due(step, self._replay, self._agent.ranks.count)
        if self._dry_run:
            due = 0 if self._last_batch else 1
        for left in reversed(range(due)):
            batch, self._next_batch = self._next_batch or self._fetch(step, watch), None
            if any(self._agent.ranks.highest(batch is None)):  # all ranks update, or none does
                return
            assert batch is not None
            self._update(step, batch, watch)
            if left or self._lags:
                self._next_batch = self._fetch(step, watch)

    def _update(self, step: int, batch: _Batch, watch: Stopwatch) -> None:
        self._last_batch = batch.tensors
        self._set_training(True)
        with self._fabric.autocast():
            metrics, new_values = self._agent.update(batch.tensors)
        self._set_training(False)
        self.updates += 1
        self.unread.add(metrics, step)
        if not isinstance(self._buffer.sampler, Prioritized):
            new_values = {key: value for key, value in new_values.items() if key != "_priorities"}
        outcome = _Outcome(batch.rows.get("_ids"), download(new_values, self._device))
        self._store()
        self._unstored = outcome
        watch.lap("update")

    def _fetch(self, step: int, watch: Stopwatch) -> _Batch | None:
        rows = self._sample(step)
        return self._upload(rows, watch) if rows else None

    def _upload(self, rows: Arrays, watch: Stopwatch) -> _Batch:
        batch = _Batch(rows, self._join_frames(upload(rows, self._device)))
        watch.lap("sample")
        return batch

    def _sample(self, step: int) -> Arrays:
        source, buffer = self._source, self._buffer
        try:
            if isinstance(source, Transitions):
                return buffer.sample_transitions(source.batch_size, source.n_step, source.gamma)
            assert isinstance(source, Sequences)
            return buffer.sample_sequences(source.batch_size, source.length, source.online)
        except NotEnoughData as error:
            if self.updates and not (self._has_starved or self._dry_run):
                self._has_starved = True
                log.warning(
                    "From step %d, updates are skipped. %s An EpisodeBuffer drops episodes "
                    "longer than buffer.size; raise that, or use buffer=replay.",
                    step,
                    error,
                )
            return {}

    def _join_frames(self, batch: Tensors) -> Tensors:
        """A buffer stacks frames on an axis of their own, and an agent takes them on the last."""
        spaces = self._agent.spaces
        if spaces.frame_stack > 1 and isinstance(self._source, Replay):
            for key, shape in spaces.observations.items():
                for name in batch.keys() & {key, f"next_{key}"}:
                    batch[name] = batch[name].movedim(-len(shape) - 1, -2).flatten(-2)
        return batch

    def _store(self) -> None:
        """Write an update's new values back to the rows that they are for."""
        outcome, self._unstored = self._unstored, None
        if outcome is None:
            return
        ids, values = outcome.ids, outcome.new_values()
        priorities = values.pop("_priorities", None)
        if values and ids is not None:
            self._buffer.update(ids, values)
        if not isinstance(self._buffer.sampler, Prioritized):
            return
        if priorities is None:
            raise ConfigError(
                f"A prioritized buffer needs {type(self._agent).__name__}.update to return "
                "'_priorities' among the new values of its rows."
            )
        self._buffer.update_priorities(ids[0] if ids.ndim == 2 else ids, priorities)


def _mode_switch(agent: Agent) -> Callable[[bool], Any]:
    """`agent.train`, without its slow walk over the modules unless one has a say in it."""
    modules, base = list(agent.modules()), torch.nn.Module
    kinds = {type(module) for module in modules}
    if any(k.train is not base.train or k.__setattr__ is not base.__setattr__ for k in kinds):
        return agent.train

    def switch(mode: bool) -> None:
        for module in modules:
            vars(module)["training"] = mode

    return switch
