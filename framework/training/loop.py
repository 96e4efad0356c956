"""The one training loop. It knows nothing of any algorithm."""

import dataclasses
import errno
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from framework.checkpoint.callback import failing_together
from framework.checkpoint.checkpoint_folder import list_checkpoints, step_of
from framework.config.schema import EvalConfig
from framework.envs.batched.simulator import Simulator
from framework.envs.watchdog import HangError, rescuing
from framework.errors import ActorError, CheckpointError, ConfigError, FrameworkError
from framework.policy import Policy, progress_at
from framework.report.metrics import MetricsLog
from framework.state import randomness
from framework.system.display import TrainingProgress
from framework.system.signals import StopRequest
from framework.training.batched_evaluation import second_or_borrowed
from framework.training.evaluation import Interrupted, Scores, evaluate
from framework.training.run import Run

log = logging.getLogger(__name__)


class Loop:
    """Every rank runs it in step with the others. Only rank 0 has a log, and evaluates."""

    def __init__(
        self, run: Run, metrics_log: MetricsLog | None, stop: StopRequest, started_at: float
    ) -> None:
        self._run, self._config, self._ranks = run, run.config, run.ranks
        self._metrics_log, self._stop = metrics_log, stop
        self._must_stop = partial(stop.is_due, started_at, run.config.max_time)
        self._saved_at = time.monotonic()
        self._random_before_evaluation: dict[str, Any] | None = None  # while there is one
        self._updates_at_start = run.learner.updates
        self._unseen_info = {f"info/{key}" for key in run.config.env.info_keys}

    def is_finished(self) -> bool:
        run = self._run
        if self._config.dry_run and run.learner.updates > self._updates_at_start:
            return True
        return run.step >= run.agent.settings.total_steps

    def train(self) -> None:
        """Run until `total_steps`, a signal or `max_time`, and end with a checkpoint."""
        run = self._run
        run.watch.start()
        if run.owes_evaluation:
            self.evaluate()
            if run.owes_evaluation:  # stopped again, with nothing new to save
                return
        progress = TrainingProgress(run.step, run.agent.settings.total_steps)
        rescue = self._save_while_stuck if self._ranks.count == 1 else None
        try:
            with closing(progress), rescuing(rescue):
                self._train(progress)
        except HangError as error:
            if not self._poll_ranks()[0]:
                raise HangError(f"{error}\n{self._save_after_failure()}") from None
            if self._ranks.index == 0:
                log.warning("%s", error)
            self._save_after_failure(even_at_step_0=True)
        except ActorError as error:
            self.checkpoint()
            raise ActorError(
                f"{error}\nThere is a checkpoint at step {run.step}, in {run.folder}."
            ) from None
        except (FrameworkError, ValueError):
            run.metrics.refuse_non_finite()  # a loss of NaN explains actions or priorities of NaN
            if run.owes_evaluation:  # only the evaluation has failed
                log.info("%s", self._save_after_failure())
            raise

    def evaluate(self) -> Scores | None:
        """Evaluate, unless that is turned off or done already, or a signal cuts it short."""
        run, scores, is_interrupted, failure = self._run, None, False, None
        self._random_before_evaluation = randomness.capture()
        try:
            if self._metrics_log and "eval/return" not in self._metrics_log.line(run.step):
                scores = self._score(self._metrics_log) if self._config.eval.episodes else None
        except Interrupted:
            is_interrupted = True
        except FrameworkError as error:
            is_interrupted, failure = True, error
            if isinstance(error, HangError) and self._must_stop():
                log.warning("%s", error)
                failure = None
        self._random_before_evaluation = None
        is_interrupted, failure = self._ranks.gather((is_interrupted, failure))[0]
        run.owes_evaluation = is_interrupted
        run.watch.lap("eval")
        if failure:
            raise failure
        return scores

    def checkpoint(self, must_succeed: bool = True) -> None:
        """One that must succeed is complete on return. Others may be written in the background."""
        run = self._run
        self._finish_checkpoint()
        with _saving(run.step, must_succeed):
            with failing_together(run.fabric):
                if self._metrics_log:
                    self._metrics_log.sync()
            run.save(in_background=self._config.checkpoint.background and not must_succeed)
        self._saved_at = time.monotonic()
        run.watch.lap("checkpoint")

    def _save_after_failure(self, even_at_step_0: bool = False) -> str:
        """Save what a failure has left, unless this step has a checkpoint. Returns where it is."""
        run = self._run
        if not (run.step or even_at_step_0):
            return "No step had been taken."
        self._finish_checkpoint()
        is_saved = run.step in map(step_of, list_checkpoints(run.checkpoints.folder))
        if not self._ranks.gather(is_saved)[0]:
            self.checkpoint()
        return f"There is a checkpoint at step {run.step}, in {run.folder}."

    def _save_while_stuck(self) -> None:
        """For the watchdog, when the main thread is stuck inside an environment for good."""
        if self._random_before_evaluation:
            randomness.restore(self._random_before_evaluation)
            self._run.owes_evaluation = True
        log.warning("%s", self._save_after_failure())

    def _finish_checkpoint(self) -> None:
        with _saving(self._run.checkpoints.step, must_succeed=False):
            self._run.checkpoints.wait()

    def _train(self, progress: TrainingProgress) -> None:
        run, config = self._run, self._config
        first_step, last = run.step, False
        while not last:
            before, updates = run.step, run.learner.updates
            self._iterate(progress)
            step = run.step
            if step == before:  # all environments reset; a step has one line, and one folder
                continue
            is_due = partial(self._is_due, before, run.learner.updates > updates)
            if before == first_step:
                run.check_savable()
            finished = self.is_finished()
            if finished or is_due(config.logger.every):
                self._write_metrics()
            every = config.logger.pictures_every
            if every and (finished or is_due(every)):
                self._write_pictures()
            if is_due(config.eval.every) and not finished:
                self.evaluate()
            must_stop, is_checkpoint_old, has_save_failed = self._poll_ranks()
            if has_save_failed:
                self._finish_checkpoint()
            last = finished or must_stop
            progress.show(step, last=last)
            run.watch.lap("log")
            if last or is_checkpoint_old or is_due(config.checkpoint.every):
                self.checkpoint(must_succeed=last)

    def _is_due(self, before: int, has_updated: bool, every: int | None) -> bool:
        """An interval within a batched simulator's rollout comes once, after the update."""
        if every and every < self._run.shortest_interval:
            return has_updated
        return _is_crossed(every, before, self._run.step)

    def _iterate(self, progress: TrainingProgress) -> None:
        """Step the environments, act, store the rows, and make the updates that are due."""
        run, feed = self._run, self._run.feed
        episodes = feed.advance()
        run.watch.lap("env")
        if episodes:
            run.metrics.add_episodes(episodes)
            progress.returns.extend(episodes["episode/return"])
        feed.act_and_store(at_random=run.source.acts_at_random(feed.step))
        if updates := run.learner.learn(feed.step):
            feed.after_updates(updates)
        elif self._config.offline:
            raise ConfigError(
                "The data cannot make a batch. Is it shorter than algo.per_rank_sequence_length?"
            )

    def _poll_ranks(self) -> tuple[bool, bool, bool]:
        """Whether any rank must stop, finds the last checkpoint old, or has failed to write it."""
        minutes = self._config.checkpoint.every_minutes
        signal, must_stop, is_old, has_failed = self._ranks.highest(
            self._stop.received,
            self._must_stop(),
            minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes,
            self._run.checkpoints.has_failed,
        )
        self._stop.received = self._stop.received or signal
        return bool(must_stop), bool(is_old), bool(has_failed)

    def _score(self, metrics: MetricsLog) -> Scores:
        run, config = self._run, self._config
        video = Path(run.folder, "videos", f"step_{run.step}.gif")
        settings = dataclasses.replace(config.eval, episodes=1) if config.dry_run else config.eval
        run.agent.progress = progress_at(run.step, run.agent)
        try:
            with self._simulator_to_evaluate_on(settings) as simulator:
                scores = evaluate(
                    Policy(run.agent, seed=settings.seed),
                    config.env,
                    settings,
                    video if config.env.capture_video else None,
                    self._stop.is_requested,
                    simulator,
                )
        finally:
            run.learner.set_progress(run.step)
        if config.eval.every:
            with _tolerating_full_disk("the best policy"):
                run.keep_if_best(scores.summary()["mean"])
        metrics.write(run.step, scores.metrics())
        return scores

    @contextmanager
    def _simulator_to_evaluate_on(self, settings: EvalConfig) -> Iterator[Simulator | None]:
        run = self._run
        if not run.batched:
            yield None
            return
        try:
            with second_or_borrowed(run.batched, run.config.env, settings, run.fabric.device) as it:
                yield it
        finally:
            if run.batched.needs_reset and not run.config.offline:
                run.source.store.truncate_episodes()

    def _write_metrics(self) -> None:
        run = self._run
        means = run.metrics.pop(self._ranks)
        values = {"updates": run.learner.updates} | means | run.watch.metrics()
        if self._metrics_log:
            self._metrics_log.write(run.step, values)
        if "episode/return" in values:
            for key in sorted(self._unseen_info - values.keys()):
                log.warning("'env.info_keys': no episode so far has ended with %s.", key)
            self._unseen_info.clear()

    def _write_pictures(self) -> None:
        if self._metrics_log:
            with _tolerating_full_disk("a picture"):
                for name, pixels in self._run.learner.pictures().items():
                    self._metrics_log.show(self._run.step, name, pixels)


def _is_crossed(every: int | None, before: int, step: int) -> bool:
    return bool(every and step // every > before // every)


@contextmanager
def _saving(step: int, must_succeed: bool) -> Iterator[None]:
    try:
        with nullcontext() if must_succeed else _tolerating_full_disk("a checkpoint"):
            yield
    except OSError as error:
        raise CheckpointError(
            f"Could not save step {step}: {error}. Earlier checkpoints are whole."
        ) from None


@contextmanager
def _tolerating_full_disk(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.warning("There is no space to save %s. Training goes on, and will try again.", what)
