"""What a callback sees of a run, and what it can do to it."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from framework.envs.requests import Request
from framework.envs.watchdog import HangError
from framework.errors import ActorError, FrameworkError
from framework.report.metrics import MetricsLog
from framework.state import plain
from framework.training.run import Run
from sheeprl_buffers import Buffer


class LiveEnvs:
    """This rank's training environments, wherever they run. The methods are named as Gymnasium's.

    A name is looked up on the wrappers, from the outside in, and then on the environment. Answers
    come as a list with one for each environment, or with only one from a batched simulator.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment."""
        return self._ask(Request("call", name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """Read an attribute of each environment."""
        return self._ask(Request("get", name, (), {}))

    def set_attr(self, name: str, value: Any) -> None:
        """Give an attribute the same value in each environment."""
        self._ask(Request("set", name, (value,), {}))

    def _ask(self, request: Request) -> list[Any]:
        plain.encode([*request.args, request.kwargs], f"the arguments for {request.name}")
        try:
            return self._run.feed.ask_envs(copy.deepcopy(request))
        except (ActorError, HangError) as error:
            if self._run.ranks.count == 1:
                raise
            raise FrameworkError(str(error)) from None  # the others would not join in a last save


class LiveRun:
    """The `run` that each hook of a callback gets.

    Attributes:
        agent: The agent that is being trained.
        envs: The training environments.
        config: A copy of the config, as nested dicts.
        folder: The run's folder.
        rank: This process's rank. Each rank has callbacks of its own.
        is_stopping: Whether a callback has called `stop`.
    """

    def __init__(self, run: Run, metrics_log: MetricsLog | None) -> None:
        self._run, self._metrics_log = run, metrics_log
        self.agent, self.envs, self.config = run.agent, LiveEnvs(run), run.config.to_stored()
        self.folder, self.rank = run.folder, run.ranks.index
        self.is_stopping = False

    @property
    def step(self) -> int:
        """The environment steps so far, over all ranks."""
        return self._run.step

    @property
    def buffer(self) -> Buffer:
        """This rank's rows. For an on-policy agent, those of the unfinished rollout."""
        self._run.source.store.write_to_buffer()
        return self._run.buffer

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's metrics. NaN is left out, and only rank 0's are written."""
        numbers = {name: _as_metric(name, value) for name, value in metrics.items()}
        finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
        if self._metrics_log and finite:
            self._metrics_log.write(self.step, finite)

    def stop(self) -> None:
        """End the run at this step, with a checkpoint from which a resume would go on."""
        self.is_stopping = True


def _as_metric(name: Any, value: Any) -> float:
    if not isinstance(name, str) or name == "step":
        raise FrameworkError(f"A callback cannot log a metric under the name {name!r}.")
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (RuntimeError, TypeError, ValueError):
        raise FrameworkError(f"The metric '{name}' must be one number, not {value!r}.") from None
