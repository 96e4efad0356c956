"""Runs the train command, from its arguments to its last message."""

import ctypes
import logging
import platform
import shlex
import signal
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from lightning_fabric import Fabric
from rich.filesize import decimal

from framework.checkpoint import run_folder
from framework.checkpoint.trust import trusting_overrides
from framework.config.command import Command
from framework.config.options import PlotOptions
from framework.config.schema import Config
from framework.device.exactness import choosing_kernels
from framework.distributed import cluster
from framework.distributed.ranks import Ranks
from framework.envs.definitions import WithDefinitions
from framework.envs.watchdog import Watchdog
from framework.errors import ConfigError, UnreadableBufferError
from framework.report import provenance
from framework.report.metrics import MetricsLog
from framework.system import display
from framework.system.output import guarding_output
from framework.system.signals import StopRequest
from framework.training.acceleration import accelerated, explaining_lack_of_memory
from framework.training.loop import Loop
from framework.training.run import Run
from framework.training.start import Start, plan_start
from framework.training.turns import taking_turns
from sheeprl_buffers.system import FileSystemWarning

log = logging.getLogger(__name__)

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of `mallopt`'s settings


def train(overrides: Sequence[str]) -> Path:
    """Do what `python -m framework` does with these arguments, and return the run folder.

    Calls from several threads take turns, as a run uses the process's random generators.

    Raises:
        FrameworkError: The run cannot start or go on; the message says why.
        SystemExit: A signal stopped the run, after a checkpoint. The code is 128 plus its number.
    """
    is_rank = cluster.own_rank() is not None  # a launcher passes Ctrl-C on, so it may come twice
    with taking_turns(), guarding_output(), StopRequest(patient=is_rank) as stop:
        started_at = time.monotonic()
        with display.showing_messages(quiet=bool(cluster.own_rank())):
            start = _plan(overrides)
        work, folder = partial(_train, start, overrides, started_at), start.folder
        if cluster.must_start_ranks(start.config.fabric):
            cluster.run_ranks(
                start.config.fabric.devices, WithDefinitions(work, start.config), stop
            )
        else:
            folder = work(stop)
    if stop.received:
        raise SystemExit(128 + stop.received)
    return folder


def _plan(overrides: Sequence[str]) -> Start:
    try:
        return plan_start(Command(overrides))
    except PermissionError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _train(start: Start, arguments: Sequence[str], started_at: float, stop: StopRequest) -> Path:
    """One rank's work."""
    _keep_freed_memory()
    with display.showing_messages(quiet=bool(cluster.own_rank())) as messages, ExitStack() as stack:
        # Claiming the run folder warns of them all at once.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FileSystemWarning))
        fabric = cluster.join_ranks(start.config.fabric, stack)
        ranks = Ranks(fabric.global_rank, fabric.world_size)
        start = ranks.gather(start)[0]  # under torchrun, each has made up a folder of its own
        must_stop = partial(stop.is_due, started_at, start.config.max_time)
        stack.enter_context(Watchdog(start.config.env, must_stop))
        run = _open_run(start, arguments, fabric, ranks, stack)
        if not run.start.is_finished:
            stack.enter_context(accelerated(run.agent, fabric.device))
        metrics = stack.enter_context(_open_log(run)) if ranks.index == 0 else None
        loop = Loop(run, metrics, stop, started_at)
        if start.is_fork:
            loop.checkpoint()  # from here on, it can be resumed as a run of its own
        messages.rank = ranks.index
        if loop.is_finished():
            log.info("This run is finished: it has reached algo.total_steps.")
        else:
            loop.train()
        if loop.is_finished():
            if run.learner.updates == 0 and ranks.index == 0:
                log.warning("The run ended before its first update, so the agent is untrained.")
            run.feed.close()  # some simulators allow only so many instances
            if scores := loop.evaluate():
                log.info("%s", scores)
            if metrics and not run.config.dry_run:
                _leave_curve(run.folder)
        if stop.received or not loop.is_finished():
            cause = signal.Signals(stop.received).name if stop.received else "max_time"
            log.info("Stopped by %s, with a checkpoint at step %d.", cause, run.step)
            if metrics:
                metrics.outcome = "stopped"
        log.info("%s", _next_commands(run))
    return run.folder


def _open_run(
    start: Start, arguments: Sequence[str], fabric: Fabric, ranks: Ranks, stack: ExitStack
) -> Run:
    """If restoring the buffer shows it to be damaged, start again from a whole checkpoint."""

    def attempt(start: Start) -> Run:
        torch.set_num_threads(start.config.num_threads)
        with ExitStack() as parts:
            parts.enter_context(explaining_lack_of_memory(start.config))
            parts.enter_context(choosing_kernels(start.config, fabric.device))
            run = Run(start, fabric, ranks, parts)
            _begin(run, arguments)
            stack.push(parts.pop_all())
        return run

    with suppress(UnreadableBufferError):
        return attempt(start)
    whole = ranks.gather(plan_start(Command(arguments), verify_buffers=True))[0]
    config = replace(whole.config, fabric=start.config.fabric)  # the ranks are running already
    return attempt(replace(whole, config=config, folder=start.folder))


