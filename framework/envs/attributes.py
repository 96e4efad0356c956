"""Records the attributes of an environment and its wrappers, puts them back, and compares them.

Replay shows only that the rows so far are the same. This covers what has not shown yet.
"""

import base64
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from framework import generators
from framework.envs.reach import MAX_BYTES, Node, Reach, bytes_of
from framework.envs.rebuild import Rebuild, paths_in, references

Record = dict[str, Any]

_SMALL_BYTES = 2**16  # a larger array is stored only once it has changed, and else compared
_HANDLES = "pid|port|fd|fileno|handle|client|ptr|address|socket|url|path|dir|folder|file|uuid"
_TIMES = "t|dt|time|timer|timing|timestamp|clock|wall|elapsed|duration|seconds|ms|ns|latency|fps"
_OF_THE_PROCESS = f"{_HANDLES}|{_TIMES}|id|uid"
_CLOCKS = time.time, time.perf_counter, time.monotonic


class Attributes:
    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._made_at = [clock() for clock in _CLOCKS]
        # Each node after the first reset: its object's id, its text's hash, its attributes' names.
        self._first: dict[str, tuple[int, int, tuple[str, ...]]] = {}
        self._first_handles: dict[str, str] = {}
        self._left: set[str] = set()  # attributes that are this process's own

    def read_generators(self) -> dict[str, Any]:
        """Before the first reset, when a seed decides all else."""
        live = Reach(self._layers)
        own = {path: node for path, node in live.nodes.items() if path not in live.shared}
        return {path: node.content for path, node in own.items() if node.kind == "generator"}

    def put_back_generators(self, saved: dict[str, Any]) -> None:
        live = Reach(self._layers)
        for path in saved.keys() & live.nodes.keys():
            with suppress(Exception):  # the code has changed, which the replay will show
                generators.set_state(live.objects[path], saved[path])

    def note_first_reset(self) -> None:
        live = Reach(self._layers)
        for path, node in live.nodes.items():
            text = live.texts[path]
            self._first[path] = id(live.objects[path]), hash(text), tuple(node.attributes)
            for where, value in _slots(path, node):
                values = list(_leaves(value))
                is_named = _is_named(where.rpartition(".")[2], _HANDLES)
                if values and (is_named or any(map(_is_handle, values))):
                    self._first_handles[where] = json.dumps(value)

    def record(self) -> Record:
        live = Reach(self._layers)
        nodes, arrays, kept, deleted = {}, {}, [], {}
        for path, node in live.nodes.items():
            identity, digest, names = self._first.get(path, (None, None, ()))
            is_unchanged = digest == hash(live.texts[path])
            nodes[path], limit = live.texts[path], _SMALL_BYTES if is_unchanged else MAX_BYTES
            if path in live.shared and is_unchanged and node.kind != "generator":
                nodes[path] = json.dumps(Node("unread", node.cls, None, {}))  # part of the code
            elif node.kind == "array" and node.content["bytes"] <= limit:
                arrays[path] = base64.b64encode(bytes_of(live.objects[path])).decode()
            if identity == id(live.objects[path]):
                kept.append(path)
            if gone := [name for name in names if name not in node.attributes]:
                deleted[path] = gone
        parts = {"nodes": nodes, "arrays": arrays, "kept": kept, "deleted": deleted}
        return parts | {"handles": self._first_handles}

    def put_back(self, record: Record) -> None:
        # A handle is what looked like one after the first reset, and was another in each process.
        ours, theirs = self._first_handles, record["handles"]
        self._left |= {where for where in ours if theirs.get(where, ours[where]) != ours[where]}
        live, nodes = Reach(self._layers), _parse(record)
        differences = list(self._compare(live, nodes, record))
        differing = {path for path, _ in differences} | {
            path for path, node in nodes.items() if _has_other_order(live.nodes.get(path), node)
        }

        def is_left(path: str, name: str) -> bool:
            value = live.nodes[path].attributes.get(name)
            is_held = any(live.nodes[part].kind == "unread" for part in paths_in(value))
            return is_held or self._is_left(f"{path}.{name}", value)

        Rebuild(live, nodes, record, differing).apply(is_left)

    def differences(self, record: Record, plain_only: bool = False) -> list[str]:
        """The attributes that are not as recorded.

        With `plain_only`, one that holds an object that cannot be read may have come or gone.
        """
        live, nodes = Reach(self._layers), _parse(record)
        found = self._compare(live, nodes, record, plain_only)
        return [where.rstrip(".") for _, where in found]

    def unexplained(self, record: Record) -> list[str]:
        """What a replay from recorded attributes did not repeat, other than clocks and handles."""
        live, nodes, found = Reach(self._layers), _parse(record), []
        for path, where in list(self._compare(live, nodes, record)):
            if self._is_of_the_process(where, path, live.nodes[path], nodes[path]):
                self._left.add(where)
            elif path not in live.shared:  # which other environments have changed meanwhile
                found.append(where.rstrip("."))
        return found

    def _is_of_the_process(self, where: str, path: str, now: Node, saved: Node) -> bool:
        """Judged by the attribute's name, by the keys of a dict that differ, or by the values."""
        ours, theirs = (dict(_slots(path, node)).get(where) for node in (now, saved))
        known = set(_leaves(theirs))
        values = [value for value in _leaves(ours) if value not in known]
        if values and all(_is_handle(value) or self._is_clock(value) for value in values):
            return True
        if where == path and now.kind == saved.kind == "dict":
            pairs = set(map(json.dumps, saved.content["items"]))
            keys = [pair[0] for pair in now.content["items"] if json.dumps(pair) not in pairs]
            if keys and all(_is_named(str(key), _OF_THE_PROCESS) for key in keys):
                return True
        return _is_named(where.partition(".")[2], _OF_THE_PROCESS)

    def _compare(
        self, live: Reach, nodes: dict[str, Node], record: Record, plain_only: bool = False
    ) -> Iterator[tuple[str, str]]:
        """The path of each node that differs, and that of its attribute, if it is one that does."""

        def is_unread(side: dict[str, Node], paths: Iterator[str]) -> bool:
            held = [side[path] for path in paths]
            return any(n.kind == "unread" or (plain_only and _is_foreign(n)) for n in held)

        for path, saved in nodes.items():
            if live.texts.get(path, record["nodes"][path]) == record["nodes"][path]:
                continue  # for a node that is missing, the one that held it differs
            now = Node(*json.loads(live.texts[path]))
            if "unread" in (now.kind, saved.kind):
                continue
            if (now.kind, now.cls) != (saved.kind, saved.cls):
                yield path, path
                continue
            if _content(now, saved) != _content(saved, saved):
                holders = (live.nodes, references(now)), (nodes, references(saved))
                is_excused = now.kind != "sealed" and any(is_unread(*pair) for pair in holders)
                if not is_excused and path not in self._left:
                    yield path, path
            for name in (*saved.attributes, *record["deleted"].get(path, ())):
                ours, theirs = (node.attributes.get(name, ["absent"]) for node in (now, saved))
                if json.dumps(ours) == json.dumps(theirs) or self._is_left(f"{path}.{name}", ours):
                    continue
                if not (
                    is_unread(live.nodes, paths_in(ours)) or is_unread(nodes, paths_in(theirs))
                ):
                    yield path, f"{path}.{name}"

    def _is_left(self, where: str, value: Any) -> bool:
        return where in self._left or self._is_clock(value)

    def _is_clock(self, value: Any) -> bool:
        """Whether this is a time since the environment was made, in seconds or nanoseconds."""
        if type(value) not in (int, float):
            return False
        scale = 1 if isinstance(value, float) else 1e9
        readings = zip(self._made_at, _CLOCKS, strict=True)
        return any(since * scale <= value <= clock() * scale for since, clock in readings)


