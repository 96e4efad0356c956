"""All that decides the future of a run, and how it goes into a checkpoint and comes back."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from framework import plain, randomness
from framework.agent import Agent, Rollouts
from framework.checkpoint import CheckpointCallback, restore_buffer
from framework.checkpoint_folder import Checkpoint, find_checkpoint, list_checkpoints, step_of
from framework.cluster import lone_fabric
from framework.collector import Collector
from framework.config.schema import Config
from framework.decoupled.feed import DecoupledFeed
from framework.envs.stream import Restored
from framework.errors import CheckpointError, FrameworkError
from framework.learner import Learner
from framework.metrics import Stopwatch
from framework.run_folder import CHECKPOINTS
from framework.saved_config import Changes
from framework.trainables import Trainables
from sheeprl_buffers import Buffer

log = logging.getLogger(__name__)

# Changing any other `env` key makes other environments, which cannot take over the open episodes.
_HARMLESS_ENV_KEYS = ("env.sync_env", "env.info_keys", "env.capture_video")
_ROLLOUT_KEYS = {"env.num_envs", "algo.rollout_steps", "actors.count", "the number of ranks"}


class Run:
    """One rank's part of a run. All ranks must make each call but `keep_if_best`."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        fabric: Fabric,
        agent: Agent,
        buffer: Buffer,
        feed: Collector | DecoupledFeed,
    ) -> None:
        self.config, self.folder, self.fabric = config, folder, fabric
        self.agent, self.feed, self.buffer = agent, feed, buffer
        self.learner = Learner(self.agent, self.buffer, fabric.device, config.dry_run)
        self.watch = Stopwatch()
        self.owes_evaluation = False  # a signal does not wait for one, so the resume makes it up
        self._checkpoints = CheckpointCallback(folder / CHECKPOINTS, config.checkpoint.keep_last)
        self._ranks, self._trainables = self.agent.ranks, Trainables(self.agent)

    @property
    def step(self) -> int:
        return self.feed.step

    def save(self) -> None:
        own = {
            "feed": self.feed.state_dict(),
            "random": randomness.capture(),
            "averages": self.learner.averages.sums,
        }
        state = self._policy_state() | {
            "trainables": self._trainables,
            "learner": self.learner,
            "ranks": self._ranks.gather(own),
            "seconds": self.watch.seconds,
            "owes_evaluation": self.owes_evaluation,
        }
        buffer = self.buffer if self.config.buffer.checkpoint else None
        info = {"config": self.config.to_stored()}
        self._checkpoints.on_checkpoint(self.fabric, self.step, state, buffer, info)

    def check_savable(self) -> None:
        """Find state that no checkpoint can hold now, and not when a signal asks for one."""
        plain.encode({"agent": self.agent.state_dict(), "feed": self.feed.state_dict()})

    def resume(self, checkpoint: Checkpoint, state: dict[str, Any], changes: Changes) -> None:
        self.agent.load_state_dict(state["agent"])
        self._trainables.load_state_dict(state["trainables"])
        self.learner.load_state_dict(state["learner"])
        self.feed.step = checkpoint.step
        self.watch.seconds |= state["seconds"]
        self.owes_evaluation = state["owes_evaluation"]

        changed = [k for k in changes if k.startswith("env.") and k not in _HARMLESS_ENV_KEYS]
        changed += changes.keys() & {"actors.count"}
        changed += ["the number of ranks"] * (len(state["ranks"]) != self._ranks.count)
        self._resume_buffer(checkpoint, [*changes, *changed])
        own = state["ranks"][self._ranks.index] if self._ranks.index < len(state["ranks"]) else None
        if own and not changed:
            self._report(self.feed.load_state_dict(own["feed"]))
        else:
            _warn_not_exact(f"{', '.join(changed)} changed, so the environments start anew.")
            self.buffer.truncate_episodes()
        if own:
            self.learner.averages.sums = own["averages"]
            randomness.restore(own["random"])  # last, as replaying may have drawn numbers

    def initialize(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        """Start from another run's weights, and from its buffer if the config says so."""
        self.agent.load_state_dict(state["agent"])
        if self.config.checkpoint.init_buffer:
            self.learner.schedule.warm_up_from(-self._restore_buffer(checkpoint))
            self.buffer.truncate_episodes()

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
        best.on_checkpoint(lone_fabric(), self.step, self._policy_state(), info=info)

    def _policy_state(self) -> dict[str, Any]:
        weights = self.agent.state_dict()
        for key, value in weights.items():
            if isinstance(value, torch.Tensor) and value.isnan().any():
                raise FrameworkError(
                    f"The weight '{key}' is NaN at step {self.step}. No checkpoint holds it."
                )
        return {"agent": weights, "spaces": self.agent.spaces}

    def _resume_buffer(self, checkpoint: Checkpoint, changed: list[str]) -> None:
        is_rollout = isinstance(self.agent.learns_from, Rollouts)
        if not checkpoint.buffers:
            self.learner.schedule.warm_up_from(self.step)
            log.warning(
                "This resume is not exact: the buffer was not saved, or was left out. "
                "It is refilled before learning goes on."
            )
        elif is_rollout and (self.config.actors.count or _ROLLOUT_KEYS.intersection(changed)):
            log.info("A new rollout begins, in place of the unfinished one.")
        else:
            self._restore_buffer(checkpoint)

    def _restore_buffer(self, checkpoint: Checkpoint) -> int:
        restore_buffer(self.fabric, checkpoint, self.buffer)
        n_rows = self._ranks.add_up(self.buffer.n_stored)
        log.info("The buffer has %s rows again.", f"{n_rows:,}")
        return n_rows

    def _report(self, results: list[Restored]) -> None:
        if lost := [i for i, result in enumerate(results) if not result.exact]:
            self.buffer.truncate_episodes(lost)
        results = [result for part in self._ranks.gather(results) for result in part]
        if failures := [result.how for result in results if not result.exact]:
            _warn_not_exact(
                f"{len(failures)} of {len(results)} environments could not be restored, as "
                f"{failures[0]}."
            )
        else:
            log.info("The environments were restored %s.", results[0].how)


def _warn_not_exact(reason: str) -> None:
    log.warning("This resume is not exact: %s Open episodes are closed as truncated.", reason)
