"""Finds the classes and functions that a config names with `_target_`."""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from framework.config import sheeprl
from framework.config.checks import build, convert, refuse_unknown
from framework.errors import ConfigError, suggest

T = TypeVar("T")

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_TAKE_LISTS = (list, Sequence, Collection, Iterable, object, Any)


def search_current_folder() -> None:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def make_findable(module: str) -> None:
    """Puts the current folder on `sys.path` if the module can be found nowhere else.

    It does so even in a run folder. That is otherwise kept off the path, as libraries would look
    there too for optional modules.
    """
    top, here = module.partition(".")[0], str(Path.cwd())
    if top not in sys.modules and not find_spec(top) and PathFinder.find_spec(top, [here]):
        search_current_folder()


def import_module(name: str, key: str) -> ModuleType:
    """Imports a module, also from the current folder. Its own errors keep their traceback."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"'{key}': {name!r} is not the name of a Python module.")
    make_findable(name)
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
    """Imports the object with the dotted name `target`."""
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
    """Builds every `{_target_: ..., **arguments}` in `value`.

    The outermost one gets `args`, and then those in its `_args_`.
    """
    if isinstance(value, list):
        return [instantiate(item, f"{key}.{i}") for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    values = {name: instantiate(item, f"{key}.{name}") for name, item in value.items()}
    if "_target_" not in values:
        return values
    function = locate(values.pop("_target_"), f"{key}._target_")
    more = convert(list, values.pop("_args_", []), f"{key}._args_")
    args = (*args, *_check_positional(function, more, f"{key}._args_", len(args)))
    if values.pop("_partial_", False):
        return functools.partial(function, *args, **values)
    return function(*args, **check_arguments(function, values, key, skip=len(args)))


class Factory:
    """The type of a setting whose `_target_` is built later, with arguments that only code knows.

    Calling it builds a new object, with the call's arguments before those of the config.
    """

    def __init__(self, values: Any, key: str) -> None:
        if not (isinstance(values, dict) and "_target_" in values):
            raise ConfigError(
                sheeprl.explain_keys({key: values})
                or f"'{key}' needs a _target_, as in {key}._target_=my_module.Name."
            )
        self._values, self.key, self.target = values, key, values["_target_"]
        if not callable(locate(self.target, f"{key}._target_")):
            raise ConfigError(f"'{key}._target_': {self.target} is no class or function.")

    def __call__(self, *args: Any) -> Any:
        return instantiate(self._values, self.key, *args)


def build_with_targets(cls: type[T], values: dict[str, Any], where: str) -> T:
    """`build`, after making each `_target_` an object, or a `Factory` if that is its key's type."""
    hints = get_type_hints(cls)
    made = {}
    for name, value in values.items():
        is_factory = value is not None and hints.get(name) in (Factory, Factory | None)
        made[name] = (Factory if is_factory else instantiate)(value, f"{where}.{name}")
    return build(cls, made, where)


def check_arguments(
    function: Callable[..., Any],
    values: Mapping[str, Any],
    key: str,
    skip: int = 0,
    given: Collection[str] = (),
) -> dict[str, Any]:
    """Checks and converts `values` as keyword arguments of `function`.

    The caller passes the first `skip` arguments, and those named in `given`, by itself.
    """
    try:
        named, takes_more = parameters(function, skip)
    except (TypeError, ValueError):  # compiled functions may have no signature
        return dict(values)
    for name, parameter in parameters(function)[0].items():
        if name in values and name not in named and parameter.kind != parameter.POSITIONAL_ONLY:
            raise ConfigError(f"'{key}.{name}' is given twice: by its position, and by its name.")
    named = {name: parameter for name, parameter in named.items() if name not in given}
    if not takes_more:
        refuse_unknown(values, named, f"{key}.")
    checked = dict(values)
    for name, parameter in named.items():
        if name not in values and parameter.default is parameter.empty:
            raise ConfigError(f"'{key}.{name}' needs a value.")
        if name in values:
            checked[name] = _as_argument(values[name], parameter, function, f"{key}.{name}")
    return checked


def _check_positional(function: Any, values: list[Any], key: str, skip: int) -> list[Any]:
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return values
    places = dict(enumerate([p for p in found if p.kind in _POSITIONAL][skip:]))
    if len(values) > len(places) and not any(p.kind == p.VAR_POSITIONAL for p in found):
        raise ConfigError(f"'{key}' has {len(values)} values, and the most is {len(places)}.")
    return [
        _as_argument(value, places[i], function, f"{key}.{i}") if i in places else value
        for i, value in enumerate(values)
    ]


def _as_argument(value: Any, parameter: inspect.Parameter, function: Any, key: str) -> Any:
    """Converts `value` if the parameter is annotated as a number, a bool or a tuple."""
    hint = parameter.annotation
    simple = {"bool": bool, "int": int, "float": float}
    # In a module with postponed annotations, they are strings.
    if isinstance(name := getattr(hint, "__name__", hint), str) and name in simple:
        return None if value is None else convert(simple[name], value, key)
    if not isinstance(value, list | dict):
        return value
    return _with_tuples(_evaluate_hint(hint, function), value)


def _evaluate_hint(hint: Any, function: Any) -> Any:
    """Evaluates one annotation of `function`, which may be a string.

    It takes one at a time, as another may use names that only a type checker imports.
    """
    owner = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    try:
        holder = SimpleNamespace(__annotations__={"hint": hint})
        return get_type_hints(holder, getattr(owner, "__globals__", {}))["hint"]
    except (AttributeError, NameError, SyntaxError, TypeError):
        is_tuple = re.fullmatch(r"(typing\.)?[tT]uple\[[^|]*\]( \| None)?", str(hint))
        return tuple if is_tuple else Any


def _with_tuples(hint: Any, value: Any) -> Any:
    """YAML has no tuples, so a list becomes one wherever `hint` takes a tuple and no list."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    kinds = {get_origin(option) or option: get_args(option) or (Any,) for option in options}
    if isinstance(value, dict) and (inner := kinds.get(dict) or kinds.get(Mapping)):
        return {key: _with_tuples(inner[-1], item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if inner := next((kinds[kind] for kind in _TAKE_LISTS if kind in kinds), None):
        return [_with_tuples(inner[0], item) for item in value]
    if inner := kinds.get(tuple):
        hints = inner if len(inner) == len(value) and ... not in inner else inner[:1] * len(value)
        return tuple(map(_with_tuples, hints, value))
    return value


def constructor_arguments(cls: type) -> set[str]:
    """Returns the names that a class takes, itself or by handing **kwargs to its parent."""
    names: set[str] = set()
    for parent in (parent for parent in getattr(cls, "__mro__", ()) if "__init__" in vars(parent)):
        named, takes_more = parameters(parent)
        names |= named.keys()
        if not takes_more:
            break
        if options_class := vars(parent).get("_options_class"):  # where `Buffer` hands them
            names |= parameters(options_class, skip=2)[0].keys()
    return names


def parameters(function: Any, skip: int = 0) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns the named parameters after the first `skip`, and whether there is a **kwargs."""
    every = enumerate(inspect.signature(function).parameters.values())
    found = [p for i, p in every if i >= skip or p.kind not in _POSITIONAL]
    named = {p.name: p for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind == p.VAR_KEYWORD for p in found)


def find_targets(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every `_target_` in a config, with the key of the mapping that holds it."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if name == "_target_":
                yield key, item
            yield from find_targets(item, f"{key}.{name}" if key else str(name))
