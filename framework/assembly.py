"""Builds the run that a command describes, after checking all that can be checked."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from rich.filesize import decimal

from framework import display, randomness, run_folder
from framework.agent import Agent, Rollouts, make_agent
from framework.buffers import BufferPlan
from framework.checkpoint import CheckpointCallback
from framework.checkpoint_folder import Checkpoint, list_checkpoints
from framework.collector import Collector
from framework.compiling import compile_agent
from framework.config.schema import Config
from framework.decoupled.feed import DecoupledFeed
from framework.envs.make import make_env
from framework.envs.vector import Environments
from framework.errors import CheckpointError, ConfigError
from framework.ranks import Ranks
from framework.run import Run
from framework.saved_config import changes, describe, refuse_misfit, saved_config, warn_of_unused
from framework.spaces import Spaces
from framework.start import Start
from framework.transfer import check_device

log = logging.getLogger(__name__)


def assemble(start: Start, fabric: Fabric, ranks: Ranks, stack: ExitStack) -> Run:
    """`stack` takes all that must be closed. Nothing is written until the checks have passed."""
    config, folder = start.config, start.folder
    seen = list_checkpoints(folder / run_folder.CHECKPOINTS)
    torch.set_num_threads(config.num_threads)
    agent = _make_agent(config, fabric.device, ranks)
    plan = BufferPlan(config, agent, fabric.device)
    state = _read_state(start, agent)

    envs = None
    if config.actors.count:
        check_device(config.actors.device, "actors.device")
    else:  # workers start before any lock is taken, or they would inherit it
        envs = Environments(config, range(config.env.num_envs), ranks.index)
        stack.enter_context(closing(envs))
    parent = Path(config.buffer.memmap_dir or folder).expanduser()
    if ranks.index == 0:
        _take_over(start, seen, stack)
    if fabric.local_rank == 0:
        for path in {folder, parent}:
            run_folder.reclaim_scratch(path)
        if not start.is_finished:
            plan.check_room(parent)
    ranks.barrier()
    mapped = stack.enter_context(run_folder.scratch(parent)) if config.buffer.memmap else None
    buffer = stack.enter_context(plan.build(mapped))
    if envs:
        feed: Collector | DecoupledFeed = Collector(envs, agent, fabric.device, buffer)
    else:
        feed = stack.enter_context(closing(DecoupledFeed(config, agent, buffer)))

    run = Run(config, folder, fabric, agent, buffer, feed)
    if start.resumes and start.is_finished:
        _reopen(run, start.resumes, state)
        return run
    log.info("%s", _summary(run, plan, mapped))
    _warn_of_idle_keys(config)
    if start.resumes:
        log.info("%s from %s.", "Forking" if start.is_fork else "Resuming", start.resumes.path)
        changed = changes(saved_config(start.resumes), config.to_stored())
        _announce(changed, config)
        run.resume(start.resumes, state, changed)
    elif start.initializes:
        log.info("Starting from the weights of %s.", start.initializes.path)
        run.initialize(start.initializes, state)
    elif (needed := run.learner.first_update_step()) > agent.settings.total_steps:
        log.warning("algo.total_steps is too short: the first update is due near step %d.", needed)
    if ranks.index == 0:
        if start.resumes and start.is_fork:
            run_folder.note_origin(folder, start.resumes.path)
        run_folder.write_config(folder, config.to_stored())
    if agent.settings.compile:
        compile_agent(agent, fabric.device)
    return run


def _take_over(start: Start, seen: list[Path], stack: ExitStack) -> None:
    """Lock the run's folder, and clear away what an earlier process left unfinished."""
    checkpoints = CheckpointCallback(start.folder / run_folder.CHECKPOINTS)
    stack.enter_context(run_folder.claim(start.folder))
    if list_checkpoints(checkpoints.folder) != seen:
        raise ConfigError(f"Another process has just written to {start.folder}. Try again.")
    checkpoints.tidy()
    checkpoints.set_aside(after=start.resumes.step if start.resumes else 0)


