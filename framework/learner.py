"""Decides when the agent updates, and on which rows."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

from framework import randomness
from framework.agent import Agent, Replay, Rollouts, Sequences, Tensors, Transitions
from framework.envs.observations import Arrays
from framework.errors import ConfigError, FrameworkError
from framework.metrics import Averages, Stopwatch
from framework.transfer import to_arrays, upload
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


class _Outcome(NamedTuple):
    step: int
    ids: Any  # of the batch's rows; a rollout has none
    metrics: Tensors
    new_values: Tensors


class Learner:
    """A GPU works on an update long after `Agent.update` has returned.

    So its outcome is left unread until `settle`, and meanwhile the next batch is sampled and sent,
    or the environments step.
    """

    def __init__(self, agent: Agent, buffer: Buffer, device: torch.device, dry_run: bool) -> None:
        self._agent, self._buffer, self._device, self._dry_run = agent, buffer, device, dry_run
        self._source, self._n_envs = agent.learns_from, buffer.n_envs * agent.ranks.count
        self._replay = self._source if isinstance(self._source, Replay) else Replay(batch_size=0)
        self.schedule, self.averages = Schedule(), Averages()
        self.updates = 0
        self._set_training = _mode_switch(agent)
        self._has_starved = False
        self._unsettled: _Outcome | None = None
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
        agent, source, before = self._agent, self._source, self.updates
        self.set_progress(step)
        if isinstance(source, Rollouts) and rollout is None:
            return 0
        for batch in [rollout] if rollout else self._replayed(step):
            tensors = self._last_batch = self._join_frames(upload(batch, self._device))
            watch.lap("sample")
            self.settle()
            if agent.settings.compile:
                torch.compiler.cudagraph_mark_step_begin()  # earlier outputs may be overwritten
            self._set_training(True)
            self._unsettled = _Outcome(step, batch.get("_ids"), *agent.update(tensors))
            self._set_training(False)
            self.updates += 1
            watch.lap("update")
        return self.updates - before

    def settle(self) -> bool:
        """Take in the last update's metrics and new values. Returns whether any were waiting."""
        outcome, self._unsettled = self._unsettled, None
        if outcome is not None:
            self.averages.add(_finite(outcome.metrics, outcome.step))
            self._write_back(outcome.ids, to_arrays(outcome.new_values))
        return outcome is not None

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

    def _replayed(self, step: int) -> Iterator[Arrays]:
        due = self.schedule.due(step, self._replay, self._agent.ranks.count)
        if self._dry_run:
            due = 0 if self._last_batch else 1
        for _ in range(due):
            batch = self._sample(step)
            if any(self._agent.ranks.highest(not batch)):  # all ranks update, or none does
                return
            yield batch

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

    def _write_back(self, ids: Any, values: Arrays) -> None:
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


def _finite(metrics: dict[str, torch.Tensor], step: int) -> dict[str, float]:
    values = {}
    for key, metric in metrics.items():
        tensor = torch.as_tensor(metric)
        if tensor.numel() != 1:
            raise FrameworkError(
                f"The metric '{key}' must be one number, not {list(tensor.shape)}."
            )
        values[key] = value = float(tensor.item())
        if not math.isfinite(value):
            raise FrameworkError(
                f"'{key}' became {value} at step {step}. No checkpoint holds it; resume from the "
                "last one with a lower learning rate, or check the scale of the observations."
            )
    return values
