"""Storage in an HDF5 file. Importing this module imports h5py.

The file is the buffer's own, so HDF5 is told not to lock it, which some file systems refuse.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from sheeprl_buffers.aliases import Array, RowType
from sheeprl_buffers.storage.arrays import ProxyStorage, consecutive, row_bytes
from sheeprl_buffers.storage.scratch import ScratchFolder

try:
    import h5py as h5py  # type: ignore[import-untyped]
except ImportError as error:
    raise ImportError("HDF5 needs h5py: pip install 'sheeprl-buffers[hdf5]'.") from error

LIVE_FILE = "columns.h5"
CHUNK_BYTES = 2**15  # a sample unpacks a whole chunk for each window


class Hdf5Column:
    """A dataset that reads and writes any slots, where h5py wants them sorted and distinct."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def take(self, slots: Array, axis: int) -> Array:
        unique, places = np.unique(slots, return_inverse=True)
        rows = np.empty((len(unique), *self.dataset.shape[1:]), self.dataset.dtype)
        for among_rows, in_file in consecutive(unique):
            rows[among_rows] = self.dataset[in_file]
        return rows.take(places.reshape(slots.shape), 0)

    def __getitem__(self, span: slice) -> Any:
        return self.dataset[span]

    def __setitem__(self, slots: Array | slice, rows: Array) -> None:
        if isinstance(slots, slice):
            self.dataset[slots] = rows
            return
        unique, places = np.unique(slots, return_index=True)
        shape = self.dataset.shape[1:]
        rows = np.broadcast_to(rows, slots.shape + shape).reshape(slots.size, *shape)
        for among_rows, in_file in consecutive(unique):
            self.dataset[in_file] = rows[places[among_rows]].astype(self.dataset.dtype)


class Hdf5Storage(ProxyStorage):
    """Columns as datasets of one scratch file, for storage that is one stream wide."""

    option = "hdf5_dir"

    def __init__(self, height: int, folder: ScratchFolder, compression: str | None) -> None:
        self._scratch, self._compression = folder, compression
        self._file: Any = None
        super().__init__(height, 1, folder, split=False)

    def reset(self, height: int) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
        super().reset(height)

    def _start_files(self, types: Mapping[str, RowType]) -> None:
        if types:
            self._scratch.create([LIVE_FILE])
            self._file = h5py.File(self._scratch.path / LIVE_FILE, "w", locking=False)

    def _allocate(self, key: str, row_type: RowType, height: int) -> Any:
        dtype, shape = row_type
        if not row_bytes(row_type):
            return np.zeros((height, *shape), dtype)
        if dataset_name(key) not in self._file:
            chunks = (max(CHUNK_BYTES // row_bytes(row_type), 1), *shape)
            layout = {"maxshape": (None, *shape), "chunks": chunks}
            self._file.create_dataset(
                dataset_name(key), (0, *shape), dtype, compression=self._compression, **layout
            )
        self._file[dataset_name(key)].resize(height, axis=0)
        return Hdf5Column(self._file[dataset_name(key)])


def dataset_name(key: str) -> str:
    """HDF5 reads slashes and a lone dot as a path, and has no empty name."""
    return {"": "%", ".": "%2E"}.get(key) or quote(key, safe=" ", errors="surrogatepass")


def column_key(name: str) -> str:
    return "" if name == "%" else unquote(name, errors="surrogatepass")
