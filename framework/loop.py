"""The one training loop. It knows nothing of any algorithm."""

import dataclasses
import errno
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from framework.agent import Rollouts
from framework.display import TrainingProgress
from framework.errors import CheckpointError
from framework.evaluation import Interrupted, Scores, evaluate
from framework.metrics import MetricsLog
from framework.policy import Policy
from framework.run import Run
from framework.signals import StopRequest

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, run: Run, metrics: MetricsLog, stop: StopRequest, started_at: float) -> None:
        self._run, self._config, self._metrics, self._stop = run, run.config, metrics, stop
        self._started_at = started_at
        self._saved_at = time.monotonic()
        self._updates_at_start = run.learner.updates
        self._unseen_info = {f"info/{key}" for key in run.config.env.info_keys}

    def is_finished(self) -> bool:
        run = self._run
        if self._config.dry_run and run.learner.updates > self._updates_at_start:
            return True
        return run.step >= run.agent.settings.total_steps

    def train(self) -> None:
        """Run until `total_steps`, a signal or `max_time`, and end with a checkpoint."""
        run, config = self._run, self._config
        run.watch.start()
        if run.owes_evaluation:
            self.evaluate()
            if run.owes_evaluation:  # stopped again, with nothing new to save
                return
        with TrainingProgress(run.step, run.agent.settings.total_steps) as progress:
            first_step, last = run.step, False
            while not last:
                before = run.step
                self._iterate(progress)
                if run.step == before:  # all environments reset; a step has one line, one folder
                    continue
                if before == first_step:
                    run.check_savable()

                def crossed(every: int | None, before: int = before) -> bool:
                    return bool(every and run.step // every > before // every)

                finished = self.is_finished()
                if finished or crossed(config.logger.every):
                    self._log()
                if crossed(config.eval.every) and not finished:
                    self.evaluate()
                last = finished or self._stop.is_requested() or self._is_out_of_time()
                progress.show(run.step, force=last)
                run.watch.lap("log")
                if last or crossed(config.checkpoint.every) or self._is_checkpoint_old():
                    self.checkpoint(must_succeed=last)

    def evaluate(self) -> Scores | None:
        """Evaluate, unless that is turned off or done already, or a signal cuts it short."""
        run, config = self._run, self._config
        run.owes_evaluation = False
        if not config.eval.episodes or "eval/return" in self._metrics.line(run.step):
            return None
        video = Path(run.folder, "videos", f"step_{run.step}.gif")
        settings = dataclasses.replace(config.eval, episodes=1) if config.dry_run else config.eval
        try:
            scores = evaluate(
                Policy(run.agent, seed=settings.seed),
                config.env,
                settings,
                video if config.env.capture_video else None,
                self._stop.is_requested,
            )
        except Interrupted:
            run.owes_evaluation = True
            return None
        if config.eval.every:
            with _tolerating_full_disk("the best policy"):
                run.keep_if_best(scores.summary()["mean"])
        self._metrics.write(run.step, scores.metrics())
        run.watch.lap("eval")
        return scores

    def checkpoint(self, must_succeed: bool = True) -> None:
        try:
            with nullcontext() if must_succeed else _tolerating_full_disk("a checkpoint"):
                self._metrics.sync()
                self._run.save()
        except OSError as error:
            raise CheckpointError(
                f"Could not save step {self._run.step}: {error}. Earlier checkpoints are whole."
            ) from None
        self._saved_at = time.monotonic()
        self._run.watch.lap("checkpoint")

    def _iterate(self, progress: TrainingProgress) -> None:
        run, watch = self._run, self._run.watch
        for episode in run.collector.observe():
            run.averages.add(episode)
            progress.returns.append(episode["episode/return"])
        watch.lap("env")
        with run.fabric.autocast():
            rows = run.collector.act(at_random=run.learner.acts_at_random(run.step))
            watch.lap("act")
            run.buffer.add(rows)
            watch.lap("store")
            has_learned = run.learner.learn(run.step, run.averages, watch)
            if has_learned and isinstance(run.agent.learns_from, Rollouts):
                # The last row opens the next rollout, so the new policy chooses its action.
                run.buffer.clear()
                run.buffer.add(run.collector.act())
                watch.lap("act")

    def _log(self) -> None:
        run = self._run
        values = {"updates": run.learner.updates} | run.averages.pop() | run.watch.metrics()
        self._metrics.write(run.step, values)
        if "episode/return" in values:
            for key in sorted(self._unseen_info - values.keys()):
                log.warning("'env.info_keys': no episode so far has ended with %s.", key)
            self._unseen_info.clear()

    def _is_out_of_time(self) -> bool:
        limit = self._config.max_time
        return limit is not None and time.monotonic() - self._started_at >= limit

    def _is_checkpoint_old(self) -> bool:
        minutes = self._config.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes


@contextmanager
def _tolerating_full_disk(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.warning("There is no space to save %s. Training goes on, and will try again.", what)
