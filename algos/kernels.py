"""Where a CPU and a GPU are fastest with different operations for the same result."""

import torch
from torch import Tensor

#: The types of device that get the CPU's operations. Tests empty it, to try the others anywhere.
CPU_TYPES = {"cpu"}


def is_for_cpu(x: Tensor) -> bool:
    return x.device.type in CPU_TYPES


def one_hot(indices: Tensor, count: int) -> Tensor:
    """A mask `[..., count]`. Torch's own may read the indices on the host, to check them."""
    return indices[..., None] == torch.arange(count, device=indices.device)


def pick(values: Tensor, indices: Tensor) -> Tensor:
    """`values.gather(-1, indices)`, whose gradient a GPU can make repeatable only by sorting."""
    if is_for_cpu(values):
        return values.gather(-1, indices)
    return values[..., None, :].where(one_hot(indices, values.shape[-1]), 0).sum(-1)
