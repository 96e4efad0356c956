"""All that decides the future of a run, and how it goes into a checkpoint and comes back."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric

from framework import plain, randomness
from framework.agent import Rollouts
from framework.checkpoint import CheckpointCallback
from framework.checkpoint_folder import Checkpoint, find_checkpoint, list_checkpoints, step_of
from framework.collector import Collector, warn_not_exact
from framework.config.schema import Config
from framework.display import transfer_progress
from framework.errors import CheckpointError, FrameworkError
from framework.learner import Learner
from framework.metrics import Averages, Stopwatch
from framework.saved_config import Changes
from framework.trainables import Trainables
from sheeprl_buffers import Buffer

log = logging.getLogger(__name__)

# Changing any other `env` key makes other environments, which cannot take over the open episodes.
_HARMLESS_ENV_KEYS = ("env.sync_env", "env.info_keys", "env.capture_video")


class Run:
    def __init__(
        self, config: Config, folder: Path, fabric: Fabric, collector: Collector, buffer: Buffer
    ) -> None:
        self.config, self.folder, self.fabric = config, folder, fabric
        self.agent, self.collector, self.buffer = collector.actor.agent, collector, buffer
        self.learner = Learner(fabric, self.agent, buffer, config.env.num_envs, config.dry_run)
        self.averages, self.watch = Averages(), Stopwatch()
        self.owes_evaluation = False  # a signal does not wait for one, so the resume makes it up
        self._trainables = Trainables(self.agent)

    @property
    def step(self) -> int:
        return self.collector.step

    def save(self) -> None:
        state = self._policy_state() | {
            "trainables": self._trainables,
            "learner": self.learner,
            "collector": self.collector,
            "random": randomness.capture(),
            "averages": self.averages.sums,
            "seconds": self.watch.seconds,
            "owes_evaluation": self.owes_evaluation,
        }
        self.fabric.call(
            "on_checkpoint",
            fabric=self.fabric,
            step=self.step,
            state=state,
            buffer=self.buffer if self.config.buffer.checkpoint else None,
            info={"config": self.config.to_stored()},
        )

    def check_savable(self) -> None:
        """Find state that no checkpoint can hold now, and not when a signal asks for one."""
        plain.encode({"agent": self.agent.state_dict(), "collector": self.collector.state_dict()})

    def resume(self, checkpoint: Checkpoint, state: dict[str, Any], changes: Changes) -> None:
        self.agent.load_state_dict(state["agent"])
        self._trainables.load_state_dict(state["trainables"])
        self.learner.load_state_dict(state["learner"])
        self.collector.step = checkpoint.step
        self.averages.sums = state["averages"]
        self.watch.seconds |= state["seconds"]
        self.owes_evaluation = state["owes_evaluation"]
        self._resume_buffer(checkpoint, changes)

        env_keys = [k for k in changes if k.startswith("env.") and k not in _HARMLESS_ENV_KEYS]
        if env_keys:
            warn_not_exact(f"{', '.join(env_keys)} changed, so the environments start anew.")
            self.buffer.truncate_episodes()
        elif lost := self.collector.load_state_dict(state["collector"]):
            self.buffer.truncate_episodes(lost)
        randomness.restore(state["random"])  # last, as replaying may have drawn numbers

    def initialize(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        """Start from another run's weights, and from its buffer if the config says so."""
        self.agent.load_state_dict(state["agent"])
        if self.config.checkpoint.init_buffer:
            self._restore_buffer(checkpoint)
            self.buffer.truncate_episodes()
            self.learner.schedule.warm_up_from(-self.buffer.n_stored)

    def keep_if_best(self, mean_return: float) -> None:
        """Keep the policy in `best/` if no earlier one, even of a killed process, scored higher."""
        best = CheckpointCallback(self.folder / "best", keep_last=1)
        with suppress(CheckpointError):
            if find_checkpoint(best.folder).info["eval/return"] >= mean_return:
                return
        info = {"config": self.config.to_stored(), "eval/return": mean_return}
        for path in list_checkpoints(best.folder):
            if step_of(path) > self.step:
                best.remove(path)
        best.on_checkpoint(self.fabric, self.step, self._policy_state(), info=info)

    def _policy_state(self) -> dict[str, Any]:
        weights = self.agent.state_dict()
        for key, value in weights.items():
            if isinstance(value, torch.Tensor) and value.isnan().any():
                raise FrameworkError(
                    f"The weight '{key}' is NaN at step {self.step}. No checkpoint holds it."
                )
        return {"agent": weights, "spaces": self.agent.spaces}

    def _resume_buffer(self, checkpoint: Checkpoint, changes: Changes) -> None:
        is_rollout = isinstance(self.agent.learns_from, Rollouts)
        if not checkpoint.buffers:
            self.learner.schedule.warm_up_from(self.step)
            log.warning(
                "This resume is not exact: the buffer was not saved, or was left out. "
                "It is refilled before learning goes on."
            )
        elif is_rollout and changes.keys() & {"env.num_envs", "algo.rollout_steps"}:
            log.info("The unfinished rollout has another shape, so a new one begins.")
        else:
            self._restore_buffer(checkpoint)

    def _restore_buffer(self, checkpoint: Checkpoint) -> None:
        with transfer_progress("Loading the buffer") as progress:
            self.buffer.restore(checkpoint.buffers[0], progress=progress)
        log.info("The buffer has %s rows again.", f"{self.buffer.n_stored:,}")
