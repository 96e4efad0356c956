"""Replaces each `${key}` in a config with what it refers to."""

import re
from collections.abc import Sequence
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


def resolve(values: dict[str, Any], path: Sequence[Any] = ()) -> Any:
    """Returns a copy of `values`, or of their part at `path`, with every reference replaced."""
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
        found = reduce(getitem, path, config)
        if OmegaConf.is_config(found):
            found = OmegaConf.to_container(found, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, OverflowError, RecursionError) as error:
        if spent > _BUDGET or not isinstance(error, OmegaConfBaseException):
            raise ConfigError(
                "The config's ${...} references lead to too many others, or to too many values."
            ) from None
        reason = str(error).splitlines()[0]
        raise ConfigError(f"'{error.full_key}' has no usable value. {reason}") from None
    Size("The config").add_all(found)
    return found


def escape(value: Any) -> Any:
    """Returns a copy in which no text is taken for a reference."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    if isinstance(value, str) and "${" in value:
        return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value)
    return value
