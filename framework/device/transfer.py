"""Moves rows between NumPy and the agent's device."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from framework.errors import ConfigError, UnavailableError
from framework.spaces.observations import Arrays

Tensors = dict[str, torch.Tensor]


def check_device(name: str | None, key: str) -> None:
    kind = ConfigError
    try:
        device, kind = torch.device(name or "cpu"), UnavailableError
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise kind(f"'{key}' cannot be used: {error}".splitlines()[0]) from None


def to_tensors(arrays: Mapping[str, Any], device: torch.device) -> Tensors:
    return {key: torch.as_tensor(array, device=device) for key, array in arrays.items()}


def to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.numpy(force=value.requires_grad or not value.is_cpu)  # forcing takes twice as long


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """A snapshot has no bfloat16, and a resumed row must be of the type that it was."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach()


def to_arrays(tensors: Tensors) -> Arrays:
    return {
        key: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for key, tensor in tensors.items()
    }


def upload(batch: Mapping[str, Any], device: torch.device) -> Tensors:
    """Like `to_tensors`, but on CUDA the copy runs beside the update that is under way.

    Every column keeps its type, so images travel as uint8.
    """
    if device.type != "cuda":
        return to_tensors(batch, device)
    tensors = {key: torch.as_tensor(array) for key, array in batch.items()}
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        for key in [key for key, tensor in tensors.items() if tensor.is_cpu]:
            tensors[key] = tensors[key].pin_memory().to(device, non_blocking=True)
            tensors[key].record_stream(computing)  # so its memory outlives the update
    computing.wait_stream(copying)
    return to_tensors(tensors, device)


def download(tensors: Tensors, device: torch.device) -> Callable[[], Arrays]:
    """Start copying to the host. The result waits for these copies, and not for later work."""
    is_cuda = device.type == "cuda"
    copies = {k: v.detach().to("cpu", non_blocking=is_cuda, copy=True) for k, v in tensors.items()}
    arrival = torch.cuda.current_stream(device).record_event() if is_cuda and copies else None

    def arrays() -> Arrays:
        if arrival is not None:
            arrival.synchronize()
        return to_arrays(copies)

    return arrays


def is_asynchronous(device: torch.device) -> bool:
    """Whether the device is still at work long after a call has returned."""
    return device.type == "cuda"


def is_remote(array: Any) -> bool:
    """Whether reading an array or tensor would make the host wait for a device."""
    return isinstance(array, torch.Tensor) and is_asynchronous(array.device)


def may_have_any(flags: Any) -> bool:
    """Whether a flag is set, or else they are on a device that we would have to wait for."""
    return is_remote(flags) or bool(flags.any())


def namespace(array: Any) -> Any:
    """`torch` or `numpy`, for code that takes tensors and arrays alike."""
    return torch if isinstance(array, torch.Tensor) else np


def where_rows(mask: Any, chosen: Any, others: Any) -> Any:
    """The rows of `chosen` where a `mask` of `[n, 1]` is set, and of `others` elsewhere."""
    return namespace(others).where(mask.reshape(-1, *[1] * (others.ndim - 1)), chosen, others)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
