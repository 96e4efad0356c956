"""Updates the agent on each batch that its source finds due."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from lightning_fabric import Fabric

from framework.agent import Agent, Tensors
from framework.device.transfer import to_arrays
from framework.report.metrics import Stopwatch
from framework.spaces.observations import Arrays
from framework.state import randomness
from framework.training.interval_metrics import IntervalMetrics
from framework.training.sources import Source


class Learner:
    """The agent is in training mode, and under autocast, only while it updates.

    Attributes:
        updates: How many the run has made.
    """

    def __init__(
        self,
        agent: Agent,
        source: Source,
        fabric: Fabric,
        metrics: IntervalMetrics,
        watch: Stopwatch,
    ) -> None:
        self.updates = 0
        self._agent, self._source, self._fabric = agent, source, fabric
        self._metrics, self._watch = metrics, watch
        self._set_training = _mode_switch(agent)
        self._latest_batch: Tensors = {}

    def learn(self, step: int) -> int:
        """Make the updates that are due at `step`, and return how many they were."""
        before = self.updates
        self.set_progress(step)
        for batch in self._source.batches(step, before):
            self._latest_batch = batch
            self._set_training(True)
            with self._fabric.autocast():
                metrics, new_values = self._agent.update(batch)
            self._set_training(False)
            self.updates += 1
            self._metrics.add_update({**metrics, **self._agent._schedules.metrics()}, step)
            self._source.write_back(new_values)
            self._watch.lap("update")
        if self.updates > before:
            self._watch.lap("update")  # what the source has finished since
        return self.updates - before

    def set_progress(self, step: int) -> None:
        self._agent.progress = self._source.progress(step)

    def pictures(self) -> Arrays:
        """The agent's, of the latest batch. Drawing leaves no trace, and compiles nothing."""
        if not self._latest_batch:
            return {}
        eagerly = torch.compiler.set_stance if self._agent.settings.compile else nullcontext
        with torch.no_grad(), randomness.preserved(), eagerly("force_eager"):
            return to_arrays(self._agent.pictures(self._latest_batch))

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "schedule": self._source.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self._source.load_state_dict(state["schedule"])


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
