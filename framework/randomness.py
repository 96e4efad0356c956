"""The global random generators of Python, NumPy and torch, as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_PURPOSES = ("globals", "environments", "buffer")


def derive(seed: int, purpose: str, index: int = 0, rank: int = 0) -> int:
    """A seed of its own for each use, so that no two runs, ranks or environments share a stream."""
    sequence = np.random.SeedSequence(seed, spawn_key=(_PURPOSES.index(purpose), rank, index))
    return int(sequence.generate_state(1)[0] >> 1)  # some simulators want a signed 32-bit seed


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.manual_seed(value)


def capture() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state().numpy(),
        "cuda": torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None,
    }


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"]))
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.tensor(state["cuda"]))


@contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn inside leaves no trace outside."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
