"""Lets one run at a time have the process: its random generators, torch's settings and output."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from framework.state import randomness

log = logging.getLogger(__name__)


class _Owner:
    lock = threading.Lock()
    thread: int | None = None

    @classmethod
    def free(cls) -> None:
        cls.lock, cls.thread = threading.Lock(), None


@contextmanager
def holding_process() -> Iterator[None]:
    """Waits for the runs of other threads, and afterwards gives back what a run changes."""
    if _Owner.thread == threading.get_ident():  # a run inside a run
        with _giving_back():
            yield
        return
    if _Owner.lock.locked():
        log.warning(
            "A run waits for that of another thread to end. To train side by side, give each a "
            "process, as -m hydra/launcher=joblib does."
        )
    with _Owner.lock:
        _Owner.thread = threading.get_ident()
        try:
            with _giving_back():
                yield
        finally:
            _Owner.thread = None


@contextmanager
def _giving_back() -> Iterator[None]:
    """Seeding torch seeds every GPU, even those that it has yet to start."""
    n_threads, seed = torch.get_num_threads(), torch.initial_seed()
    of_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        with randomness.preserved():
            yield
    finally:
        torch.set_num_threads(n_threads)
        if of_gpus:
            torch.cuda.set_rng_state_all(of_gpus)
        else:
            torch.cuda.manual_seed_all(seed)


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_Owner.free)