def _parse(record: Record) -> dict[str, Node]:
    return {path: Node(*json.loads(text)) for path, text in record["nodes"].items()}


def _content(node: Node, saved: Node) -> str:
    """A set's order counts once it has shrunk, unless hashes of text or addresses decide it."""
    if node.kind != "set":
        return json.dumps(node.content)
    items = node.content["items"]
    is_ordered = saved.content["shrunk"] and all(map(_is_numeric, items))
    texts = list(map(json.dumps, items))
    return repr(texts if is_ordered else sorted(texts))


def _is_numeric(value: Any) -> bool:
    match value:
        case ["tuple", _, items]:
            return all(map(_is_numeric, items))
        case ["scalar", dtype, _]:
            return dtype[1] in "biuf"
    return isinstance(value, int | float)


def _has_other_order(live: Node | None, saved: Node) -> bool:
    return live is not None and live.kind == saved.kind == "set" and live.content != saved.content


def _is_foreign(node: Node) -> bool:
    """Whether it is, or wraps, an object of another language."""
    return (node.kind == "sealed" and not node.attributes) or "this" in node.attributes


def _slots(path: str, node: Node) -> Iterator[tuple[str, Any]]:
    """The items of a node, as one tuple, and each of its attributes."""
    if isinstance(node.content, dict) and "items" in node.content:
        items = node.content["items"]
        items = [part for pair in items for part in pair] if node.kind == "dict" else items
        yield path, ["tuple", "", items]
    yield from ((f"{path}.{name}", value) for name, value in node.attributes.items())


def _leaves(*values: Any) -> Iterator[Any]:
    """The numbers and text in some values."""
    for value in values:
        match value:
            case ["tuple", _, items]:
                yield from _leaves(*items)
            case ["PosixPath" | "datetime", text] | (int(text) | float(text) | str(text)):
                yield text


def _is_named(name: str, words: str) -> bool:
    """Whether a name has one of these words, as `serverPort` has `port`."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(re.search(f"(?<![a-z])({words})s?(?![a-z])", name))


def _is_handle(value: Any) -> bool:
    """Whether it is this process's id, may be an address in memory, or names a file."""
    if isinstance(value, str):
        return "/" in value and os.path.lexists(value)
    return type(value) is int and (value == os.getpid() or 2**44 < value < 2**48)
