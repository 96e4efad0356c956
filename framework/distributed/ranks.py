"""What the ranks of a run tell each other. With one rank, every call returns what it is given."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from framework.errors import LostRankError

T = TypeVar("T")


class Ranks:
    """Every rank must make the same calls, in the same order.

    Attributes:
        index: This process's rank.
        count: How many there are.
    """

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index, self.count = index, count
        # Counts and flags travel between CPUs, so that asking for them never waits for a GPU.
        # The others wait here while rank 0 evaluates; a death is noticed without any timeout.
        self._cpus: Any = None
        if count > 1:
            self._cpus = distributed.new_group(backend="gloo", timeout=timedelta(days=1))

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its mean over the ranks, in one message."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            call_collective(distributed.all_reduce, flat)
            means = flat.div_(self.count).split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def join(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """All ranks' tensors, which have one shape, concatenated. It carries no gradient."""
        if self.count == 1:
            return tensor
        tensor = tensor.detach().contiguous()
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        call_collective(distributed.all_gather, parts, tensor)
        return torch.cat(parts, dim)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in tensors if self.count > 1 else ():
            call_collective(distributed.broadcast, tensor.detach(), 0)

    def add_up(self, count: int) -> int:
        return count if self.count == 1 else self._reduce([count], distributed.ReduceOp.SUM)[0]

    def highest(self, *values: int) -> Sequence[int]:
        """Each value's maximum over the ranks. For a flag, whether any rank has it."""
        return values if self.count == 1 else self._reduce(values, distributed.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`."""
        values = [value] * self.count
        if self.count > 1:
            call_collective(distributed.all_gather_object, values, value, group=self._cpus)
        return values

    def barrier(self) -> None:
        self.add_up(0)

    def _reduce(self, values: Sequence[int], how: Any) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64)
        call_collective(distributed.all_reduce, tensor, how, self._cpus)
        return tensor.tolist()


def call_collective(collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Make a call in which all ranks take part."""
    try:
        return collective(*arguments, **options)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise LostRankError(
            f"Another rank has failed or died. The last checkpoint is whole. Torch says: {cause}"
        ) from None
