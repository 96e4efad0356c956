"""Makes an environment's objects equal to the nodes that were read in another process."""

import array
import base64
import enum
import inspect
import json
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import reduce
from itertools import count
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from framework.envs.restore.nodes import (
    IMMUTABLE_TYPES,
    RESOURCE_KINDS,
    Node,
    is_resource,
    name_of,
    paths_in,
    references,
)
from framework.envs.restore.object_graph import ObjectGraph
from framework.envs.restore.user_code import holds_resources
from framework.state import generators, sets

_FROM_JSON = {kind.__name__: make for kind, (_, make) in IMMUTABLE_TYPES.items()}
_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict, Counter, set, SimpleNamespace)
_FACTORIES = {name_of(kind): kind for kind in (int, float, list, dict, set)}
_BASES: dict[str, Any] = {
    "list": list,
    "deque": deque,
    "dict": dict,
    "set": set | frozenset,
    "object": object,
}
_ARRAYS = {name_of(kind) for kind in (np.ndarray, torch.Tensor, bytearray, array.array)}
_TENSOR_TYPES = {str(kind): kind for kind in vars(torch).values() if type(kind) is torch.dtype}


class GraphWriter:
    """Writes saved `nodes` to the `live` objects, and skips whatever it cannot write.

    To learn what still differs, read the objects again and compare them.

    An object that the other process kept from its first reset on is changed in place, as code that
    we cannot see may point to it. Any other is made anew, as it may belong to a cache of levels.

    The nodes are not trusted: they choose no code to run and no module to import.
    """

    def __init__(
        self, live: ObjectGraph, nodes: dict[str, Node], record: dict[str, Any], differing: set[str]
    ) -> None:
        self._live, self._nodes, self._record = live, nodes, record
        self._objects = {
            path: live.objects[path]
            for path, node in nodes.items()
            if path in live.nodes and _can_stand_for(live.nodes[path], node)
        }
        self._changed = differing | (nodes.keys() - self._objects.keys())
        self._remade = self._choose_remade()
        self._made: dict[str, Any] = {}

    def apply(self) -> None:
        waiting = self._owners_without_resources()
        for path in reversed(self._nodes):  # keys and members are whole before they are hashed
            node, now = self._nodes[path], self._live.nodes.get(path)
            is_writable = path in self._remade or (now is not None and now[:2] == node[:2])
            is_stale = path in self._changed or self._remade.intersection(references(node))
            if not (is_writable and is_stale) or _owner(path, node) in waiting:
                continue
            with suppress(Exception):
                self._fill(self._get(path), node, path)
            ours = {} if path in self._remade or now is None else now.attributes
            for name, value in node.attributes.items():
                with suppress(Exception):
                    if not any(
                        self._live.nodes[p].kind in RESOURCE_KINDS for p in paths_in(ours.get(name))
                    ):
                        self._assign(path, name, self._decode(value))
            for name in ours.keys() & self._record["deleted"].get(path, ()):
                with suppress(KeyError, AttributeError):
                    object.__delattr__(self._get(path), name)

    def _owners_without_resources(self) -> set[str]:
        """Find the objects that had opened a file or the like when saved, and here have not.

        They are left alone, since their saved attributes would claim that it is open.
        """
        lacking, owners = set[str](), set[str]()
        for path, node in reversed(self._nodes.items()):
            lacks_part = not lacking.isdisjoint(references(node))
            if path not in self._objects:
                if is_resource(node) or lacks_part:
                    lacking.add(path)
            elif lacks_part and node.kind in ("object", "variable"):
                owners.add(_owner(path, node))
            elif lacks_part and not any(references(self._live.nodes[path])):
                lacking.add(path)
        return owners

    def _choose_remade(self) -> set[str]:
        """Choose the objects that are made anew. Whatever holds one of them changes in turn."""
        kept, new, pending = set(self._record["kept"]), set[str](), list(self._changed)
        holders = defaultdict(list)
        for path, node in self._nodes.items():
            for part in references(node):
                holders[part].append(path)
        while pending:
            node = self._nodes[path := pending.pop()]
            can_change = node.kind not in ("view", "count") and node.cls != name_of(frozenset)
            is_lasting = node.kind == "generator" or (path in kept and can_change)
            stays = is_lasting and path in self._objects
            if path not in new and not stays and self._can_make(path, node):
                new.add(path)
                pending += holders[path]
        while broken := {path for path in new if not self._has_all_parts(path, new)}:
            new -= broken
        return new

    def _has_all_parts(self, path: str, new: set[str]) -> bool:
        return all(part in new or part in self._objects for part in references(self._nodes[path]))

    def _can_make(self, path: str, node: Node) -> bool:
        if node.kind == "array":
            return path in self._record["arrays"] and node.cls in _ARRAYS
        if node.kind in ("view", "objects"):
            return node.cls in _ARRAYS
        if node.kind not in _BASES:
            return node.kind in ("generator", "count")
        if node.kind == "dict" and node.content["factory"] not in (None, *_FACTORIES):
            return False
        cls = _find_class(node.cls)
        if cls is None or not issubclass(cls, _BASES[node.kind]):
            return False
        if cls in _CONTAINERS or cls is frozenset:
            return True
        is_own = self._live.user_code.includes(cls) or gym.Space in cls.__mro__
        return is_own and not (hasattr(cls, "__del__") or any(map(holds_resources, cls.__mro__)))

    def _get(self, path: str) -> Any:
        """The object that stands at `path` in the end: the live one, or one that is made here."""
        if path in self._remade and path not in self._made:
            self._made[path] = self._make(path, self._nodes[path])
        return self._made[path] if path in self._remade else self._objects[path]

    def _make(self, path: str, node: Node) -> Any:
        """Make an array, generator or frozenset with its content, and anything else empty."""
        content = node.content
        match node.kind:
            case "generator":
                return generators.from_state(content)
            case "array":
                return self._array(path, content)
            case "count":
                return count(*map(int, content))
            case "view" if "device" in content:
                layout = content["shape"], content["strides"], content["offset"]
                return torch.as_strided(self._decode(node.attributes["base"]), *layout)
            case "view":
                memory = np.ndarray.ravel(self._decode(node.attributes["base"]), "K").view(np.uint8)
                place = content["offset"], content["strides"]
                return np.ndarray(content["shape"], _dtype(content["dtype"]), memory, *place)
            case "objects":
                return np.empty(len(content["items"]), object).reshape(content["shape"])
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
            dtype, device = _TENSOR_TYPES[content["dtype"]], content["device"]
            if device.partition(":")[0] not in ("cpu", "cuda", "mps"):  # others load a backend
                raise ValueError(device)
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            tensor = flat.reshape(content["shape"]).to(device, copy=True)
            return tensor.requires_grad_(content["requires_grad"])
        if "dtype" in content:
            return np.frombuffer(data, _dtype(content["dtype"])).reshape(content["shape"]).copy()
        return array.array(content["typecode"], data) if "typecode" in content else data

    def _fill(self, target: Any, node: Node, path: str) -> None:
        content = node.content
        if node.kind == "generator":
            generators.set_state(target, content)
        elif node.kind == "file" and content["size"] == self._live.nodes[path].content["size"]:
            target.seek(content["position"])
        elif node.kind == "array" and path not in self._remade:
            _copy(self._array(path, content), target)
        elif node.kind in (
            "list",
            "deque",
            "dict",
            "set",
            "objects",
        ) and not self._would_drop_resources(path):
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

    def _would_drop_resources(self, path: str) -> bool:
        """Whether filling a container would drop something that only its environment can make."""
        if path in self._remade:
            return False
        dropped = set(references(self._live.nodes[path])) - set(references(self._nodes[path]))
        return any(self._live.nodes[part].kind in ("sealed", *RESOURCE_KINDS) for part in dropped)

    def _assign(self, path: str, name: str, value: Any) -> None:
        target, kind = self._get(path), self._nodes[path].kind
        if kind == "variable":
            setattr(target.owner, target.name, value)
        elif kind == "cell":
            target.cell_contents = value
        elif isinstance(target, torch.Tensor) and name == "grad":
            target.grad = value
        elif kind in _BASES or (kind, name) == ("array", "_mask"):
            if inspect.ismemberdescriptor(slot := getattr(type(target), name, None)):
                slot.__set__(target, value)
            else:
                vars(target)[name] = value

    def _decode(self, value: Any) -> Any:
        match value:
            case ["@", path]:
                return self._get(path)
            case ["scalar", dtype, data]:
                return np.frombuffer(bytes.fromhex(data), _dtype(dtype))[0]
            case ["enum", name, member]:
                return _enum_member(_find_class(name, enum.Enum), self._decode(member))
            case ["tuple", name, items]:
                cls = _find_class(name, tuple)
                if cls is not tuple and (not hasattr(cls, "_fields") or hasattr(cls, "__del__")):
                    raise TypeError(name)
                return tuple.__new__(cls, map(self._decode, items))
            case [kind, arguments]:
                return _FROM_JSON[kind](arguments)
        return value


