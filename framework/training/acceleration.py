"""Turns on what `algo.compile` and `algo.graphs` ask for, as far as the device and agent allow."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from framework.agent import Agent
from framework.config.schema import Config
from framework.device.compiling import compile_agent, is_compiled, marked_methods
from framework.device.graphs import CudaRecorder, capturing
from framework.errors import FrameworkError

log = logging.getLogger(__name__)

RECORDERS = {"cuda": CudaRecorder}  # by the type of device


def accelerated(agent: Agent, device: torch.device) -> AbstractContextManager[None]:
    """Enter it once the agent's state has been loaded."""
    if is_compiled(agent.settings.compile, device):
        compile_agent(agent, device)
    wanted, recorder = agent.settings.graphs, RECORDERS.get(device.type)
    if wanted == "auto":
        wanted = recorder and vars(type(agent)).get("allows_graphs")
    if not wanted:
        return nullcontext()
    if not recorder:
        log.warning("'algo.graphs' has no effect on the %s. It needs CUDA.", device.type.upper())
    elif not marked_methods(agent, "is_capturable"):
        log.warning("'algo.graphs': %s has no @capturable method.", type(agent).__name__)
    else:
        return capturing(agent, recorder(device))
    return nullcontext()


@contextmanager
def explaining_lack_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        sizes = ("per_rank_batch_size", "per_rank_sequence_length", "rollout_steps")
        remedies = [f"a lower algo.{key}" for key in sizes if key in config.algo]
        remedies += ["buffer.device=null"] * bool(config.buffer.device)
        remedies += ["fabric.precision=bf16-mixed"] * (config.fabric.precision == "32-true")
        remedies += ["algo.graphs=False"] * bool(config.algo.get("graphs"))
        amounts = re.search(r"Tried to allocate .*? is free\.", str(error))
        raise FrameworkError(
            f"The GPU is out of memory. {amounts[0] + ' ' if amounts else ''}These need less: "
            f"{', '.join(remedies)}, or a smaller model. Any checkpoint is whole."
        ) from None
    except (MemoryError, RuntimeError) as error:
        amount = re.search(r"(?:Unable|you tried) to allocate ([\d.]+ \w+)", str(error))
        if amount is None:
            raise
        raise FrameworkError(
            f"There is no memory for {amount[1]} more. Lower the sizes of the networks or of their "
            "batches, or env.num_envs. Any checkpoint is whole."
        ) from None
