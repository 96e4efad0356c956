"""Storage on a torch device. Importing this module imports torch."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from sheeprl_buffers.aliases import Array, Device, RowType, Sample
from sheeprl_buffers.storage.arrays import END_FLAGS, ProxyStorage

# The samplers decide by these columns, and reading them back would make the host wait.
_ON_HOST = ("is_first", *END_FLAGS, "rewards")


class DeviceColumn:
    """A tensor that reads and writes like a NumPy column."""

    def __init__(self, n_slots: int, row_type: RowType, device: torch.device) -> None:
        dtype, shape = row_type
        # torch can hold the wider unsigned types, but not assign to them by index.
        self._held_as = np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype
        self._dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        held_as = torch.from_numpy(np.empty(0, self._held_as)).dtype
        self._tensor = torch.zeros((n_slots, *shape), dtype=held_as, device=device)
        self._numpy_dtype = dtype

    def select(self, slots: torch.Tensor, mask: Array | None = None) -> torch.Tensor:
        rows = self._tensor.index_select(0, slots.reshape(-1))
        rows = rows.reshape(slots.shape + rows.shape[1:])
        if mask is not None:
            rows[_send(~mask, rows.device)] = 0
        return rows.view(self._dtype)

    def take(self, slots: Array, axis: int) -> Array:
        return self.select(_send(slots, self._tensor.device)).cpu().numpy()

    def __getitem__(self, span: slice) -> Array:
        return self.take(np.arange(span.start, span.stop), 0)

    def __setitem__(self, slots: Array | slice, rows: Array) -> None:
        device = self._tensor.device
        places = slots if isinstance(slots, slice) else _send(slots, device)
        self._tensor[places] = _send(np.array(rows, self._numpy_dtype).view(self._held_as), device)


class DeviceStorage(ProxyStorage):
    """Columns as tensors on a device, but for the flags and rewards, which stay in RAM."""

    option = "device"

    def __init__(self, height: int, width: int, device: Device) -> None:
        self._device = torch.empty(0, device=device).device  # fails now if there is no such device
        super().__init__(height, width, None, split=False)

    def gather(self, slots: Array, keys: Collection[str], mask: Array | None = None) -> Sample:
        sent, batch = _send(slots, self._device), {}
        for key in keys:
            column = self._columns[key]
            if isinstance(column, DeviceColumn):
                batch[key] = column.select(sent, mask)
            else:
                batch |= super().gather(slots, [key], mask)
        return batch

    def to_output(self, batch: Sample) -> Sample:
        return {
            key: value if isinstance(value, torch.Tensor) else _send(value, self._device)
            for key, value in batch.items()
        }

    def _allocate(self, key: str, row_type: RowType, height: int) -> Any:
        if key in _ON_HOST:
            return super()._allocate(key, row_type, height)
        return DeviceColumn(height * self.width, row_type, self._device)


def _send(array: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(device, non_blocking=True)
