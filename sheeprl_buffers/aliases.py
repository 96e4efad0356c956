"""Type names used across the library."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Batch = dict[str, Array]
RowType = tuple[np.dtype[Any], tuple[int, ...]]  # the dtype and shape of one row of a column
PathLike = str | os.PathLike[str]
Progress = Callable[[int, int], object]  # bytes done, bytes in all
Seed = int | np.random.SeedSequence | None
