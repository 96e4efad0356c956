"""Refuses NaN and infinity in rows, and names the environment that they are of."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from framework.device import transfer
from framework.envs.protocol import Columns
from framework.errors import FrameworkError


class FiniteCheck:
    """Checks rows on the host at once. For an accelerator's, `confirm` reads the answer later."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._indices = indices
        self._pending: list[tuple[Callable[[], Columns], Columns, str, int]] = []

    def check(self, rows: Columns, source: str, step: int) -> None:
        """`source` begins the message, and has `{env}` in it."""
        first = next(iter(rows.values()))
        if not isinstance(first, torch.Tensor):
            if not all(_is_finite(array) for array in rows.values() if array.dtype.kind == "f"):
                self._refuse(rows, source, step)
            return
        # A sum is finite only if all its terms are, and is the quickest way to find out.
        sums = {key: column.sum() for key, column in rows.items() if column.is_floating_point()}
        if transfer.is_remote(first):
            self._pending.append((transfer.download(sums, first.device), rows, source, step))
        elif not all(map(math.isfinite, sums.values())):
            self._refuse(transfer.to_arrays(rows), source, step)

    def confirm(self) -> None:
        """Wait for the checks that are under way."""
        while self._pending:
            sums, rows, source, step = self._pending.pop(0)
            if not all(map(math.isfinite, sums().values())):
                self._refuse(transfer.to_arrays(rows), source, step)

    def _refuse(self, rows: Columns, source: str, step: int) -> None:
        for key, array in rows.items():
            if len(places := np.argwhere(~np.isfinite(array))):  # or only their sum was too large
                raise FrameworkError(
                    f"{source.format(env=self._indices[places[0, 0]])} NaN or infinity in '{key}' "
                    f"at step {step}. No checkpoint holds it."
                )


def _is_finite(array: Any) -> bool:
    if array.size > 32:
        return bool(np.count_nonzero(np.isfinite(array)) == array.size)  # quicker than `all`
    return math.isfinite(sum(array.ravel().tolist()))  # for a few numbers, Python is quicker
