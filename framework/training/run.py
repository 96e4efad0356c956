"""All that decides the future of a run: how it is built, saved and brought back."""

import logging
import re
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from framework.agent import Agent, Replay, Rollouts, make_agent
from framework.checkpoint import run_folder
from framework.checkpoint.background import BackgroundCheckpoints
from framework.checkpoint.callback import CheckpointCallback, restore_buffer
from framework.checkpoint.checkpoint_folder import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    step_of,
)
from framework.checkpoint.run_folder import CHECKPOINTS
from framework.checkpoint.saved_config import refuse_misfit
from framework.collect.actor_feed import DecoupledFeed
from framework.collect.collector import Collector, NoFeed
from framework.config.schema import Config
from framework.data import loading
from framework.device import exactness
from framework.device.transfer import check_device
from framework.distributed.cluster import lone_fabric
from framework.distributed.ranks import Ranks
from framework.envs.factory import make_envs
from framework.envs.make import read_spaces
from framework.envs.protocol import Restored
from framework.errors import CheckpointError, ConfigError, FrameworkError
from framework.report.metrics import Stopwatch
from framework.state import plain, randomness
from framework.state.trainables import Trainables
from framework.training.buffer_plan import BufferPlan
from framework.training.learner import Learner
from framework.training.start import Start

log = logging.getLogger(__name__)

# Changing any other `env` key makes other environments, which cannot take over the open episodes.
_HARMLESS_ENV_KEYS = (
    "env.sync_env",
    "env.info_keys",
    "env.capture_video",
    "env.timeout",
    "env.stop_timeout",
)
_ROLLOUT_KEYS = {"env.num_envs", "algo.rollout_steps", "actors.count", "the number of ranks"}
# With one of these changed, a batch that was sampled ahead may have another shape or other rows.
_BATCH_KEYS = re.compile(
    r"algo\.(?!total_steps|graphs|compile|replay_ratio)|buffer\.(?!memmap|checkpoint|device)"
)


def try_parts(config: Config, device: torch.device, ranks: Ranks) -> tuple[Agent, BufferPlan]:
    """Whether the environment, agent and buffer suit each other shows only on building them."""
    seed = randomness.derive(config.seed, "globals", rank=ranks.index)
    randomness.seed(seed)
    spaces = read_spaces(config.env, render=config.env.capture_video)
    randomness.seed(seed)  # whatever the environment drew
    agent = make_agent(config.algo, spaces).to(device).eval()
    agent.ranks, agent.rows_lag = ranks, config.actors.count > 0
    if config.buffer.load_from or config.checkpoint.init_buffer:
        if not isinstance(source := agent.learns_from, Replay):
            key = "buffer.load_from" if config.buffer.load_from else "checkpoint.init_buffer"
            raise ConfigError(f"'{key}': {type(agent).__name__} needs fresh rows.")
        if config.offline:  # each step is one update of all ranks
            agent.learns_from = replace(source, replay_ratio=ranks.count, learning_starts=0)
    ranks.follow_first([*agent.parameters(), *agent.buffers()])
    if config.actors.count:
        check_device(config.actors.device, "actors.device")
    return agent, BufferPlan(config, agent, device)


