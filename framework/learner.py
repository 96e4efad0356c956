"""Decides when the agent updates, and on which rows."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric import Fabric

from framework.actor import to_arrays, to_tensors
from framework.agent import Agent, Replay, Rollouts, Sequences, Tensors, Transitions
from framework.envs.observations import Arrays
from framework.errors import ConfigError, FrameworkError
from framework.metrics import Averages, Stopwatch
from sheeprl_buffers import Buffer, NotEnoughData, Prioritized

log = logging.getLogger(__name__)


class Schedule:
    """Earns `replay_ratio` updates for each step after the warm-up."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._filling_since = 0  # the step at which the buffer was last empty
        self._counted = 0
        self._owed = 0.0

    def due(self, step: int) -> int:
        warm_at = self._filling_since + self._replay.learning_starts
        self._owed += self._replay.replay_ratio * max(step - max(self._counted, warm_at), 0)
        self._counted = step
        due = int(self._owed + 1e-9)  # ten times 0.1 must make one
        self._owed -= due
        return due

    def is_first_warm_up(self, step: int) -> bool:
        return step < self._replay.learning_starts + min(self._filling_since, 0)

    def warm_up_from(self, step: int) -> None:
        self._filling_since = step

    def state_dict(self) -> dict[str, Any]:
        return {"filling_since": self._filling_since, "counted": self._counted, "owed": self._owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._filling_since, self._counted = state["filling_since"], state["counted"]
        self._owed = state["owed"]


class Learner:
    def __init__(
        self, fabric: Fabric, agent: Agent, buffer: Buffer, n_envs: int, dry_run: bool
    ) -> None:
        self._fabric, self._agent, self._buffer = fabric, agent, buffer
        self._n_envs, self._dry_run = n_envs, dry_run
        source = agent.learns_from
        self.schedule = Schedule(source if isinstance(source, Replay) else Replay(batch_size=0))
        self.updates = 0
        self._has_starved = False

    def acts_at_random(self, step: int) -> bool:
        source = self._agent.learns_from
        is_random = isinstance(source, Replay) and source.random_start
        return is_random and self.schedule.is_first_warm_up(step)

    def learn(self, step: int, averages: Averages, watch: Stopwatch) -> bool:
        """Make the updates that are due at `step`. Returns whether there were any."""
        before = self.updates
        source, total = self._agent.learns_from, self._agent.settings.total_steps
        # It stops short of 1, or the last update would be made at a rate annealed to 0.
        last_share = source.steps * self._n_envs if isinstance(source, Rollouts) else 0
        self._agent.progress = min(step, max(total - last_share, 0)) / total
        for batch in self._batches(step):
            tensors = self._join_frames(to_tensors(batch, self._fabric.device))
            watch.lap("sample")
            self._agent.train()
            metrics, new_values = self._agent.update(tensors)
            self._agent.eval()
            averages.add(_finite(metrics, step))
            self._write_back(batch, to_arrays(new_values))
            self.updates += 1
            watch.lap("update")
        return self.updates > before

    def first_update_step(self) -> int:
        """The fewest steps after which a new run can update."""
        source = self._agent.learns_from
        if isinstance(source, Rollouts):
            return source.steps * self._n_envs
        window = (source.length - 1) * self._n_envs if isinstance(source, Sequences) else 1
        return max(source.learning_starts + math.ceil(1 / source.replay_ratio), window)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self.schedule.load_state_dict(state["schedule"])

    def _batches(self, step: int) -> Iterator[dict[str, Any]]:
        source, buffer = self._agent.learns_from, self._buffer
        if isinstance(source, Rollouts):
            if buffer.n_stored >= (source.steps + 1) * self._n_envs:
                yield {
                    key: rows.reshape(self._n_envs, -1, *rows.shape[1:]).swapaxes(0, 1).copy()
                    for key, rows in buffer.get_all_rows().items()
                }
            return
        due = self.schedule.due(step)
        for _ in range(1 if self._dry_run else due):
            try:
                if isinstance(source, Transitions):
                    yield buffer.sample_transitions(source.batch_size, source.n_step, source.gamma)
                else:
                    yield buffer.sample_sequences(source.batch_size, source.length, source.online)
            except NotEnoughData as error:
                if self.updates and not (self._has_starved or self._dry_run):
                    self._has_starved = True
                    log.warning(
                        "From step %d, updates are skipped. %s An EpisodeBuffer drops episodes "
                        "longer than buffer.size; raise that, or use buffer=replay.",
                        step,
                        error,
                    )
                return

    def _join_frames(self, batch: Tensors) -> Tensors:
        """A buffer stacks frames on an axis of their own, and an agent takes them on the last."""
        spaces = self._agent.spaces
        if spaces.frame_stack > 1 and isinstance(self._agent.learns_from, Replay):
            for key, shape in spaces.observations.items():
                for name in batch.keys() & {key, f"next_{key}"}:
                    batch[name] = batch[name].movedim(-len(shape) - 1, -2).flatten(-2)
        return batch

    def _write_back(self, batch: dict[str, Any], values: Arrays) -> None:
        priorities = values.pop("_priorities", None)
        if values and "_ids" in batch:  # a rollout has none, and is dropped next
            self._buffer.update(batch["_ids"], values)
        if not isinstance(self._buffer.sampler, Prioritized):
            return
        if priorities is None:
            raise ConfigError(
                f"A prioritized buffer needs {type(self._agent).__name__}.update to return "
                "'_priorities' among the new values of its rows."
            )
        ids = batch["_ids"]
        self._buffer.update_priorities(ids[0] if ids.ndim == 2 else ids, priorities)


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
