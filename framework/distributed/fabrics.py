"""Builds a rank's `Fabric` from the `fabric` keys: device, precision, strategy and callbacks."""

from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning_fabric.plugins.precision.amp import MixedPrecision
from lightning_fabric.strategies.ddp import DDPStrategy

from framework.config.schema import FabricConfig
from framework.config.targets import instantiate
from framework.errors import ConfigError


class _LoneDDPStrategy(DDPStrategy):
    """For a group of one rank. It needs no launcher, and Fabric's would refuse a notebook."""

    def _configure_launcher(self) -> None: ...


def lone_fabric(accelerator: str = "cpu") -> Fabric:
    """Naming the environment keeps Fabric from looking for a cluster around one process."""
    return Fabric(accelerator=accelerator, devices=1, plugins=LightningEnvironment())


def make_fabric(config: FabricConfig, has_group: bool) -> Fabric:
    """With `has_group`, torchrun's variables must say which rank this is."""
    try:
        kind = lone_fabric(config.accelerator).device.type
    except Exception as error:
        raise ConfigError(f"'fabric.accelerator' cannot be used: {error}") from None
    devices = _devices(config, kind)
    plugins: list[Any] = [TorchElasticEnvironment() if has_group else LightningEnvironment()]
    precision: Any = config.precision
    if precision == "auto":
        precision = _fastest_precision(kind, devices)
    elif precision == "16-mixed":  # by that name, Fabric would give a CPU bfloat16
        plugins.append(MixedPrecision(precision, kind))
        precision = None
    strategy: Any = "auto"
    if has_group:
        strategy = "ddp" if config.world_size > 1 else _LoneDDPStrategy()
    callbacks = instantiate(config.callbacks, "fabric.callbacks")
    try:
        return Fabric(
            accelerator=config.accelerator,
            strategy=strategy,
            devices=devices,
            num_nodes=config.num_nodes,
            precision=precision,
            plugins=plugins,
            callbacks=callbacks,
        )
    except Exception as error:
        raise ConfigError(f"'fabric' cannot be used as it is set: {error}") from None


def _devices(config: FabricConfig, kind: str) -> int | list[int]:
    """The GPUs of this node's ranks, or on a CPU their number."""
    count, listed = config.ranks_per_node, config.devices
    if kind == "cpu":
        if isinstance(listed, list):
            raise ConfigError(
                "'fabric.devices' lists GPUs, and this run is on the CPU. Set "
                f"fabric.accelerator=cuda, or fabric.devices={count}."
            )
        return count
    gpus = listed if isinstance(listed, list) else list(range(count))
    if max(gpus) >= (visible := torch.cuda.device_count() if kind == "cuda" else 1):
        raise ConfigError(
            f"'fabric.devices' needs the GPUs {gpus}, and this process sees {visible}, numbered "
            "from 0. Each rank must see all the GPUs that its node's ranks use."
        )
    return gpus


def _fastest_precision(kind: str, devices: int | list[int]) -> str:
    if kind != "cuda" or isinstance(devices, int):
        return "32-true"
    # Not `is_bf16_supported`, which also counts GPUs that emulate it slowly.
    is_native = all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in devices)
    return "bf16-mixed" if is_native else "32-true"
