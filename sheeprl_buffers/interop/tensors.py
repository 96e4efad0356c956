"""The bridge to torch, which is imported only when a tensor is asked for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sheeprl_buffers.aliases import Array, Device, Tensors, TensorType
from sheeprl_buffers.memmap import MemmapArray

if TYPE_CHECKING:
    import torch


def get_tensor(
    array: "Array | MemmapArray | torch.Tensor",
    dtype: TensorType = None,
    clone: bool = False,
    device: "Device | None" = "cpu",
    from_numpy: bool = False,
) -> "torch.Tensor":
    """Return `array` as a tensor of the same shape.

    The tensor shares the array's memory unless `clone`, `dtype` or `device` forbids it.
    `from_numpy` makes no difference: `torch.from_numpy` and `torch.as_tensor` agree on arrays.

    >>> get_tensor(np.arange(3, dtype=np.uint8))
    tensor([0, 1, 2], dtype=torch.uint8)
    """
    import torch

    if not isinstance(array, torch.Tensor):
        array = np.asarray(array)
        is_reversed = any(stride < 0 for stride in array.strides)  # which torch cannot share
        array = torch.from_numpy(array.copy() if is_reversed else array)
    return array.to(device=device, dtype=dtype, copy=clone)


def get_tensors(
    arrays: Mapping[str, Any], dtype: TensorType, device: "Device | None", clone: bool = False
) -> Tensors:
    return {key: get_tensor(array, dtype, clone, device) for key, array in arrays.items()}
