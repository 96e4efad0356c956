"""Starts the ranks of a run, or joins those that torchrun has started."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from torch import distributed

from framework.config.schema import FabricConfig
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


def own_rank() -> int | None:
    """This process's rank, if a launcher has given it one."""
    names = {"RANK", "LOCAL_RANK", "WORLD_SIZE"}
    return int(os.environ["RANK"]) if names <= os.environ.keys() else None


def must_start_ranks(config: FabricConfig) -> bool:
    if own_rank() is None and config.num_nodes > 1:
        raise ConfigError(
            "'fabric.num_nodes' needs a launcher on each node: torchrun "
            f"--nnodes={config.num_nodes} --nproc-per-node={config.devices} ... -m framework ..."
        )
    if own_rank() is not None and int(os.environ["WORLD_SIZE"]) != config.world_size:
        raise ConfigError(
            f"The launcher has started {os.environ['WORLD_SIZE']} ranks, and fabric.devices times "
            f"fabric.num_nodes is {config.world_size}. Set them to its processes a node, and nodes."
        )
    return own_rank() is None and config.devices > 1


def lone_fabric(accelerator: str = "cpu", precision: Any = None) -> Fabric:
    """Naming the environment keeps Fabric from looking for a cluster around one process."""
    return Fabric(
        accelerator=accelerator, devices=1, precision=precision, plugins=LightningEnvironment()
    )


def join_ranks(config: FabricConfig, stack: ExitStack) -> Fabric:
    try:
        if config.precision == "auto":
            config = replace(config, precision=_fastest_precision(config.accelerator))
        if config.world_size == 1:
            return lone_fabric(config.accelerator, config.precision)
        settings: dict[str, Any] = vars(config) | {"strategy": "ddp"}
        fabric = Fabric(**settings, plugins=TorchElasticEnvironment())
    except Exception as error:
        raise ConfigError(f"'fabric.accelerator' cannot be used: {error}") from None
    fabric.launch()
    stack.callback(distributed.destroy_process_group)
    return fabric


def _fastest_precision(accelerator: str) -> Literal["32-true", "bf16-mixed"]:
    is_cuda = accelerator in ("auto", "cuda", "gpu") and torch.cuda.is_available()
    # Not `is_bf16_supported`, which also counts GPUs that emulate it slowly.
    return "bf16-mixed" if is_cuda and torch.cuda.get_device_capability()[0] >= 8 else "32-true"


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
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, rendezvous, rank=index, world_size=count)
    work(channel.stop)
    channel.send(channel.stop.received)
