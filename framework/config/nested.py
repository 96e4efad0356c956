"""Changes a config that is still nested dicts and lists, by dotted key.

`OmegaConf.update` would let `seed.x=5` turn a number into a mapping, and would add the key '1'
beside the key 1.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.config import sheeprl
from framework.errors import ConfigError


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets `key` to `value`. A mapping is merged into the one that is there."""
    with _refusing_missing(key):
        node, slot = _parent_and_slot(values, key)
        node[slot] = merge(node.get(slot), value) if isinstance(node, dict) else value


def remove(values: dict[str, Any], key: str) -> None:
    with _refusing_missing(key):
        node, slot = _parent_and_slot(values, key)
        del node[slot]


def path_to(values: dict[str, Any], key: str) -> list[Any]:
    """Returns the keys and indices that lead to a value, which must exist."""
    path, node = [], values
    with _refusing_missing(key):
        for name in key.split("."):
            path.append(_slot(node, name))
            node = node[path[-1]]
    return path


def copy_key(source: dict[str, Any], values: dict[str, Any], key: str) -> None:
    """Makes `values` agree with `source` at `key`. A list on the way there is copied whole."""
    name, _, rest = key.partition(".")
    slot = _slot(source, name)
    if slot not in source:
        values.pop(_slot(values, name), None)
    elif rest and isinstance(source[slot], dict) and isinstance(values.get(slot), dict):
        copy_key(source[slot], values[slot], rest)
    else:
        values[slot] = copy.deepcopy(source[slot])


def merge(base: Any, over: Any) -> Any:
    """Returns `base` with the values of `over`. Mappings are merged, and lists replaced."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return copy.deepcopy(over)
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def keep_known(values: Any, known: Any) -> Any:
    """Returns `values` without the keys that `known` lacks."""
    if not (isinstance(values, dict) and isinstance(known, dict)):
        return values
    return {key: keep_known(value, known[key]) for key, value in values.items() if key in known}


def _parent_and_slot(node: Any, key: str) -> tuple[Any, Any]:
    """Returns the dict or list that `key` ends in, and its slot there."""
    *path, last = key.split(".")
    for name in path:
        slot = _slot(node, name)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    return node, _slot(node, last)


def _slot(node: Any, name: str) -> Any:
    """Returns the index or key that one part of a dotted key names. Keys can be numbers too."""
    if isinstance(node, list):
        return int(name)
    return next((key for key in node if str(key) == name), name)


@contextmanager
def _refusing_missing(key: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        message = sheeprl.explain_keys({key: None}) or f"The config has no key '{key}'."
        raise ConfigError(message) from None


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a config's values under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat
