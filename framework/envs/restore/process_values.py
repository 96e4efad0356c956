"""Tells a value that belongs to its process, such as a time or a handle, from an environment's own.

A resume must neither restore such a value nor report that it differs. Values are in the form that
`nodes` describes, and `where` is a value's path.
"""

import datetime
import dis
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from types import FunctionType
from typing import Any

import numpy as np

from framework.envs.restore.object_graph import ObjectGraph

CLOCKS = time.time, time.perf_counter, time.monotonic
_TIME_SOURCES = *CLOCKS, time, datetime, datetime.datetime
_DAY = 86_400
_HANDLES = "pid|port|fd|fileno|handle|client|ptr|address|socket|host|url|session|token"
_TIMES = "dt|time|timer|timing|clock|wall|elapsed|duration|deadline|second|sec|ms|ns|latency|fps"
_UNIQUE_TEXT = r"(?=\d*[a-f])[0-9a-f]{8}|[0-9a-f]{8}-|\d\d:\d\d:\d\d"
_GENERATOR_MAKERS = ("default_rng", "RandomState", "Random")


def leaves(value: Any) -> list[Any]:
    """The numbers and text in a value, or in the content of a node."""
    match value:
        case {"items": items} if "factory" in value:
            return [leaf for pair in items for part in pair for leaf in leaves(part)]
        case {"items": items} | ["tuple", _, items]:
            return [leaf for item in items for leaf in leaves(item)]
        case ["datetime", text]:
            return [datetime.datetime.fromisoformat(text)]
        case ["timedelta", parts]:
            return [datetime.timedelta(*parts).total_seconds()]
        case ["scalar", dtype, data] if dtype[1] in "biufU":
            return [np.frombuffer(bytes.fromhex(data), dtype)[0].item()]
        case ["PosixPath" | "bytes", leaf] | (int(leaf) | float(leaf) | str(leaf)):
            return [leaf]
    return []


def belongs_to_process(live: ObjectGraph, where: str, value: Any) -> bool:
    """Whether a number or text that differs between two processes may belong to its process.

    That is so for a path, a unique name, a process id, an address or a time. The attribute's name
    is never enough by itself.
    """
    if isinstance(value, str):
        return bool(re.search(_UNIQUE_TEXT, value)) or ("/" in value and os.path.lexists(value))
    if isinstance(value, datetime.datetime):
        value = value.timestamp()
    if value == os.getpid() or (type(value) is int and 2**44 < value < 2**48):
        return True
    if any(abs(value / scale - time.time()) < _DAY for scale in (1, 1e3, 1e9)):
        return True
    if isinstance(value, float) and _name(where) in _assigned_from_clocks(
        tuple(live.user_code.functions)
    ):
        return True
    is_precise = isinstance(value, float) or _name_has_word(where, "ms|ns")
    return is_precise and _name_has_word(where, _TIMES) and _reads_a_clock(live, where)


def may_be_handle(where: str, value: Any) -> bool:
    """Whether a value has the type and the name of a port, a process id or the like."""
    return type(value) in (int, str) and _name_has_word(_name(where), _HANDLES)


def is_clock_reading(value: Any, since: list[float]) -> bool:
    """Whether one of the `CLOCKS` has shown `value` after `since`, in seconds or nanoseconds."""
    if type(value) not in (int, float):
        return False
    scale = 1 if isinstance(value, float) else 1e9
    readings = zip(since, CLOCKS, strict=True)
    return any(then * scale <= value <= clock() * scale for then, clock in readings)


def assigned_together_with(live: ObjectGraph, name: str) -> set[str]:
    """The attributes that the user's code assigns along with this one, with no branch between."""
    found = set[str]()
    for function in (f for f in live.user_code.functions if f.__name__ != "__init__"):
        for _, steps in groupby(dis.get_instructions(function), _is_branch):
            if name in (names := _assigned(steps)):
                found |= names
    return found


def makes_unseeded_generators(live: ObjectGraph) -> bool:
    """Whether the user's code makes a generator with no seed, and keeps it in no attribute."""
    return any(
        any(_unseeded_generators(function.__code__)) for function in live.user_code.functions
    )


def _unseeded_generators(code: Any) -> Iterator[bool]:
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("PRECALL", "PUSH_NULL")]
    for maker, call, use in zip(steps, steps[1:], steps[2:], strict=False):
        if maker.argval in _GENERATOR_MAKERS and (call.opname, call.arg) == ("CALL", 0):
            yield use.opname.startswith(("LOAD_METHOD", "LOAD_ATTR", "STORE_FAST", "STORE_DEREF"))


@lru_cache(maxsize=4)
def _assigned_from_clocks(functions: tuple[FunctionType, ...]) -> set[str]:
    """The attributes that are assigned on a line that reads a clock."""
    found = set[str]()
    for function in functions:
        lines = groupby(
            dis.get_instructions(function), lambda s: s.positions and s.positions.lineno
        )
        for steps in (list(line) for _, line in lines):
            used = (function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL")
            if any(map(_is_time_source, used)):
                found |= _assigned(steps)
    return found


def _assigned(steps: Iterable[dis.Instruction]) -> set[str]:
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _is_branch(step: dis.Instruction) -> bool:
    return step.is_jump_target or "JUMP" in step.opname


def _is_time_source(value: Any) -> bool:
    return any(value is source for source in _TIME_SOURCES)


def _name(where: str) -> str:
    return where.rpartition(".")[2]


def _reads_a_clock(live: ObjectGraph, where: str) -> bool:
    """Whether the user's code, or the module of the layer that holds `where`, imports one."""
    module = sys.modules.get(type(live.objects.get(where.partition(".")[0])).__module__)
    named = *live.objects.values(), *getattr(module, "__dict__", {}).values()
    return any(map(_is_time_source, named))


def _name_has_word(where: str, words: str) -> bool:
    """Whether a name has one of these words, as `serverPort` has `port`. A class's is not read."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", re.sub(r"^[\w']+(\.|::)", "", where)).lower()
    return bool(re.search(f"(?<![a-z])({words})s?(?![a-z])", name))
