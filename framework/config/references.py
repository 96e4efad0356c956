"""Replaces each `${key}` in a config with what it refers to."""

import re
from collections.abc import Collection, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config.hydra_internals import watched_node_class
from framework.config.limits import MAX_TEXT, MAX_VALUES, Size
from framework.errors import ConfigError

# OmegaConf follows a reference anew each time that it meets it, so references to references can
# multiply without end. It sets no limit, so we charge each read of a value to a budget.
_BUDGET = 12 * MAX_VALUES
_COST_OF_A_REFERENCE = 40
_CHARACTERS_PER_COST = MAX_TEXT // MAX_VALUES


def resolve(
    values: dict[str, Any],
    path: Sequence[Any] = (),
    without: Collection[str] = (),
    cache: dict[str, Any] | None = None,
) -> Any:
    """Returns a copy of `values`, or of their part at `path`, with every reference replaced.

    The keys in `without` can be referred to, and are left out. Calls that share a `cache` get the
    same time from `${now:...}`.
    """
    Size("The config").add_all(values)
    spent = 0

    def charge(value: Any) -> None:
        nonlocal spent
        text = value if isinstance(value, str) else ""
        spent += 1 + len(text) // _CHARACTERS_PER_COST + _COST_OF_A_REFERENCE * text.count("${")
        if spent > _BUDGET:
            raise OverflowError

    node_class = watched_node_class(charge)

    def as_nodes(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: as_nodes(item, f"{key}{name}.") for name, item in value.items()}
        if isinstance(value, list):
            return [as_nodes(item, f"{key}{i}.") for i, item in enumerate(value)]
        if not isinstance(value, bool | int | float | str | None):  # no checkpoint could store it
            raise ConfigError(f"'{key[:-1]}' must be a number or text, not {value!r}.")
        return node_class(value)

    try:
        config = OmegaConf.create(as_nodes(values, ""), flags={"no_deepcopy_set_nodes": True})
        OmegaConf.get_cache(config).update(cache or {})
        if path:
            found = _plain(reduce(getitem, path, config))
        else:
            found = {key: _plain(config[key]) for key in values if key not in without}
        if cache is not None:
            cache.update(OmegaConf.get_cache(config))
    except (OmegaConfBaseException, OverflowError, RecursionError) as error:
        if spent > _BUDGET or not isinstance(error, OmegaConfBaseException):
            raise ConfigError(
                "The config's ${...} references lead to too many others, or to too many values."
            ) from None
        reason = str(error).splitlines()[0]
        raise ConfigError(f"'{error.full_key}' has no usable value. {reason}") from None
    Size("The config").add_all(found)
    return found


def _plain(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def with_references(resolved: Any, values: Any) -> Any:
    """Puts the references that `values` has back into what was resolved from them."""
    if isinstance(resolved, dict) and isinstance(values, dict):
        return {key: with_references(item, values.get(key)) for key, item in resolved.items()}
    if isinstance(resolved, list) and isinstance(values, list) and len(resolved) == len(values):
        return list(map(with_references, resolved, values))
    return values if isinstance(values, str) and "${" in values else resolved


def escape(value: Any) -> Any:
    """Returns a copy in which no text is taken for a reference."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    if isinstance(value, str) and "${" in value:
        return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value)
    return value
