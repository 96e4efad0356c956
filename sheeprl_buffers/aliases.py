"""Type names used across the library."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Batch = dict[str, Array]
Sample = dict[str, Any]  # arrays, or tensors from a buffer with a `device`
RowType = tuple[np.dtype[Any], tuple[int, ...]]  # the dtype and shape of one row of a column
PathLike = str | os.PathLike[str]
Progress = Callable[[int, int], object]  # bytes done, bytes in all
Seed = int | np.random.SeedSequence | None
Allocator = Callable[[str, tuple[int, ...], DTypeLike], Array]  # by name, shape and dtype


def private_zeros(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The `Allocator` of a buffer that one process has to itself."""
    return np.zeros(shape, dtype)