def _read_state(start: Start, agent: Agent) -> dict[str, Any]:
    """What the checkpoint to start from holds, if there is one and it suits the agent."""
    source = start.resumes or start.initializes
    if source is None:
        return {}
    state = source.state()
    refuse_misfit(source, state, start.config, agent)
    if start.resumes and "learner" not in state:
        raise CheckpointError(f"{source.path} holds a policy only; use checkpoint.init_from.")
    if start.config.checkpoint.init_buffer and isinstance(agent.learns_from, Rollouts):
        raise ConfigError(f"'checkpoint.init_buffer': {type(agent).__name__} needs fresh rows.")
    return state


def _reopen(run: Run, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
    """At most the evaluation of a finished run is left to do, which needs no buffer."""
    run.agent.load_state_dict(state["agent"])
    run.learner.load_state_dict(state["learner"])
    run.feed.step = checkpoint.step
    warn_of_unused(checkpoint, run.config)


def _warn_of_idle_keys(config: Config) -> None:
    needs = {
        ("buffer.memmap_dir", "buffer.memmap"): config.buffer.memmap_dir
        and not config.buffer.memmap,
        ("eval.every", "eval.episodes"): config.eval.every and not config.eval.episodes,
        ("env.capture_video", "eval.episodes"): config.env.capture_video
        and not config.eval.episodes,
        ("actors.device", "actors.count"): config.actors.device != "cpu"
        and not config.actors.count,
    }
    for keys in (keys for keys, is_idle in needs.items() if is_idle):
        log.warning("'%s' has no effect without %s.", *keys)
    if any(str(w.get("_target_")).endswith(".NormalizeObservation") for w in config.env.wrappers):
        log.warning(
            "The statistics of NormalizeObservation are not part of the policy, so evaluation and "
            "load_policy go without them. PPO's algo.normalize_observations=True keeps its own."
        )


def _make_agent(config: Config, device: torch.device, ranks: Ranks) -> Agent:
    seed = randomness.derive(config.seed, "globals", rank=ranks.index)
    randomness.seed(seed)
    with closing(make_env(config.env, render=config.env.capture_video)) as env:
        spaces = Spaces(env.observation_space, env.action_space, config.env)
    randomness.seed(seed)  # whatever the environment drew
    agent = make_agent(config.algo, spaces).to(device).eval()
    agent.ranks, agent.rows_lag = ranks, config.actors.count > 0
    ranks.follow_first([*agent.parameters(), *agent.buffers()])
    return agent


def _announce(changed: dict[str, tuple[Any, Any]], config: Config) -> None:
    anneals = any(key.startswith("anneal") and value for key, value in config.algo.items())
    anneals |= (config.buffer.sampler or {}).get("final_beta") is not None
    for key, (old, new) in changed.items():
        note = " (annealing follows the new total)" if key == "algo.total_steps" and anneals else ""
        log.info("  %s%s", describe(key, old, new), note)


def _summary(run: Run, plan: BufferPlan, mapped: Path | None) -> str:
    env, agent = run.config.env, run.agent
    shapes = ", ".join(f"{key} {list(shape)}" for key, shape in agent.spaces.observations.items())
    n_parameters = sum(p.numel() for p in agent.parameters() if p.requires_grad)
    place = f"mapped in {mapped}" if mapped else "in RAM"
    if elsewhere := run.config.buffer.device or run.config.buffer.options.get("hdf5_dir"):
        place = f"kept on {elsewhere}"
    n_ranks, n_actors = run.agent.ranks.count, run.config.actors.count
    on_each = f", on each of {n_ranks} ranks" * (n_ranks > 1)
    where = ", in subprocesses" * (not env.sync_env) + f", by {n_actors} actor(s)" * (n_actors > 0)
    place += f", {type(run.buffer.sampler).__name__}" if run.buffer.sampler else ""
    return display.table(
        {
            "Environment": f"{env.id} x {env.num_envs}{where}{on_each}",
            "Observations": shapes,
            "Actions": " ".join(str(agent.spaces.action_space).split()),
            "Agent": f"{type(agent).__name__}, {n_parameters:,} parameters, on {run.fabric.device}",
            "Buffer": f"{plan.cls.__name__}, {plan.rows:,} rows, {decimal(plan.n_bytes)}, {place}"
            + on_each,
            "Run folder": run.folder,
        }
    )