def _owner(path: str, node: Node) -> str:
    """The variables of a class or module are nodes of their own, but belong together."""
    return path.partition("::")[0] + "::" if node.kind == "variable" else path


def _copy(source: Any, target: Any) -> None:
    if isinstance(target, torch.Tensor):
        target.detach().copy_(source.detach())
        if target.is_leaf:
            target.requires_grad_(source.requires_grad)
    elif isinstance(target, np.ndarray):
        np.asarray(target)[...] = source  # past a subclass's own rules, such as a mask
    else:
        target[:] = source


def _enum_member(cls: Any, value: Any) -> Any:
    members = cls.__members__.values()
    if issubclass(cls, enum.Flag):
        none = (first := next(iter(members))) ^ first
        return reduce(operator.or_, (m for m in members if m.value & value == m.value), none)
    (member,) = {member for member in members if member.value == value}
    return member


def _can_stand_for(live: Node, saved: Node) -> bool:
    """Whether a live object has the class and layout to take a saved one's content."""
    if "unread" in (live.kind, saved.kind):
        return live.cls == saved.cls
    if (live.kind, live.cls) != (saved.kind, saved.cls):
        return False
    if live.kind == "generator":
        return generators.algorithm_of(live.content) == generators.algorithm_of(saved.content)
    if live.kind in ("array", "objects", "deque"):
        layout = "shape", "dtype", "device", "maxlen", "typecode"
        ours, theirs = ([node.content.get(key) for key in layout] for node in (live, saved))
        return json.dumps(ours) == json.dumps(theirs)
    return True


def _find_class(name: str, base: type = object) -> Any:
    """Find a class among those that are loaded. Nothing is imported."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = inspect.getattr_static(found, part, None)
    if issubclass(type(found), type) and issubclass(found, base) and name_of(found) == name:
        return found
    # It may have been made inside a function.
    subclasses: list[type] = type.__subclasses__(base)
    return next((cls for cls in subclasses if name_of(cls) == name), None)


def _dtype(description: Any) -> Any:
    """Read a dtype, but none that would take a checkpoint's bytes for pointers."""
    fields: Any = description if isinstance(description, str) else [tuple(f) for f in description]
    dtype = np.lib.format.descr_to_dtype(fields)
    if dtype.hasobject:
        raise TypeError(dtype)
    return dtype
