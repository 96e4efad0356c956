"""Where rows lie: one array for each column, in RAM, mapped, shared, on a device or in HDF5.

It knows slots but no ids, and imports only `memmap`, `system` and `aliases`.
"""

from sheeprl_buffers.storage.arrays import END_FLAGS, SaveHooks, Storage, private_zeros, row_bytes
from sheeprl_buffers.storage.meta import MetaTable

__all__ = ["END_FLAGS", "MetaTable", "SaveHooks", "Storage", "private_zeros", "row_bytes"]
