"""`algo.compile`: hands the marked methods of an agent to `torch.compile`."""

import inspect
import logging
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

log = logging.getLogger(__name__)

Method = TypeVar("Method", bound=Callable[..., Any])


def compilable(method: Method) -> Method:
    """Mark a method of an agent, or of one of its modules, that `algo.compile=True` compiles.

    It should be a function of tensors with fixed shapes, and be called only inside `update`.
    """
    method.is_compilable = True  # type: ignore[attr-defined]
    return method


def is_compiled(setting: bool | str, device: torch.device) -> bool:
    return device.type == "cuda" if setting == "auto" else bool(setting)


def marked_methods(module: nn.Module, mark: str) -> list[str]:
    functions = inspect.getmembers(type(module), inspect.isfunction)
    return [name for name, function in functions if hasattr(function, mark)]


def compile_agent(agent: nn.Module, device: torch.device) -> None:
    """Only methods are replaced, so the keys of the weights stay as they are."""
    marked = [(m, name) for m in agent.modules() for name in marked_methods(m, "is_compilable")]
    if not marked:
        log.warning("'algo.compile': %s has no @compilable method.", type(agent).__name__)
    elif reason := _why_not(device):
        log.warning("'algo.compile': training goes on uncompiled, as torch reports: %s", reason)
    else:
        torch.compiler.reset()  # or earlier runs in this process count as recompilations
        for module, name in marked:
            compiled = torch.compile(getattr(type(module), name), dynamic=False)
            setattr(module, name, MethodType(compiled, module))  # so a copy gets its own


def _why_not(device: torch.device) -> str | None:
    """Torch would find a compiler missing only at the first update."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:
        return str(error).strip().splitlines()[0]
    return None
