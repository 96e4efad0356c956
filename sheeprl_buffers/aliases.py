"""Type names used across the library."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]
Batch = dict[str, Array]
Sample = dict[str, Any]  # arrays, or tensors from a buffer with a `device`
RowType = tuple[np.dtype[Any], tuple[int, ...]]  # the dtype and shape of one row of a column
RowTypes = dict[str, RowType]  # by the keys of the columns
PathLike = str | os.PathLike[str]
Progress = Callable[[int, int], object]  # bytes done, bytes in all
Seed = int | np.random.SeedSequence | None
Tensors: TypeAlias = "dict[str, torch.Tensor]"
TensorType: TypeAlias = "torch.dtype | None"
Device: TypeAlias = "str | torch.device"
Allocator = Callable[[str, tuple[int, ...], DTypeLike], Array]  # by name, shape and dtype
