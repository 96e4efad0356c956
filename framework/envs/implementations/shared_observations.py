"""The memory through which workers hand over observations, so that none is pickled."""

import math
from collections.abc import Sequence
from multiprocessing.sharedctypes import RawArray

import numpy as np

from framework.spaces import Spaces
from framework.spaces.observations import Arrays
from framework.system.capacity import require_shared_memory


class SharedObservations:
    """The latest observation of each environment. Hand it to a process as that starts.

    The memory has no name, so the kernel frees it with its last process, however that ends.
    """

    def __init__(self, spaces: Spaces, n_envs: int) -> None:
        self._types = {key: ((n_envs, *s), np.dtype(t)) for key, (s, t) in spaces.columns.items()}
        sizes = {key: math.prod(s) * t.itemsize for key, (s, t) in self._types.items()}
        require_shared_memory(sum(sizes.values()), "Workers hand over their observations")
        self._memory = {key: RawArray("B", n_bytes) for key, n_bytes in sizes.items()}

    def write(self, positions: Sequence[int], observations: Sequence[Arrays]) -> None:
        for key, column in self._columns().items():
            for i, observation in zip(positions, observations, strict=True):
                column[i] = observation[key]

    def read(self, positions: list[int]) -> list[Arrays]:
        """Copies, as a row may wait for a checkpoint while its environment steps on."""
        copies = {key: column[positions] for key, column in self._columns().items()}
        return [{key: rows[i] for key, rows in copies.items()} for i in range(len(positions))]

    def _columns(self) -> Arrays:
        return {
            key: np.frombuffer(self._memory[key], dtype).reshape(shape)
            for key, (shape, dtype) in self._types.items()
        }
