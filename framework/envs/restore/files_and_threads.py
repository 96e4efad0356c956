"""Inspects an environment's open files, and the threads that work beside it."""

import dis
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def read_position(file: Any) -> dict[str, int] | None:
    """How far a file has been read, unless it is also written to or has no positions."""
    if file.writable() or not file.seekable():
        return None
    size = os.fstat(file.fileno()).st_size
    try:
        return {"size": size, "position": file.tell()}
    except OSError:  # text that is read with `next` tells only how far it has read ahead
        return {"size": size, "ahead": file.buffer.tell()}


def is_used_by_a_thread(value: Any) -> bool:
    """Whether another thread holds `value` in a variable, or in an attribute of one."""
    held = [local for frame in _frames_of_other_threads() for local in frame.f_locals.values()]
    held += [part for owner in held for part in getattr(owner, "__dict__", {}).values()]
    return any(part is value for part in held)


def assigned_by_threads(owner: Any) -> set[str]:
    """The attributes that are assigned by code which another thread is running on `owner`."""
    frames = (
        f for f in _frames_of_other_threads() if any(held is owner for held in f.f_locals.values())
    )
    steps = (step for frame in frames for step in dis.get_instructions(frame.f_code))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _frames_of_other_threads() -> Iterator[FrameType]:
    for thread, frame in sys._current_frames().items():
        if thread != threading.get_ident():
            yield from (caller for caller, _ in traceback.walk_stack(frame))
