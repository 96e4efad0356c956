"""Sees a command through, from its arguments to its last message."""

import logging
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from framework import display, run_folder
from framework.assembly import assemble
from framework.config.command import Command
from framework.loop import Loop
from framework.metrics import MetricsLog
from framework.run import Run
from framework.saved_config import untrusted
from framework.signals import StopRequest
from framework.start import plan_start

log = logging.getLogger(__name__)


def train(overrides: Sequence[str]) -> Path:
    """Do what `python -m framework` does with these arguments, and return the run folder.

    Raises:
        FrameworkError: The run cannot start or go on; the message says why.
        SystemExit: A signal stopped the run, after a checkpoint. The code is 128 plus its number.
    """
    started_at = time.monotonic()
    with display.showing_messages(), StopRequest() as stop, ExitStack() as stack:
        start = plan_start(Command(overrides))
        run = assemble(start, stack)
        parent = run_folder.run_of(start.resumes.path) if start.resumes and start.is_fork else None
        metrics = MetricsLog(run.folder, run.config.logger, run.step, parent)
        loop = Loop(run, stack.enter_context(closing(metrics)), stop, started_at)
        if start.is_fork:
            loop.checkpoint()  # from here on, it can be resumed as a run of its own
        if loop.is_finished():
            log.info("This run is finished: it has reached algo.total_steps.")
        else:
            loop.train()
        if loop.is_finished():
            if run.learner.updates == 0:
                log.warning("The run ended before its first update, so the agent is untrained.")
            run.collector.envs.close()  # some simulators allow only so many instances
            if scores := loop.evaluate():
                log.info("%s", scores)
        if stop.received or not loop.is_finished():
            cause = signal.Signals(stop.received).name if stop.received else "max_time"
            log.info("Stopped by %s, with a checkpoint at step %d.", cause, run.step)
        log.info("%s", _next_commands(run))
    if stop.received:
        raise SystemExit(128 + stop.received)
    return run.folder


def _next_commands(run: Run) -> str:
    """The commands that continue and evaluate a run, safe to paste into a shell."""
    path = str(run.folder.absolute())
    targets = [f"{key}._target_={target}" for key, target in untrusted(run.config)]
    resume = [f"checkpoint.resume_from={path}", *targets]
    if run.config.dry_run:
        resume.append("dry_run=False")
    elif run.step >= run.agent.settings.total_steps:
        resume.append(f"algo.total_steps={2 * run.agent.settings.total_steps}")
    commands = {"Resume": resume, "Evaluate": ["eval", path, *targets]}
    return display.table(
        {name: f"python -m framework {shlex.join(words)}" for name, words in commands.items()}
    )
