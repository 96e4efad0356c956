"""Copy on write: a storage's rows as they were at one moment, for a save on another thread."""

import threading

import numpy as np

from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.storage import Storage, row_bytes

_UNCHANGED, _NOT_NEEDED = 0, -1


class FrozenRows:
    """`preserve` must precede each change of a row. Its copies take at most `max_bytes`."""

    def __init__(self, storage: Storage, max_bytes: int) -> None:
        self._storage, self._room, self._lock = storage, max_bytes, threading.Lock()
        n_slots = storage.height * storage.width
        # For each slot one of the two constants, or where its copy is, counted from 1.
        dtype = np.int32 if n_slots < 2**31 else np.int64
        self._places: Batch = {key: np.zeros(n_slots, dtype) for key in storage.types}
        self._counts = dict.fromkeys(storage.types, 0)
        self._copies: Batch = {}

    def preserve(self, key: str, slots: Array) -> bool:
        """Copy those of these rows that have yet to be read. False if there is no room for them."""
        with self._lock:
            slots = np.unique(slots[self._places[key][slots] == _UNCHANGED])
            if not len(slots):
                return True
            dtype, shape = self._storage.types[key]
            size, start = row_bytes((dtype, shape)), self._counts[key]
            if len(slots) * size > self._room:
                return False
            if key not in self._copies:  # only the pages that are filled take memory
                length = len(self._places[key])
                length = min(length, self._room // size) if size else length
                self._copies[key] = np.empty((length, *shape), dtype)
            stop = self._counts[key] = start + len(slots)
            self._copies[key][start:stop] = self._storage.read(slots, [key])[key]
            self._places[key][slots] = np.arange(start, stop) + 1
            self._room -= len(slots) * size
            return True

    def keep_only(self, key: str, pieces: list[Array]) -> None:
        """Promise to read no other slots of this column."""
        others = np.ones(len(self._places[key]), bool)
        for slots in pieces:
            others[slots] = False
        with self._lock:
            self._places[key][others] = _NOT_NEEDED

    def read(self, key: str, slots: Array) -> Array:
        """Each row can be read once. The storage is not touched if all have been copied."""
        places = self._places[key]
        if (places[slots] > 0).all():
            return self._copies[key][places[slots] - 1]
        # This may wait for a disk, so it is outside the lock. A row that is overwritten meanwhile
        # has been copied first, and the copy replaces it below.
        rows = self._storage.read(slots, [key])[key]
        with self._lock:
            found = places[slots]
            places[slots] = _NOT_NEEDED
        if (is_copied := found > 0).any():
            rows[is_copied] = self._copies[key][found[is_copied] - 1]
        return rows
