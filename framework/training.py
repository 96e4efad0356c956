"""Checks a command, builds the run that it describes, and sees it through."""

import logging
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from rich.filesize import decimal

from framework import display, randomness, run_folder
from framework.actor import Actor
from framework.agent import Agent, Rollouts, make_agent
from framework.buffers import BufferPlan
from framework.checkpoint import CheckpointCallback
from framework.checkpoint_folder import list_checkpoints
from framework.collector import Collector
from framework.config.command import Command
from framework.config.schema import Config
from framework.envs.make import make_env
from framework.envs.vector import Environments
from framework.errors import CheckpointError, ConfigError
from framework.loop import Loop
from framework.metrics import MetricsLog
from framework.run import Run
from framework.saved_config import changes, describe, refuse_misfit, saved_config, untrusted
from framework.signals import StopRequest
from framework.spaces import Spaces
from framework.start import Start, plan_start

log = logging.getLogger(__name__)


def train(overrides: Sequence[str]) -> Path:
    """Do what `python -m framework` does with these arguments, and return the run folder.

    Raises:
        FrameworkError: The run cannot start or go on; the message says why.
        SystemExit: A signal stopped the run, after a checkpoint. The code is 128 plus its number.
    """
    started_at = time.monotonic()
    with display.showing_messages(), ExitStack() as stack:
        command = Command(overrides)
        start = plan_start(command)
        run = _build(start, stack)
        parent = run_folder.run_of(start.resumes.path) if start.resumes and start.is_fork else None
        metrics = MetricsLog(run.folder, run.config.logger, run.step, parent)
        loop = Loop(run, stack.enter_context(closing(metrics)), started_at)

        stop = StopRequest()
        if not loop.is_finished():
            with stop:
                loop.train(stop)
            if loop.is_finished() and run.learner.updates == 0:
                log.warning("The run ended before its first update, so the agent is untrained.")
        else:
            log.info("This run is finished: it has reached algo.total_steps.")
            if start.is_fork:
                run.save()
        if stop.received or not loop.is_finished():
            cause = signal.Signals(stop.received).name if stop.received else "max_time"
            log.info("Stopped by %s, with a checkpoint at step %d.", cause, run.step)
        elif run.config.eval.episodes and "eval/return" not in _line_of(metrics, run.step):
            log.info("%s", loop.evaluate())
        log.info("%s", _next_commands(run))
    if stop.received:
        raise SystemExit(128 + stop.received)
    return run.folder


def _line_of(metrics: MetricsLog, step: int) -> dict[str, Any]:
    return metrics.last if metrics.last.get("step") == step else {}


def _build(start: Start, stack: ExitStack) -> Run:
    """Nothing is written until all that can be checked has been."""
    config, folder = start.config, start.folder
    seen = list_checkpoints(folder / run_folder.CHECKPOINTS)
    checkpoints = CheckpointCallback(folder / run_folder.CHECKPOINTS, config.checkpoint.keep_last)
    fabric = _make_fabric(config, checkpoints)
    agent = _make_agent(config).to(fabric.device).eval()
    actor = Actor(agent, config.env.num_envs, fabric.device)
    plan = BufferPlan(config, actor)
    source = start.resumes or start.initializes
    state = source.state() if source else {}
    if source:
        refuse_misfit(source, state, config, agent)
    if start.resumes and "learner" not in state:
        raise CheckpointError(
            f"{start.resumes.path} holds a policy only; use checkpoint.init_from."
        )
    if config.checkpoint.init_buffer and isinstance(agent.learns_from, Rollouts):
        raise ConfigError(f"'checkpoint.init_buffer': {type(agent).__name__} needs fresh rows.")

    # Workers start before any lock is taken, or they would inherit it.
    offset = start.resumes.step if start.resumes else 0
    indices = range(offset, offset + config.env.num_envs)
    seeds = [randomness.derive(config.seed, "environments", index) for index in indices]
    envs = Environments(config.env, seeds, config.checkpoint.replay_limit)
    stack.enter_context(closing(envs))

    stack.enter_context(run_folder.claim(folder))
    if list_checkpoints(checkpoints.folder) != seen:
        raise ConfigError(f"Another process has just written to {folder}. Try again.")
    checkpoints.tidy()
    checkpoints.set_aside(after=offset)
    parent = Path(config.buffer.memmap_dir or folder).expanduser()
    for path in {folder, parent}:
        run_folder.reclaim_scratch(path)
    if not start.is_finished:
        plan.check_room(parent)
    mapped = stack.enter_context(run_folder.scratch(parent)) if config.buffer.memmap else None
    buffer = stack.enter_context(plan.build(mapped))

    run = Run(config, folder, fabric, Collector(envs, actor), buffer)
    if start.is_finished:  # at most its evaluation is left, which needs only the weights
        agent.load_state_dict(state["agent"])
        run.collector.step = offset
        return run
    log.info("%s", _summary(run, plan, mapped))
    if start.resumes:
        verb = "Forking" if start.is_fork else "Resuming"
        log.info("%s from %s.", verb, start.resumes.path)
        changed = changes(saved_config(start.resumes), config.to_stored())
        _announce(changed, config)
        run.resume(start.resumes, state, changed)
    elif start.initializes:
        log.info("Starting from the weights of %s.", start.initializes.path)
        run.initialize(start.initializes, state)
    elif (needed := run.learner.first_update_step()) > agent.settings.total_steps:
        log.warning("algo.total_steps is too short to update: the first needs %d steps.", needed)
    run_folder.write_config(folder, config.to_stored())
    return run


def _make_fabric(config: Config, checkpoints: CheckpointCallback) -> Fabric:
    torch.set_num_threads(config.num_threads)
    try:
        # Naming the environment keeps Fabric from looking for a cluster around one process.
        plugins = LightningEnvironment()
        fabric = Fabric(**vars(config.fabric), plugins=plugins, callbacks=[checkpoints])
    except Exception as error:
        raise ConfigError(f"'fabric.accelerator' cannot be used: {error}") from None
    fabric.launch()
    return fabric


def _make_agent(config: Config) -> Agent:
    seed = randomness.derive(config.seed, "globals")
    randomness.seed(seed)
    with closing(make_env(config.env, render=config.env.capture_video)) as env:
        spaces = Spaces(env.observation_space, env.action_space, config.env)
    randomness.seed(seed)  # whatever the environment drew
    return make_agent(config.algo, spaces)


def _announce(changed: dict[str, tuple[Any, Any]], config: Config) -> None:
    anneals = any(key.startswith("anneal") and value for key, value in config.algo.items())
    for key, (old, new) in changed.items():
        note = " (annealing follows the new total)" if key == "algo.total_steps" and anneals else ""
        log.info("  %s%s", describe(key, old, new), note)


def _summary(run: Run, plan: BufferPlan, mapped: Path | None) -> str:
    env, agent = run.config.env, run.agent
    shapes = ", ".join(f"{key} {list(shape)}" for key, shape in agent.spaces.observations.items())
    n_parameters = sum(p.numel() for p in agent.parameters() if p.requires_grad)
    place = f"mapped in {mapped}" if mapped else "in RAM"
    return display.table(
        {
            "Environment": f"{env.id} x {env.num_envs}" + ", in subprocesses" * (not env.sync_env),
            "Observations": shapes,
            "Actions": " ".join(str(agent.spaces.action_space).split()),
            "Agent": f"{type(agent).__name__}, {n_parameters:,} parameters, on {run.fabric.device}",
            "Buffer": f"{plan.cls.__name__}, {plan.rows:,} rows, {decimal(plan.n_bytes)}, {place}",
            "Run folder": run.folder,
        }
    )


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
