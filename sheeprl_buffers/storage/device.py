"""Storage on a torch device. Importing this module imports torch."""

from collections.abc import Collection, Container, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Device, RowType, Sample
from sheeprl_buffers.storage.arrays import END_FLAGS, ProxyStorage

# The samplers decide by these columns, and reading them back would make the host wait.
_ON_HOST = ("is_first", *END_FLAGS, "rewards", "_priorities")


class TensorRows(checks.RowsOnDevice):
    """A tensor on its way into a column, which the checks and the writers handle like an array."""

    def __init__(self, held: torch.Tensor, dtype: np.dtype[Any]) -> None:
        self.held, self.dtype = held, dtype
        self.shape, self.ndim = tuple(held.shape), held.ndim

    def __len__(self) -> int:
        return len(self.held)

    def __getitem__(self, index: Any) -> "TensorRows":
        """By slices and NumPy masks. With a mask of its own, torch would wait for the device."""
        places: list[Any] = []
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, slice):
                places.append(part)
            else:
                places += [_send(axis, self.held.device) for axis in part.nonzero()]
        return TensorRows(self.held[tuple(places)], self.dtype)

    def reshape(self, *shape: int) -> "TensorRows":
        return TensorRows(self.held.reshape(shape), self.dtype)


class DeviceColumn:
    """A tensor that reads and writes like a NumPy column."""

    def __init__(self, n_slots: int, row_type: RowType, device: torch.device) -> None:
        self._dtype, shape = row_type
        held_as = _torch_dtype(_held_as(self._dtype))
        with torch.inference_mode(False):  # or no row could be written outside that mode
            self._tensor = torch.zeros((n_slots, *shape), dtype=held_as, device=device)

    def select(self, slots: torch.Tensor, mask: Array | None = None) -> torch.Tensor:
        rows = self._tensor.index_select(0, slots.reshape(-1))
        rows = rows.reshape(slots.shape + rows.shape[1:])
        if mask is not None:
            rows[_send(~mask, rows.device)] = 0
        return rows.view(_torch_dtype(self._dtype))

    def take(self, slots: Array, axis: int) -> Array:
        return self.select(_send(slots, self._tensor.device)).cpu().numpy()

    def __getitem__(self, span: slice) -> TensorRows:
        """A copy, since rows may move to slots that overlap their own."""
        return TensorRows(self._tensor[span].clone(), self._dtype)

    def __setitem__(self, slots: Array | slice, rows: Array | TensorRows) -> None:
        device = self._tensor.device
        places = slots if isinstance(slots, slice) else _send(slots, device)
        if isinstance(rows, TensorRows):
            self._tensor[places] = rows.held
        else:
            held = np.asarray(rows, self._dtype).view(_held_as(self._dtype))
            self._tensor[places] = _send(held, device)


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

    def from_input(self, data: Any, on_host: Container[str]) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {
            key: self._take_tensor(key, value, key in _ON_HOST or key in on_host)
            if isinstance(value, torch.Tensor)
            else value
            for key, value in data.items()
        }

    def _take_tensor(self, key: str, tensor: torch.Tensor, for_host: bool) -> Array | TensorRows:
        """An array only where the values must be read, or are on the host anyway."""
        given = _numpy_dtype(tensor.dtype)
        dtype = self.types[key][0] if key in self.types else given
        is_upload = tensor.is_cpu and self._device.type != "cpu"
        if for_host or is_upload or not checks.always_fits(given, dtype):
            return checks.as_array(tensor)
        tensor = tensor.detach().to(self._device, _torch_dtype(dtype))
        return TensorRows(tensor.view(_torch_dtype(_held_as(dtype))), dtype)

    def _allocate(self, key: str, row_type: RowType, height: int) -> Any:
        if key in _ON_HOST:
            return super()._allocate(key, row_type, height)
        return DeviceColumn(height * self.width, row_type, self._device)


def _held_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """torch can hold the wider unsigned types, but not assign to them by index."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return checks.as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def _send(array: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(device, non_blocking=True)
