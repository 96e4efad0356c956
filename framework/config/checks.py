"""Turns nested dicts into dataclasses, checking every value against its annotation."""

import dataclasses
import math
import types
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from framework.config import sheeprl
from framework.errors import ConfigError, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition on a setting, to put in `Annotated[...]`."""

    wanted: str  # completes "KEY must be ..."
    holds: Callable[[Any], bool]


def at_most(limit: int) -> Rule:
    return Rule(f"at most {limit:,}", lambda value: value <= limit)


Count = Annotated[int, Rule("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Rule("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Rule("more than 0", lambda value: value > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda value: value >= 0)]
Fraction = Annotated[float, Rule("between 0 and 1", lambda value: 0 <= value <= 1)]
# Far above real use, so that a slip of a few zeros is refused before it takes all memory or time.
Width = Annotated[Count, at_most(65_536)]
Repeats = Annotated[Count, at_most(10_000)]
BatchSize = Annotated[Count, at_most(2**24)]

_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    list: "a list, such as [a,b]",
    tuple: "a list, such as [a,b]",
    dict: "a mapping of keys to values",
}


def build(cls: type[T], values: Any, where: str = "") -> T:
    """Builds the dataclass `cls` from `values`. Errors name their key, beginning with `where`."""
    values = convert(dict, values, where)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    prefix = f"{where}." if where else ""
    refuse_unknown(values, fields, prefix)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"'{prefix}{name}' needs a value.")
    hints = get_type_hints(cls, include_extras=True)
    return cls(**{key: convert(hints[key], value, prefix + key) for key, value in values.items()})


def refuse_unknown(values: Mapping[str, Any], known: Collection[str], prefix: str) -> None:
    """Refuses a key that is not `known`, and suggests the nearest one that is."""
    for key in values:
        if key not in known:
            unknown = {name: values[name] for name in values if name not in known}
            if sheeprl.explain_keys({key: values[key]}, prefix):
                raise ConfigError(sheeprl.explain_keys(unknown, prefix))
            hint = suggest(key, {*known} - {"choices"})  # it only records, and cannot be set
            hint = "In a file, write each part on its own line." if "." in str(key) else hint
            raise ConfigError(f"Nothing reads the key '{prefix}{key}'. {hint}")


def convert(hint: Any, value: Any, key: str) -> Any:
    """Converts `value` to the type `hint`. Hints other than plain data let any value through."""
    kind, args = get_origin(hint) or hint, get_args(hint)
    if kind is Annotated:
        value = convert(args[0], value, key)
        for rule in args[1:]:
            if isinstance(rule, Rule) and not rule.holds(value):
                raise ConfigError(f"'{key}' must be {rule.wanted}, not {value!r}.")
        return value
    if kind in (Union, types.UnionType):
        return _convert_union(args, value, key)
    if kind is Literal:
        if value not in args:
            raise ConfigError(f"'{key}' cannot be {value!r}. {suggest(value, args)}")
        return value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return value if isinstance(value, kind) else _build_nested(kind, value, key)
    if kind not in _TYPE_NAMES:
        return value
    if not _fits(kind, value):
        raise ConfigError(f"'{key}' must be {_TYPE_NAMES[kind]}, not {value!r}.")
    if kind is tuple and len(args) == len(value) and ... not in args:
        return tuple(convert(args[i], item, f"{key}.{i}") for i, item in enumerate(value))
    if kind in (list, tuple) and args:
        return kind(convert(args[0], item, f"{key}.{i}") for i, item in enumerate(value))
    return kind(value)


def _build_nested(cls: type[T], values: Any, key: str) -> T:
    """A class that several keys share, as a schedule's is, cannot name the key in its errors."""
    try:
        return build(cls, values, key)
    except ConfigError as error:
        if f"'{key}" in str(error):
            raise
        raise ConfigError(f"'{key}': {error}") from None


def _is_dataclass(hint: Any) -> bool:
    return dataclasses.is_dataclass(get_args(hint)[0] if get_origin(hint) is Annotated else hint)


def _fits(kind: type, value: Any) -> bool:
    if kind in (int, float):
        # `1e6` parses as a float, and is a fine count.
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        return is_number and (kind is float or value == int(value))
    return isinstance(value, (list, tuple) if kind in (list, tuple) else kind)


def _convert_union(options: tuple[Any, ...], value: Any, key: str) -> Any:
    if value is None and type(None) in options:
        return None
    errors: list[ConfigError] = []
    for option in options:
        if option is not type(None):
            try:
                return convert(option, value, key)
            except ConfigError as error:
                is_meant = isinstance(value, dict) and _is_dataclass(option)
                errors.insert(0 if is_meant else len(errors), error)
    if type(None) in options and value in ("None", "none", 0, -1):
        raise ConfigError(f"{errors[0]} For no value, write null.")
    words = [word for each in options[1:] if get_origin(each) is Literal for word in get_args(each)]
    if words:
        raise ConfigError(f"{errors[0]} It may also be {' or '.join(map(str, words))}.")
    raise errors[0]
