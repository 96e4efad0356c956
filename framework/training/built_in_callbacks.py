"""The callbacks that config keys turn on: keeping the best policy, and stopping at a score."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from framework.checkpoint.callback import CheckpointCallback, tolerating_full_disk
from framework.checkpoint.checkpoint_folder import find_checkpoint, list_checkpoints, step_of
from framework.config.schema import EvalConfig
from framework.distributed.fabrics import lone_fabric
from framework.errors import CheckpointError

log = logging.getLogger(__name__)

PolicyState = Callable[[], dict[str, Any]]  # gives what `load_policy` needs


def built_in_callbacks(config: EvalConfig, policy_state: PolicyState) -> list[Any]:
    callbacks: list[Any] = [KeepBest(policy_state)] if config.every else []
    return callbacks if config.stop_at is None else [*callbacks, StopAt(config.stop_at)]


class KeepBest:
    """Keeps the policy in `best/` if no earlier one, even of a killed process, scored higher."""

    def __init__(self, policy_state: PolicyState) -> None:
        self._policy_state = policy_state

    def on_evaluation(self, run: Any, metrics: dict[str, float]) -> None:
        if run.rank != 0:
            return
        best, score = CheckpointCallback(run.folder / "best", keep_last=1), metrics["eval/return"]
        with suppress(CheckpointError):
            if find_checkpoint(best.folder).info["eval/return"] >= score:
                return
        state, info = self._policy_state(), {"config": run.config, "eval/return": score}
        with tolerating_full_disk("the best policy"):
            for path in list_checkpoints(best.folder):
                if step_of(path) > run.step:
                    best.remove(path)
            best.on_checkpoint(lone_fabric(), run.step, state, info=info)


class StopAt:
    """Stops the run once an evaluation reaches `target`, and again if it is resumed as it was."""

    def __init__(self, target: float) -> None:
        self._target = target
        self._score: float | None = None  # of the latest evaluation

    def on_train_start(self, run: Any) -> None:
        self._stop_if_reached(run)

    def on_evaluation(self, run: Any, metrics: dict[str, float]) -> None:
        self._score = metrics["eval/return"]
        self._stop_if_reached(run)

    def state_dict(self) -> dict[str, Any]:
        return {"score": self._score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score = state["score"]

    def _stop_if_reached(self, run: Any) -> None:
        if self._score is not None and self._score >= self._target:
            log.info("The return, %g, has reached eval.stop_at=%g.", self._score, self._target)
            run.stop()
