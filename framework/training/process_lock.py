"""Lets one run at a time have the process: its random generators, torch's settings and output."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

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
    """Waits for the runs of other threads. A run inside a run gives back the generators."""
    if _Owner.thread == threading.get_ident():
        with randomness.preserved():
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
            yield
        finally:
            _Owner.thread = None


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_Owner.free)
