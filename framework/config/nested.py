"""Changes a config that is still nested dicts and lists, by dotted key."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.errors import ConfigError


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """A mapping is merged into the one that is there."""
    with _naming(key):
        node, slot = _place(values, key)
        node[slot] = merge(node.get(slot), value) if isinstance(node, dict) else value


def remove(values: dict[str, Any], key: str) -> None:
    with _naming(key):
        node, slot = _place(values, key)
        del node[slot]


def path_to(values: dict[str, Any], key: str) -> list[Any]:
    """The keys and indices that lead to a value, which must exist."""
    path, node = [], values
    with _naming(key):
        for name in key.split("."):
            path.append(_slot(node, name))
            node = node[path[-1]]
    return path


def copy_key(source: dict[str, Any], values: dict[str, Any], key: str) -> None:
    """Make `values` agree with `source` at `key`. A list on the way there is copied whole."""
    name, _, rest = key.partition(".")
    slot = _slot(source, name)
    if slot not in source:
        values.pop(_slot(values, name), None)
    elif rest and isinstance(source[slot], dict) and isinstance(values.get(slot), dict):
        copy_key(source[slot], values[slot], rest)
    else:
        values[slot] = copy.deepcopy(source[slot])


def merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return copy.deepcopy(over)
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def keep(values: Any, known: Any) -> Any:
    """`values` without the keys that `known` lacks."""
    if not (isinstance(values, dict) and isinstance(known, dict)):
        return values
    return {key: keep(value, known[key]) for key, value in values.items() if key in known}


def _place(node: Any, key: str) -> tuple[Any, Any]:
    """The dict or list that `key` ends in, and its slot there."""
    *path, last = key.split(".")
    for name in path:
        slot = _slot(node, name)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    return node, _slot(node, last)


def _slot(node: Any, name: str) -> Any:
    """The index or key that one part of a dotted key names. Keys can be numbers too."""
    if isinstance(node, list):
        return int(name)
    return next((key for key in node if str(key) == name), name)


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError(f"The config has no key '{key}'.") from None


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config under its dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat
