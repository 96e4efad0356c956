"""Makes an environment's objects equal to the nodes that were read in another process."""

import base64
import enum
import inspect
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from framework import generators, sets
from framework.envs.reach import VALUES, Node, Reach, name_of

_MAKERS = {kind.__name__: make for kind, (_, make) in VALUES.items()}
_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict, Counter, set, SimpleNamespace)
_FACTORIES = {name_of(kind): kind for kind in (int, float, list, dict, set)}


class Rebuild:
    """Does what it can. Whoever wants to know what is left reads the objects again.

    An object that the other process kept from its first reset on is changed in place, as code that
    we cannot see may point to it. Any other is made anew, as it may belong to a cache of levels.
    """

    def __init__(
        self, live: Reach, nodes: dict[str, Node], record: dict[str, Any], differing: set[str]
    ) -> None:
        self._live, self._nodes, self._record = live, nodes, record
        self._objects = {
            path: live.objects[path]
            for path, node in nodes.items()
            if path in live.nodes and _is_counterpart(live.nodes[path], node)
        }
        self._changed = differing | (nodes.keys() - self._objects.keys())
        self._new = self._choose_new()
        self._made: dict[str, Any] = {}

    def apply(self, is_left: Callable[[str, str], bool]) -> None:
        """`is_left(path, name)` says which attributes must stay as they are."""
        for path in reversed(self._nodes):  # keys and members are whole before they are hashed
            node = self._nodes[path]
            if path in self._changed or self._new.intersection(references(node)):
                with suppress(Exception):
                    self._fill(self._get(path), node, path)
                for name, value in node.attributes.items():
                    with suppress(Exception):
                        if path in self._new or not is_left(path, name):
                            self._assign(path, name, self._decode(value))
                for name in self._record["deleted"].get(path, ()):
                    with suppress(KeyError, AttributeError):
                        object.__delattr__(self._get(path), name)

    def _choose_new(self) -> set[str]:
        kept, new = set(self._record["kept"]), set[str]()
        for path, node in reversed(self._nodes.items()):  # children come before their parents
            is_stale = path in self._changed or new.intersection(references(node))
            can_change = node.kind != "view" and node.cls != name_of(frozenset)
            is_lasting = node.kind == "generator" or (path in kept and can_change)
            stays = is_lasting and path in self._objects
            if is_stale and not stays and self._can_make(path, node):
                new.add(path)
        while broken := {path for path in new if not self._has_parts(path, new)}:
            new -= broken
        return new

    def _has_parts(self, path: str, new: set[str]) -> bool:
        return all(part in new or part in self._objects for part in references(self._nodes[path]))

    def _can_make(self, path: str, node: Node) -> bool:
        if node.kind == "array":
            return path in self._record["arrays"]
        if node.kind in ("generator", "view", "objects"):
            return True
        if node.kind not in ("object", "list", "deque", "dict", "set"):
            return False
        if node.kind == "dict" and node.content["factory"] not in (None, *_FACTORIES):
            return False
        cls = _find_class(node.cls)
        if cls in _CONTAINERS or cls is frozenset:
            return True
        # A checkpoint is not trusted to run code, so only the environment's own classes will do.
        is_own = cls is not None and (self._live.is_users(cls) or "gymnasium.spaces." in node.cls)
        return is_own and not hasattr(cls, "__del__")

    def _get(self, path: str) -> Any:
        if path in self._new and path not in self._made:
            self._made[path] = self._make(path, self._nodes[path])
        return self._made[path] if path in self._new else self._objects[path]

    def _make(self, path: str, node: Node) -> Any:
        """An array, generator or frozenset with its content, and anything else empty."""
        content = node.content
        match node.kind:
            case "generator":
                return generators.from_state(content)
            case "array":
                return self._array(path, content)
            case "view":
                base = self._decode(node.attributes["base"]).ravel("K").view(np.uint8)
                place = content["offset"], content["strides"]
                return np.ndarray(content["shape"], _dtype(content["dtype"]), base, *place)
            case "objects":
                return np.empty(content["shape"], object)
        cls: Any = _find_class(node.cls)
        if issubclass(cls, frozenset):
            return frozenset.__new__(cls, map(self._decode, content["items"]))
        base = next((kind for kind in cls.__mro__ if kind in _CONTAINERS), object)
        made = base.__new__(cls)
        if isinstance(made, deque):
            deque.__init__(made, (), content["maxlen"])
        if isinstance(made, defaultdict):
            made.default_factory = _FACTORIES.get(content["factory"])
        return made

    def _array(self, path: str, content: dict[str, Any]) -> Any:
        data = bytearray(base64.b64decode(self._record["arrays"][path]))
        if "device" in content:
            dtype = getattr(torch, content["dtype"].removeprefix("torch."))
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            return flat.reshape(content["shape"]).to(content["device"], copy=True)
        if "dtype" in content:
            return np.frombuffer(data, _dtype(content["dtype"])).reshape(content["shape"]).copy()
        return data

    def _fill(self, target: Any, node: Node, path: str) -> None:
        content = node.content
        if node.kind == "generator":
            generators.set_state(target, content)
        elif node.kind == "array" and path not in self._new:
            whole = slice(None) if isinstance(target, bytearray) else ...
            with torch.no_grad():
                target[whole] = self._array(path, content)
        elif isinstance(content, dict) and "items" in content and not self._loses_any(path):
            self._fill_container(target, node)

    def _fill_container(self, target: Any, node: Node) -> None:
        if node.kind == "dict":
            pairs = [tuple(map(self._decode, pair)) for pair in node.content["items"]]
            base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
            base.clear(target)
            for key, value in pairs:
                base.__setitem__(target, key, value)
            return
        items = [self._decode(item) for item in node.content["items"]]
        if node.kind == "set":
            sets.refill(target, items, node.content["table"])
        elif node.kind == "objects":
            for index, item in zip(np.ndindex(target.shape), items, strict=True):
                target[index] = item
        else:
            target.clear()
            target.extend(items)

    def _loses_any(self, path: str) -> bool:
        """Whether filling a container would drop something that only its environment can make."""
        if path in self._new:
            return False
        dropped = set(references(self._live.nodes[path])) - set(references(self._nodes[path]))
        return any(self._live.nodes[part].kind in ("sealed", "unread") for part in dropped)

    def _assign(self, path: str, name: str, value: Any) -> None:
        target, kind = self._get(path), self._nodes[path].kind
        if kind == "variable":
            setattr(target.owner, target.name, value)
        elif kind == "cell":
            target.cell_contents = value
        elif kind not in ("sealed", "view"):
            if inspect.ismemberdescriptor(slot := getattr(type(target), name, None)):
                slot.__set__(target, value)
            else:
                vars(target)[name] = value

    def _decode(self, value: Any) -> Any:
        match value:
            case ["@", path]:
                return self._get(path)
            case ["scalar", dtype, data]:
                return np.frombuffer(bytes.fromhex(data), dtype)[0]
            case ["enum", name, member]:
                cls: Any = _find_class(name, enum.Enum)
                return cls(self._decode(member))
            case ["tuple", name, items]:
                cls = _find_class(name, tuple)
                return tuple.__new__(cls, map(self._decode, items))
            case [kind, arguments]:
                return _MAKERS[kind](arguments)
        return value


def references(node: Node) -> Iterator[str]:
    """The paths of the nodes that this one holds."""
    items = node.content.get("items", ()) if isinstance(node.content, dict) else ()
    if node.kind == "dict":
        items = [part for pair in items for part in pair]
    return paths_in(*items, *node.attributes.values())


def paths_in(*values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, list) and value[0] == "@":
            yield value[1]
        elif isinstance(value, list) and value[0] == "tuple":
            yield from paths_in(*value[2])


def _is_counterpart(live: Node, saved: Node) -> bool:
    if "unread" in (live.kind, saved.kind):
        return live.cls == saved.cls
    if (live.kind, live.cls) != (saved.kind, saved.cls):
        return False
    if live.kind == "generator":
        return generators.algorithm_of(live.content) == generators.algorithm_of(saved.content)
    if live.kind in ("array", "objects", "deque"):
        layout = "shape", "dtype", "device", "maxlen"
        ours, theirs = ([node.content.get(key) for key in layout] for node in (live, saved))
        return json.dumps(ours) == json.dumps(theirs)
    return True


def _find_class(name: str, base: type = object) -> Any:
    """Among those that are loaded: nothing is imported."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # It may have been made inside a function.
    subclasses: list[type] = type.__subclasses__(base)
    return next((cls for cls in subclasses if name_of(cls) == name), None)


def _dtype(description: Any) -> Any:
    """A checkpoint's bytes must never be taken for pointers."""
    fields: Any = description if isinstance(description, str) else [tuple(f) for f in description]
    dtype = np.lib.format.descr_to_dtype(fields)
    if dtype.hasobject:
        raise TypeError(dtype)
    return dtype
