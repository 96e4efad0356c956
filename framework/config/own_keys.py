"""A user's own top-level keys, which exist only for others to refer to, as in `${task.gravity}`."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from framework.config.schema import Config

_OURS = {field.name for field in dataclasses.fields(Config)} | {"exp", "hydra"}


def own_keys(values: dict[str, Any]) -> list[str]:
    """Lists the top-level keys that a run does not read itself."""
    return [key for key in values if str(key).isidentifier() and key not in _OURS]


def is_referred_to(key: str, values: Any) -> bool:
    """Whether a reference in `values` leads to the dotted `key`, into it, or to what holds it."""
    return any(
        f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in _names(values)
    )


def _names(value: Any) -> Iterator[str]:
    """Yields every dotted name inside a `${...}`, as a resolver's argument may be a key too."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names(item)
    elif isinstance(value, str):
        for inside in re.findall(r"(?<!\\)\$\{((?:[^{}]|\{[^{}]*\})*)", value):
            yield from (name.strip(".") for name in re.findall(r"[\w.]+", inside))