class Run:
    """One rank's part of a run. All ranks must make each call but `keep_if_best`."""

    def __init__(self, start: Start, fabric: Fabric, ranks: Ranks, stack: ExitStack) -> None:
        """`stack` takes all that must be closed. Nothing is written before the checks pass."""
        config, folder = self.config, self.folder = start.config, start.folder
        self.start, self.fabric, self.ranks = start, fabric, ranks
        keep_last = config.checkpoint.keep_last
        self.checkpoints = BackgroundCheckpoints(folder / CHECKPOINTS, keep_last, fabric)
        seen = list_checkpoints(self.checkpoints.folder)
        self.agent, self.plan = try_parts(config, fabric.device, ranks)
        self._saved = self._read_state()
        # Workers start before any lock is taken, or they would inherit it.
        if not config.actors.count and not config.offline:
            envs = make_envs(config, range(config.env.num_envs), ranks.index)
            stack.enter_context(closing(envs))
        if ranks.index == 0:
            stack.enter_context(run_folder.claim(folder))
            self._take_over(seen)
        parent = Path(config.buffer.memmap_dir or folder).expanduser()
        if fabric.local_rank == 0:
            for path in {folder, parent}:
                run_folder.reclaim_scratch(path, folder)
            if not start.is_finished:
                self.plan.check_room(folder, parent)
        ranks.barrier()
        scratch = run_folder.scratch(parent, folder)
        self.scratch = stack.enter_context(scratch) if config.buffer.memmap else None
        self.buffer = stack.enter_context(self.plan.build(self.scratch))
        stack.enter_context(self.checkpoints)  # so that a save ends before the buffer is closed
        self.feed: Collector | DecoupledFeed | NoFeed = NoFeed()
        if config.actors.count:
            self.feed = stack.enter_context(closing(DecoupledFeed(config, self.agent, self.buffer)))
        elif not config.offline:
            self.feed = Collector(envs, self.agent, fabric.device, self.buffer)
        self.learner = Learner(self.agent, self.buffer, fabric, config.dry_run)
        self.watch = Stopwatch()
        self.owes_evaluation = False  # a signal does not wait for one, so the resume makes it up
        self._trainables = Trainables(self.agent)
        self.conditions = exactness.conditions(config, fabric)

    @property
    def step(self) -> int:
        return self.feed.step

    def save(self, in_background: bool = False) -> None:
        """No earlier save may be under way."""
        own = {
            "feed": self.feed.state_dict(),
            "random": randomness.capture(),
            "averages": self.learner.averages.sums,
            "under_way": self.learner.under_way() if self.config.buffer.checkpoint else None,
        }
        state = self._policy_state() | {
            "trainables": self._trainables,
            "learner": self.learner,
            "ranks": self.ranks.gather(own),
            "seconds": self.watch.seconds,
            "owes_evaluation": self.owes_evaluation,
            "conditions": self.conditions,
        }
        buffer = self.buffer if self.config.buffer.checkpoint else None
        info = {"config": self.config.to_stored()}
        if in_background:
            self.checkpoints.begin(self.step, state, buffer, info)
        else:
            self.checkpoints.on_checkpoint(self.fabric, self.step, state, buffer, info)

    def check_savable(self) -> None:
        """Find state that no checkpoint can hold now, and not when a signal asks for one."""
        plain.encode({"agent": self.agent.state_dict(), "feed": self.feed.state_dict()})

    def resume(self, checkpoint: Checkpoint) -> None:
        state, self._saved = self._saved, {}
        self.agent.load_state_dict(state["agent"])
        self.learner.load_state_dict(state["learner"])
        self.learner.set_progress(checkpoint.step)
        self.feed.step = checkpoint.step
        if self.start.is_finished:
            return  # at most the evaluation is left to do, which needs no buffer
        self._trainables.load_state_dict(state["trainables"])
        self.watch.seconds |= state["seconds"]
        self.owes_evaluation = state["owes_evaluation"]

        if reasons := exactness.why_not_exact(state.get("conditions"), self.conditions):
            log.warning("This resume is not exact: %s.", "; ".join(reasons))
        changes = self.start.changes
        changed = [k for k in changes if k.startswith("env.") and k not in _HARMLESS_ENV_KEYS]
        changed += changes.keys() & {"actors.count"}
        changed += ["the number of ranks"] * (len(state["ranks"]) != self.ranks.count)
        self._resume_buffer(checkpoint, [*changes, *changed])
        own = state["ranks"][self.ranks.index] if self.ranks.index < len(state["ranks"]) else None
        if own and not changed:
            self._report(self.feed.load_state_dict(own["feed"]))
            is_same_data = checkpoint.buffers and not any(map(_BATCH_KEYS.match, changes))
            if is_same_data and own.get("under_way"):
                self.learner.take_up(own["under_way"])
        else:
            _warn_not_exact(f"{', '.join(changed)} changed, so the environments start anew.")
            self.buffer.truncate_episodes()
        if own:
            self.learner.averages.sums = own["averages"]
            randomness.restore(own["random"])  # last, as replaying may have drawn numbers

    def initialize(self, checkpoint: Checkpoint) -> None:
        """Start from another run's weights, and from its buffer if the config says so."""
        state, self._saved = self._saved, {}
        self.agent.load_state_dict(state["agent"])
        if self.config.checkpoint.init_buffer:
            self.learner.schedule.filling_since = -self._restore_buffer(checkpoint)
            self.buffer.truncate_episodes()

    def load_data(self) -> None:
        """Fill the buffer from `buffer.load_from`. The rows count towards the warm-up."""
        scratch = self.scratch.parent if self.scratch else self.folder
        n_rows = loading.fill(self.buffer, self.config, self.agent, self.plan.blank_row, scratch)
        self.learner.schedule.filling_since = self.step - n_rows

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
            # The sum is several times quicker, and is NaN if any term is.
            if isinstance(value, torch.Tensor) and value.sum().isnan() and value.isnan().any():
                raise FrameworkError(
                    f"The weight '{key}' is NaN at step {self.step}. No checkpoint holds it."
                )
        return {"agent": weights, "spaces": self.agent.spaces}

    def _read_state(self) -> dict[str, Any]:
        """What the checkpoint to start from holds, if there is one and it suits the agent."""
        agent, source = self.agent, self.start.resumes or self.start.initializes
        if source is None:
            return {}
        state = source.state()
        takes_only_weights = not (self.start.resumes or self.config.checkpoint.init_buffer)
        refuse_misfit(source, state, self.config, agent, any_bounds=takes_only_weights)
        if self.start.resumes and "learner" not in state:
            raise CheckpointError(f"{source.path} holds a policy only; use checkpoint.init_from.")
        return state

    def _take_over(self, seen: list[Path]) -> None:
        """Clear away what an earlier process left unfinished."""
        if list_checkpoints(self.checkpoints.folder) != seen:
            raise ConfigError(f"Another process has just written to {self.folder}. Try again.")
        self.checkpoints.tidy()
        self.checkpoints.set_aside(after=self.start.resumes.step if self.start.resumes else 0)

    def _resume_buffer(self, checkpoint: Checkpoint, changed: list[str]) -> None:
        is_rollout = isinstance(self.agent.learns_from, Rollouts)
        if not checkpoint.buffers:
            self.learner.schedule.filling_since = self.step
            log.warning(
                "This resume is not exact: the buffer was not saved, or was left out. "
                "It is refilled before learning goes on."
            )
            if self.config.buffer.load_from:
                self.load_data()
        elif is_rollout and (self.config.actors.count or _ROLLOUT_KEYS.intersection(changed)):
            log.info("A new rollout begins, in place of the unfinished one.")
        else:
            self._restore_buffer(checkpoint)

    def _restore_buffer(self, checkpoint: Checkpoint) -> int:
        restore_buffer(self.fabric, checkpoint, self.buffer)
        n_rows = self.ranks.add_up(self.buffer.n_stored)
        log.info("The buffer has %s rows again.", f"{n_rows:,}")
        return n_rows

    def _report(self, results: list[Restored]) -> None:
        if lost := [i for i, result in enumerate(results) if result.episode_lost]:
            self.buffer.truncate_episodes(lost)
        results = [result for part in self.ranks.gather(results) for result in part]
        if failures := [result for result in results if not result.exact]:
            worst = max(failures, key=lambda result: result.episode_lost)
            share = f"{len(failures)} of {len(results)} environments"
            _warn_not_exact(f"{share} could not be restored, as {worst.how}.", worst.episode_lost)
        elif results:
            log.info("The environments were restored %s.", results[0].how)


def _warn_not_exact(reason: str, is_cut: bool = True) -> None:
    outcome = "Open episodes are closed as truncated." if is_cut else "Open episodes go on."
    log.warning("This resume is not exact: %s %s", reason, outcome)
