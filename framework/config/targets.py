"""Finds the classes and functions that a config names with `_target_`."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.config.checks import convert, refuse_unknown
from framework.errors import ConfigError, suggest


def import_module(name: str, key: str) -> ModuleType:
    """Import a module, also from the current folder. Its own errors keep their traceback."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"'{key}': {name!r} is not the name of a Python module.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        nearby = [path.stem for path in Path.cwd().glob("*.py")]
        raise ConfigError(
            f"'{key}': there is no module '{error.name}', installed or in the current folder. "
            "If it is your own, run from its folder or add that to PYTHONPATH. "
            + suggest(error.name, nearby)
        ) from None


def locate(target: Any, key: str) -> Any:
    """The object with the dotted name `target`."""
    module_name, _, name = str(target).rpartition(".")
    if not module_name:
        raise ConfigError(f"'{key}' must look like 'module.Name', not {target!r}.")
    module = import_module(module_name, key)
    if not hasattr(module, name):
        public = [name for name in dir(module) if not name.startswith("_")]
        raise ConfigError(f"'{key}': {module_name} has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def locate_subclass(target: Any, base: type, key: str) -> Any:
    found = locate(target, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"'{key}': {target} is not a subclass of {base.__name__}.")
    return found


def instantiate(value: Any, key: str, *args: Any) -> Any:
    """Build every `{_target_: ..., **arguments}` in `value`. The outermost one gets `args`."""
    if isinstance(value, list):
        return [instantiate(item, f"{key}.{i}") for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    values = {name: instantiate(item, f"{key}.{name}") for name, item in value.items()}
    if "_target_" not in values:
        return values
    function = locate(values.pop("_target_"), f"{key}._target_")
    if values.pop("_partial_", False):
        return functools.partial(function, *args, **values)
    return function(*args, **check_arguments(function, values, key, skip=len(args)))


def check_arguments(
    function: Callable[..., Any],
    values: Mapping[str, Any],
    key: str,
    skip: int = 0,
    given: Collection[str] = (),
) -> dict[str, Any]:
    """`values` as keyword arguments of `function`, beside `skip` positional ones and `given`."""
    try:
        named, takes_more = parameters(function, skip)
    except (TypeError, ValueError):  # compiled functions may have no signature
        return dict(values)
    named = {name: parameter for name, parameter in named.items() if name not in given}
    if not takes_more:
        refuse_unknown(values, named, f"{key}.")
    checked = dict(values)
    for name, parameter in named.items():
        # In a module with postponed annotations, they are strings.
        simple = {"bool": bool, "int": int, "float": float}
        hint = getattr(parameter.annotation, "__name__", parameter.annotation)
        if name not in values and parameter.default is parameter.empty:
            raise ConfigError(f"'{key}.{name}' needs a value.")
        if values.get(name) is not None and isinstance(hint, str) and hint in simple:
            checked[name] = convert(simple[hint], values[name], f"{key}.{name}")
    return checked


def constructor_arguments(cls: type) -> set[str]:
    """The names that a class takes, itself or by handing **kwargs to its parent."""
    names: set[str] = set()
    for parent in (parent for parent in getattr(cls, "__mro__", ()) if "__init__" in vars(parent)):
        named, takes_more = parameters(parent)
        names |= named.keys()
        if not takes_more:
            break
    return names


def parameters(function: Any, skip: int = 0) -> tuple[dict[str, inspect.Parameter], bool]:
    """Those that have names, and whether there is a **kwargs."""
    found = list(inspect.signature(function).parameters.values())[skip:]
    named = {p.name: p for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind == p.VAR_KEYWORD for p in found)


def find_targets(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every `_target_` in a config, with the key of the mapping that holds it."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if name == "_target_":
                yield key, item
            yield from find_targets(item, f"{key}.{name}" if key else str(name))
