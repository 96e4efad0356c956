"""Starts the ranks of a run, or joins those that torchrun or srun has started."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import distributed
from torch.distributed import HashStore  # type: ignore[attr-defined]

from framework.config.schema import FabricConfig
from framework.distributed import slurm
from framework.distributed.fabrics import lone_fabric as lone_fabric
from framework.distributed.fabrics import make_fabric
from framework.distributed.groups import LOOPBACK, open_group, rank_variables, setting_variables
from framework.distributed.processes import (
    Channel,
    Child,
    ProcessDiedError,
    poll_children,
    shut_down,
)
from framework.errors import ConfigError, FrameworkError, LostRankError
from framework.system.signals import StopRequest

Work = Callable[[StopRequest], Any]
_SECONDS_TO_CLEAN_UP = 5.0  # for the other ranks, once one has failed


def own_rank(config: FabricConfig | None = None) -> int | None:
    """This process's rank, if a launcher has given it one.

    Only the config tells whether the tasks of an srun are ranks, or each a run of its own.
    """
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["RANK"])
    task = config and slurm.own_task(config)
    return task.rank if task else None


def must_start_ranks(config: FabricConfig) -> bool:
    if own_rank(config) is None:
        if config.num_nodes > 1:
            nodes, each = config.num_nodes, config.ranks_per_node
            raise ConfigError(
                f"'fabric.num_nodes' needs a launcher: srun --nodes={nodes} --ntasks-per-node="
                f"{each} python -m framework ..., or on each node, torchrun --nnodes={nodes} "
                f"--nproc-per-node={each} ... -m framework ..."
            )
        return config.ranks_per_node > 1 or config.strategy == "ddp_spawn"
    if config.strategy == "ddp_spawn":
        raise ConfigError(
            "'fabric.strategy' is ddp_spawn, which starts the ranks, and a launcher has started "
            "them already. Use fabric.strategy=ddp."
        )
    if own_rank() is not None and int(os.environ["WORLD_SIZE"]) != config.world_size:
        raise ConfigError(
            f"The launcher has started {os.environ['WORLD_SIZE']} ranks, and fabric.devices times "
            f"fabric.num_nodes is {config.world_size}. Set them to its processes a node, and nodes."
        )
    return False


def join_ranks(config: FabricConfig, stack: ExitStack) -> Fabric:
    """This rank's Fabric, once all ranks have met. `stack` leaves the process as it was."""
    has_group = config.world_size > 1 or config.strategy in ("ddp", "ddp_spawn")
    task = slurm.own_task(config) if own_rank() is None else None
    if task:
        stack.enter_context(setting_variables(task.variables()))
    elif has_group and config.world_size == 1:
        stack.enter_context(setting_variables(rank_variables(0, 0, 1) | LOOPBACK))
    fabric = make_fabric(config, has_group)
    if fabric.device.type == "cuda":
        stack.enter_context(torch.cuda.device(fabric.device))
    if has_group:
        is_ours = not distributed.is_initialized()
        if is_ours and (task or config.world_size == 1):  # Fabric finds torchrun's store itself
            open_group(store=task.open_store() if task else HashStore())
        fabric.launch()
        if is_ours:
            stack.callback(distributed.destroy_process_group)
    return fabric


def run_ranks(count: int, work: Work, stop: StopRequest) -> None:
    """Do `work` in `count` processes. This one passes signals on, and reports the first failure.

    Fabric's own launcher would run `sys.argv` again, which is not the run in a sweep or a script.
    """
    ranks: list[Child] = []
    outcomes: dict[Child, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        rendezvous, deadline = Path(folder, "ranks").as_uri(), math.inf
        try:
            ranks.extend(
                Child(f"Rank {i}", _rank, i, count, rendezvous, work) for i in range(count)
            )
            while (running := set(ranks) - outcomes.keys()) and time.monotonic() < deadline:
                for rank in running:
                    if stop.received and rank.process.is_alive():
                        os.kill(rank.process.pid, stop.received)
                outcomes |= poll_children(running)
                if any(isinstance(outcome, FrameworkError) for outcome in outcomes.values()):
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_CLEAN_UP)
        finally:
            shut_down(ranks, _SECONDS_TO_CLEAN_UP if len(outcomes) == count else 0)
    if errors := [outcome for outcome in outcomes.values() if isinstance(outcome, FrameworkError)]:
        # A death causes errors in the other ranks, and any failure makes them lose touch.
        raise min(
            errors,
            key=lambda e: (not isinstance(e, ProcessDiedError), isinstance(e, LostRankError)),
        )
    stop.received = stop.received or max(outcomes.values())


def _rank(channel: Channel, index: int, count: int, rendezvous: str, work: Work) -> None:
    os.environ.update(rank_variables(index, index, count) | LOOPBACK)
    open_group(init_method=rendezvous)
    try:
        work(channel.stop)
    finally:
        distributed.destroy_process_group()
    channel.send(channel.stop.received)
