"""`deterministic`: kernels that repeat their bits, and what else those bits depend on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from lightning_fabric import Fabric
from torch.backends import cudnn
from torch.utils import deterministic

from framework.config.schema import Config
from framework.device.compiling import is_compiled


@contextmanager
def choosing_kernels(config: Config, device: torch.device) -> Iterator[None]:
    """Torch warns of any operation that has no repeatable kernel. On the CPU, all have one."""
    if device.type == "cpu":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = _switch(
        algorithms=config.deterministic,
        warn_only=True,
        fill=False,  # which costs a kernel for each new tensor, and we read none before writing it
        benchmark=not config.deterministic,
    )
    try:
        yield
    finally:
        _switch(*before)


def _switch(algorithms: bool, warn_only: bool, fill: bool, benchmark: bool) -> tuple[bool, ...]:
    """Returns the earlier values. `algorithms` also binds cuDNN and the compiler's tuning."""
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        cudnn.benchmark,
    )
    torch.use_deterministic_algorithms(algorithms, warn_only=warn_only)
    deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
    cudnn.benchmark = benchmark
    return before


def conditions(config: Config, fabric: Fabric) -> dict[str, Any]:
    """What must stay as it is, for a resumed run to round and draw as the unbroken one does."""
    device = fabric.device
    found = {
        "the device": device.type,
        "fabric.precision": fabric.strategy.precision.precision,
        "algo.compile": is_compiled(config.algo.get("compile", False), device),
        "torch": str(torch.__version__),
        "NumPy": np.__version__,
        "Gymnasium": gymnasium.__version__,
    }
    if device.type == "cpu":
        instructions = torch.backends.cpu.get_cpu_capability()
        return found | {"the CPU's instructions": instructions, "num_threads": config.num_threads}
    if device.type == "cuda":
        found |= {"the GPU": torch.cuda.get_device_name(device), "cuDNN": cudnn.version()}
    return found | {"deterministic": config.deterministic}


def why_not_exact(saved: dict[str, Any] | None, now: dict[str, Any]) -> list[str]:
    if saved is None:
        return ["an earlier release wrote the checkpoint, and may have rounded differently"]
    reasons = [
        f"{name} was {saved[name]}, and is {value}"
        for name, value in now.items()
        if saved.get(name, value) != value
    ]
    is_off = saved.get("deterministic") is now.get("deterministic") is False
    return reasons + ["deterministic is False"] * is_off
