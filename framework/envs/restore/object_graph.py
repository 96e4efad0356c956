"""Reads all the objects that an environment can reach into nodes, without pickle."""

import array
import enum
import functools
import inspect
import io
import json
import marshal
import queue
import random
import re
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import xxhash

from framework.envs.restore import files_and_threads
from framework.envs.restore.nodes import IMMUTABLE_TYPES, Node, Variable, bytes_of, name_of
from framework.envs.restore.user_code import UserCode, holds_resources, package_of
from framework.state import generators, sets

#: Limits, beyond which values are left unread. A node counts as ten values, and 10 kB as one.
MAX_VALUES, MAX_ITEMS, MAX_PATH, MAX_BYTES = 200_000, 20_000, 500, 2**26
#: A container that holds only numbers, text and tuples may be this long, and counts a tenth.
MAX_FLAT_ITEMS = 250_000
_Description = tuple[str, Any, dict[str, Any]]  # a kind, a content and attributes
_UNREAD: _Description = "unread", None, {}
_ATOMS = frozenset({type(None), bool, int, float, str})
# A stream saves the global generators itself.
_GLOBAL_GENERATORS = (random.random.__self__, np.random.mtrand._rand, torch.default_generator)  # type: ignore[attr-defined]


class ObjectGraph:
    """All that an environment and its wrappers, the `layers`, can reach at this moment.

    Attributes:
        objects: The objects, by path.
        nodes: What was read from each.
        texts: The nodes as JSON, in which form they are stored and compared.
        shared: The paths that classes and modules lead to, which other environments reach too.
        cost: How much work the reading was, in nodes.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.nodes: dict[str, Node] = {}
        self.texts: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self.user_code = UserCode(layers)
        self.cost = 0
        self._paths: dict[int, str] = {}
        self._queue: deque[str] = deque()
        self._layers = {id(layer) for layer in layers}
        names = [type(layer).__name__ for layer in layers]
        for i, layer in enumerate(layers):
            self._reference_to(layer, names[i] + "'" * names[:i].count(names[i]))
        roots, self._queue = self._queue, deque()
        # What environments share comes first, so that its paths are the same for all of them.
        self._budget = MAX_VALUES // 2
        for path, variable in self.user_code.variables.items():
            self._reference_to(variable, path)
        self._read_queue()
        self.shared = set(self.nodes)
        self._budget, self._queue = MAX_VALUES, roots
        self._read_queue()

    def _read_queue(self) -> None:
        # A set has no lasting order to name its members by, so other paths must reach them first.
        sets_to_read = []
        while self._queue:
            path = self._queue.popleft()
            if issubclass(type(self.objects[path]), set | frozenset):
                sets_to_read.append(path)
            else:
                self._read(path)
        for path in sets_to_read:
            self._read(path)
            if self._queue:  # it has members that nothing else reaches
                self._add(path, Node.unread(self.nodes[path].cls))
            while self._queue:
                del self._paths[id(self.objects.pop(self._queue.pop()))]

    def _read(self, path: str) -> None:
        value = self.objects[path]
        self._budget, self.cost = self._budget - 10, self.cost + 1
        cls = name_of(type(value))
        if self._budget > 0 and len(path) < MAX_PATH:
            with suppress(Exception):  # the value's own code failed, or a thread changed it
                kind, content, parts = self._describe(value, path)
                self._budget -= len(parts)
                attributes = {k: self._encode(part, f"{path}.{k}") for k, part in parts.items()}
                self._add(path, Node(kind, cls, content, attributes))
                return
        self._add(path, Node.unread(cls))

    def _add(self, path: str, node: Node) -> None:
        self.texts[path], self.nodes[path] = json.dumps(node), node

    def _encode(self, value: Any, path: str) -> Any:
        """A value as it stands inside a node: itself if it cannot change, else a reference."""
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind in IMMUTABLE_TYPES:
            return [kind.__name__, IMMUTABLE_TYPES[kind][0](value)]
        if isinstance(value, np.generic) and value.dtype.kind in "biufcmMUS":
            return ["scalar", value.dtype.str, value.tobytes().hex()]
        if isinstance(value, enum.Enum):
            return ["enum", name_of(kind), self._encode(value.value, path)]
        is_tuple = kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields"))
        if is_tuple and len(value) <= MAX_ITEMS and len(path) < MAX_PATH:
            return ["tuple", name_of(kind), self._encode_all(value, path)]
        return self._reference_to(value, path)

    def _encode_all(self, items: Any, path: str) -> list[Any]:
        self._budget -= len(items)
        if _ATOMS.issuperset(map(type, items)):
            return list(items)
        return [self._encode(item, f"{path}[{i}]") for i, item in enumerate(items)]

    def _reference_to(self, value: Any, path: str) -> list[str]:
        """Refer to an object by its first path. On first sight, queue it to be read."""
        if id(value) not in self._paths:
            while path in self.objects:
                path += "'"
            self._paths[id(value)], self.objects[path] = path, value
            self._queue.append(path)
        return ["@", self._paths[id(value)]]

    def _describe(self, value: Any, path: str) -> _Description:
        """Read one object. Its attributes are not yet encoded."""
        if any(value is generator for generator in _GLOBAL_GENERATORS):
            return _UNREAD
        if isinstance(value, Variable):
            return "variable", None, {"": vars(value.owner)[value.name]}
        if isinstance(value, CellType):
            return "cell", None, {"": value.cell_contents}
        if isinstance(value, generators.GENERATORS):
            return "generator", generators.get_state(value), {}
        if isinstance(value, np.ndarray | torch.Tensor | bytearray | array.array):
            return self._describe_array(value, path)
        if isinstance(value, list | deque | dict | set | frozenset | tuple):
            if len(value) > MAX_ITEMS:
                return self._describe_long(value, path)
            if not isinstance(value, tuple):
                return *self._describe_container(value, path), _attributes_of(value)
        if type(value) is count and re.fullmatch(r"count\([-\d, ]+\)", repr(value)):
            return "count", list(map(int, re.findall(r"-?\d+", repr(value)))), {}
        if isinstance(value, queue.Queue) and not files_and_threads.is_used_by_a_thread(value):
            return "object", None, {k: vars(value)[k] for k in ("queue", "unfinished_tasks")}
        if isinstance(value, io.TextIOWrapper | io.BufferedReader | io.FileIO):
            return (
                ("file", place, {})
                if (place := files_and_threads.read_position(value))
                else _UNREAD
            )
        if self._is_plain_object(value):
            return "object", None, _attributes_of(value)
        return self._describe_sealed(value)

    def _describe_long(self, value: Any, path: str) -> _Description:
        """Read a long container if its items are flat, and else keep only a digest of it."""
        self.cost += len(value) // 20
        items = list(chain(*zip(*value.items(), strict=True)) if isinstance(value, dict) else value)
        if len(value) <= MAX_FLAT_ITEMS and not isinstance(value, tuple) and _are_flat(items):
            self._budget += len(items) * 9 // 10
            return *self._describe_container(value, path), _attributes_of(value)
        digest = xxhash.xxh3_64()
        with suppress(ValueError):  # from the first object of a class on, only the number is known
            parts = (marshal.dumps(item, 2) for item in items)
            for part in sorted(parts) if isinstance(value, set | frozenset) else parts:
                digest.update(part)
        return "sealed", [len(value), digest.hexdigest()], {}

    def _describe_container(self, value: Any, path: str) -> tuple[str, Any]:
        if isinstance(value, dict):
            self._budget -= 2 * len(value)
            pairs = []
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            for i, (key, item) in enumerate(base.items(value)):
                name = self._encode(key, f"{path}.keys[{i}]")
                label = repr(key) if type(key) in _ATOMS else name
                pairs.append([name, self._encode(item, f"{path}[{label}]")])
            factory = value.default_factory if isinstance(value, defaultdict) else None
            return "dict", {"items": pairs, "factory": factory and name_of(factory)}
        items = self._encode_all(value, path)
        if isinstance(value, list):
            return "list", {"items": items}
        if isinstance(value, deque):
            return "deque", {"items": items, "maxlen": value.maxlen}
        shrunk = isinstance(value, set) and sets.has_shrunk(value)
        return "set", {"items": items, "table": sets.table_size(value), "shrunk": shrunk}

    def _describe_array(self, value: Any, path: str) -> _Description:
        if isinstance(value, np.memmap) or getattr(value, "nbytes", 0) > MAX_BYTES:
            return _UNREAD
        parts = {"_mask": value._mask} if isinstance(value, np.ma.MaskedArray) else {}  # type: ignore[attr-defined]
        if isinstance(value, np.ndarray):
            if value.dtype == object and value.size <= MAX_ITEMS:
                items = self._encode_all(value.ravel().tolist(), path)
                return "objects", {"items": items, "shape": value.shape}, {}
            base: Any = value.base
            layout = {"dtype": np.lib.format.dtype_to_descr(value.dtype), "shape": value.shape}
            if type(value) is type(base) is np.ndarray and base.flags.forc:
                place = {"offset": value.ctypes.data - base.ctypes.data, "strides": value.strides}
                return "view", layout | place, {"base": base}
        elif isinstance(value, torch.Tensor):
            layout = {"dtype": str(value.dtype), "shape": value.shape, "device": str(value.device)}
            if _is_plain_view(value):
                place = {"offset": value.storage_offset(), "strides": value.stride()}
                return "view", layout | place, {"base": value._base}
            layout["requires_grad"] = value.requires_grad
            parts = {"grad": value.grad} if value.requires_grad and value.is_leaf else {}
        else:
            layout = {"typecode": value.typecode} if isinstance(value, array.array) else {}
        data = bytes_of(value)
        self._budget -= len(data) // 10_000
        layout |= {"bytes": len(data), "digest": xxhash.xxh3_64_hexdigest(data)}
        return "array", layout, parts

    def _is_plain_object(self, value: Any) -> bool:
        cls = type(value)
        if id(value) in self._layers:
            return True
        if isinstance(value, type | FunctionType | MethodType | ModuleType | functools.partial):
            return False
        if not (hasattr(value, "__dict__") or hasattr(cls, "__slots__")):
            return False
        if any(holds_resources(base) for base in cls.__mro__):
            return False
        # A library's object with a finalizer holds a window or a connection. Tables cache lazily.
        return self.user_code.includes(cls) or not (
            hasattr(cls, "__del__") or hasattr(cls, "__array__")
        )

    def _describe_sealed(self, value: Any) -> _Description:
        """Describe an object that cannot be made again, such as a function or an iterator.

        The objects that it holds can be restored in place. Its content only serves to compare it.
        """
        if isinstance(value, FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            parts = cells | {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
            return "sealed", name_of(value), parts if self.user_code.includes(value) else {}
        if isinstance(value, MethodType | BuiltinMethodType):
            return "sealed", value.__name__, {"self": value.__self__}
        if isinstance(value, functools.partial):
            return "sealed", None, {"f": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, type):
            return "sealed", name_of(value), {}
        if inspect.isgenerator(value):
            place = value.gi_frame and value.gi_frame.f_lineno
            return "sealed", place, dict(inspect.getgeneratorlocals(value))
        if isinstance(value, Iterator) and package_of(type(value)) in ("builtins", "itertools"):
            # From Python 3.14 on, those of itertools do not tell, and their addresses differ.
            with warnings.catch_warnings(action="ignore"), suppress(TypeError):
                return "sealed", None, {"position": tuple(value.__reduce__()[1:])}
            return "sealed", repr(value), {}
        if package_of(type(value)) in ("jax", "jaxlib"):  # its generators are arrays
            return "sealed", repr(value) if hasattr(value, "shape") else None, {}
        is_unread = isinstance(value, ModuleType | tuple) or holds_resources(type(value))
        return "unread" if is_unread else "sealed", None, {}


def _is_plain_view(tensor: torch.Tensor) -> bool:
    if (base := tensor._base) is None or base.requires_grad or tensor.requires_grad:
        return False
    is_whole = base.is_contiguous() and base.storage_offset() == 0
    return is_whole and type(tensor) is torch.Tensor and tensor.dtype == base.dtype


def _are_flat(items: Any) -> bool:
    others = () if _ATOMS.issuperset(map(type, items)) else items
    return all(
        _are_flat(item) if type(item) is tuple else type(item) in _ATOMS or np.isscalar(item)
        for item in others
    )


def _attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes and slots, without those that its class lists in `not_saved`."""
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(slot):
                with suppress(AttributeError):  # not set
                    found[name] = slot.__get__(value)
    left_out = getattr(type(value), "not_saved", ())
    if isinstance(value, gym.Env):
        left_out = (*left_out, "spec", "_cached_spec", "_saved_kwargs")
    if isinstance(value, gym.utils.EzPickle):
        left_out = (*left_out, "_ezpickle_args", "_ezpickle_kwargs")
    return {name: item for name, item in found.items() if name not in left_out}