def _keep_freed_memory() -> None:
    """Otherwise glibc returns each update's tensors to the kernel, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def _begin(run: Run, arguments: Sequence[str]) -> None:
    """Bring the run to where its command starts."""
    start = run.start
    if start.resumes and start.is_finished:
        start.warn_of_unused()
        run.resume(start.resumes)
        return
    if start.initializes:
        log.info("Starting from the weights of %s.", start.initializes.path)
        run.initialize(start.initializes)
    if run.config.buffer.load_from and not start.resumes:
        run.load_data()  # before the summary names a folder, as refused data leaves none
    log.info("%s", _summary(run))
    _warn_of_idle_keys(run.config)
    if start.resumes:
        log.info("%s from %s.", "Forking" if start.is_fork else "Resuming", start.resumes.path)
        _list_changes(start)
        run.resume(start.resumes)
    needed = run.learner.first_update_step()
    if not (start.resumes or run.buffer.n_stored) and needed > run.agent.settings.total_steps:
        log.warning("algo.total_steps is too short: the first update is due near step %d.", needed)
    if run.ranks.index == 0:
        if start.resumes and start.is_fork:
            run_folder.note_origin(run.folder, start.resumes.path)
        run_folder.write_config(run.folder, run.config.to_stored())
        provenance.record(run.folder, run.step, arguments)


def _leave_curve(folder: Path) -> None:
    from framework.report.plot import plot  # matplotlib is slow to import

    try:
        plot([folder], PlotOptions())
    except ConfigError as error:
        log.warning("The run's curve was not drawn. %s", error)


def _open_log(run: Run) -> MetricsLog:
    source = run.start.resumes
    parent = run_folder.run_of(source.path) if source and run.start.is_fork else None
    return MetricsLog(run.folder, run.config, run.step, parent)


def _list_changes(start: Start) -> None:
    config = start.config
    anneals = any(key.startswith("anneal") and value for key, value in config.algo.items())
    anneals |= (config.buffer.sampler or {}).get("final_beta") is not None
    for key, change in start.changes.items():
        note = " (annealing follows the new total)" if key == "algo.total_steps" and anneals else ""
        log.info("  %s%s", change, note)


def _next_commands(run: Run) -> str:
    """The commands that continue and evaluate a run, safe to paste into a shell."""
    path = str(run.folder.absolute())
    targets = trusting_overrides(run.config, run.folder)
    resume = [f"checkpoint.resume_from={path}", *targets]
    if run.config.dry_run:
        resume.append("dry_run=False")
    elif run.step >= run.agent.settings.total_steps:
        resume.append(f"algo.total_steps={2 * run.agent.settings.total_steps}")
    commands = {"Resume": resume, "Evaluate": ["eval", path, *targets]}
    return display.table(
        {name: f"python -m framework {shlex.join(words)}" for name, words in commands.items()}
    )


def _summary(run: Run) -> str:
    env, agent, plan = run.config.env, run.agent, run.plan
    n_parameters = sum(p.numel() for p in agent.parameters() if p.requires_grad)
    place = f"mapped in {run.scratch}" if run.scratch else "in RAM"
    if elsewhere := run.config.buffer.device or run.config.buffer.options.get("hdf5_dir"):
        place = f"kept on {elsewhere}"
    n_ranks, n_actors = run.ranks.count, run.config.actors.count
    on_each = f", on each of {n_ranks} ranks" * (n_ranks > 1)
    where = ", in subprocesses" * (not env.sync_env) + f", by {n_actors} actor(s)" * (n_actors > 0)
    where += ", never stepped" * run.config.offline
    place += f", {type(run.buffer.sampler).__name__}" * bool(run.buffer.sampler) + on_each
    device = f"{run.fabric.device}" + " in bfloat16" * (
        "bf16" in run.conditions["fabric.precision"]
    )
    rows = {
        "Environment": f"{env.id} x {env.num_envs}{where}{on_each}",
        "Observations": agent.spaces.describe_observations(),
        "Actions": " ".join(str(agent.spaces.action_space).split()),
        "Agent": f"{type(agent).__name__}, {n_parameters:,} parameters, on {device}",
        "Buffer": f"{plan.cls.__name__}, {plan.rows:,} rows, {decimal(plan.n_bytes)}, {place}",
        "Run folder": run.folder,
    }
    return display.table(rows)


def _warn_of_idle_keys(config: Config) -> None:
    for key, is_set, needed, is_on in [
        ("buffer.memmap_dir", config.buffer.memmap_dir, "buffer.memmap", config.buffer.memmap),
        ("eval.every", config.eval.every, "eval.episodes", config.eval.episodes),
        ("env.capture_video", config.env.capture_video, "eval.episodes", config.eval.episodes),
        ("actors.device", config.actors.device != "cpu", "actors.count", config.actors.count),
        ("logger.uri", config.logger.uri, "logger=mlflow", config.logger.name == "mlflow"),
        ("logger.upload", config.logger.upload, "logger=wandb", config.logger.name == "wandb"),
    ]:
        if is_set and not is_on:
            log.warning("'%s' has no effect without %s.", key, needed)
    wrappers = [str(wrapper.get("_target_")).rpartition(".")[2] for wrapper in config.env.wrappers]
    if "AtariPreprocessing" in wrappers and config.env.action_repeat > 1:
        log.warning("'env.action_repeat' comes on top of the frames that AtariPreprocessing skips.")
    if "NormalizeObservation" in wrappers:
        log.warning(
            "The statistics of NormalizeObservation are not part of the policy, so evaluation and "
            "load_policy go without them. PPO's algo.normalize_observations=True keeps its own."
        )
