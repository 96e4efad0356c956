"""The form in which a checkpoint holds an environment's objects: one `Node` for each.

An object that can change is a node. It is named by the first path that leads to it, such as
`Maze.game.enemies[2]`. The values inside a node are JSON:

- `None`, a number or text stands for itself;
- `["@", path]` refers to another node;
- `[type, ...]` is a value that cannot change, such as `["tuple", "builtins:tuple", [1, 2]]`.
"""

import base64
import datetime
import json
import operator
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath
from typing import Any, NamedTuple

import numpy as np
import torch

#: Types that cannot change, each with a function to JSON and one back.
IMMUTABLE_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    range: (operator.attrgetter("start", "stop", "step"), lambda parts: range(*parts)),
    datetime.timedelta: (
        operator.attrgetter("days", "seconds", "microseconds"),
        lambda parts: datetime.timedelta(*parts),
    ),
    **{kind: (str, kind) for kind in (complex, Decimal, Fraction, PosixPath)},
    **{k: (str, k.fromisoformat) for k in (datetime.datetime, datetime.date, datetime.time)},
}
#: The kinds of node that only their environment can open or close.
RESOURCE_KINDS = ("unread", "file")
#: What checkpoints give as the class of a `Variable`. It is only compared, and never imported.
_STORED_VARIABLE_CLASS = "framework.envs.reach:Variable"


class Node(NamedTuple):
    """One object of an environment.

    Attributes:
        kind: How it was read, such as "list", "array", "generator" or "object". A "sealed" object
            can be compared but not restored, and an "unread" one can be neither.
        cls: Its class, as `module:name`.
        content: The items of a container, the state of a generator or the digest of an array.
        attributes: Its attributes' values, by name.
    """

    kind: str
    cls: str
    content: Any
    attributes: dict[str, Any]

    @staticmethod
    def from_json(text: str) -> "Node":
        return Node(*json.loads(text))

    @staticmethod
    def unread(cls: str) -> "Node":
        return Node("unread", cls, None, {})


class Variable(NamedTuple):
    """An attribute of a class, or a global of a module."""

    owner: Any
    name: str


def references(node: Node) -> Iterator[str]:
    """The paths of the nodes that this one holds."""
    items = node.content.get("items", ()) if isinstance(node.content, dict) else ()
    if node.kind == "dict":
        items = [part for pair in items for part in pair]
    return paths_in(*items, *node.attributes.values())


def paths_in(*values: Any) -> Iterator[str]:
    """The paths of the nodes that these values refer to."""
    for value in values:
        if isinstance(value, list) and value[0] == "@":
            yield value[1]
        elif isinstance(value, list) and value[0] == "tuple":
            yield from paths_in(*value[2])


def is_resource(node: Node) -> bool:
    """Whether a node is a file, a connection, an object of another language or the like."""
    return node.kind in RESOURCE_KINDS or (node.kind, node.content, node.attributes) == (
        "sealed",
        None,
        {},
    )


def name_of(code: Any) -> str:
    """The name of a class or function, as `module:name`."""
    if code is Variable:
        return _STORED_VARIABLE_CLASS
    return f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '')}"


def bytes_of(value: Any) -> Any:
    """The memory of an array, tensor or bytearray, which is copied only if it has to be."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
