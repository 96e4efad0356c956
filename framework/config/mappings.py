"""Reads overrides that come from Python, as a dict or a Hydra config, into a command's words."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config import script
from framework.config.grammar import GROUPS, TEXT_KEYS, write_text, write_value
from framework.config.limits import Size
from framework.config.own_keys import is_referred_to, own_keys
from framework.config.references import escape
from framework.config.schedule import Schedule
from framework.errors import ConfigError

#: A command line's words, or a mapping of keys to values. A `DictConfig` is such a mapping.
Overrides = Sequence[str] | Mapping[Any, Any]


class Given(str):
    """A `key=value` word that carries its value, so that the value is never parsed.

    Its text is what one would type for it, which is what a run's provenance records.
    """

    value: Any


def as_words(overrides: Overrides) -> list[str]:
    """Returns the command line that stands for these overrides."""
    if isinstance(overrides, str):
        raise ConfigError(f"Give the arguments as a list, such as {overrides.split()}, or a dict.")
    if isinstance(overrides, DictConfig):
        overrides = _from_script(overrides)
    if isinstance(overrides, Mapping):
        return [_word(name, value) for name, value in _entries(overrides)]
    if others := [word for word in overrides if not isinstance(word, str)]:
        raise ConfigError(f"Each override in a list is text, such as 'seed=1', not {others[0]!r}.")
    return list(overrides)


def _from_script(config: DictConfig) -> dict[Any, Any]:
    """Returns what a run reads of a Hydra config: not the keys that others only refer to."""
    unresolved = cast(dict[str, Any], OmegaConf.to_container(config))
    others = [key for key in own_keys(unresolved) if is_referred_to(key, unresolved)]
    if "runtime" in (unresolved.get("hydra") or ()):  # Hydra's own, from `return_hydra_config`
        config = OmegaConf.masked_copy(config, [key for key in unresolved if key != "hydra"])
    values = {key: value for key, value in _resolved(config).items() if key not in others}
    return script.as_overrides(values, unresolved)


def _entries(overrides: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yields dotted keys. Mappings below a section stay whole, as their keys may be anything."""
    for name, value in _plain(overrides, "", Size("The config")).items():
        is_section = isinstance(value, dict) and re.fullmatch(r"(?!choices$)\+*\w+", str(name))
        entries = {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
        for key, item in entries.items():
            if not isinstance(key, str) or "=" in key:
                raise ConfigError(f"{key!r} is not a key, such as 'algo.lr'.")
            yield key, item


def _word(name: str, value: Any) -> str:
    key = name.lstrip("+~")
    if name.startswith("~") and value is None:
        return name
    if name.startswith("-") or (key in GROUPS and isinstance(value, str)):
        return f"{name}={value}"
    if key in TEXT_KEYS and not isinstance(value, str | None):
        raise ConfigError(f"'{key}' must be text, not {value!r}.")
    value = value if key in TEXT_KEYS else escape(value)
    word = Given(f"{name}={write_text(value) if key in TEXT_KEYS else write_value(value)}")
    word.value = value
    return word


def _plain(value: Any, key: str, size: Size, depth: int = 0) -> Any:
    """Returns a copy made of what a checkpoint can store."""
    if OmegaConf.is_config(value):
        value = _resolved(value)
    elif key.endswith("_target_") and callable(value):
        value = _name_of(value, key)
    elif isinstance(value, Schedule):
        value = asdict(value)
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's
        value = value.tolist()
    size.add(1, len(value) if isinstance(value, str) else 0, depth)

    def inner(name: Any, item: Any) -> Any:
        return _plain(item, f"{key}.{name}" if key else str(name), size, depth + 1)

    if isinstance(value, Mapping):
        return {_plain(name, key, size): inner(name, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(i, item) for i, item in enumerate(value)]
    if isinstance(value, str):
        return str.__str__(value)  # of an enum's member too, this is the bare text
    if isinstance(value, bool | None):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise ConfigError(
        f"'{key}' must be a number, text, a list or a dict, which a checkpoint can store, not "
        f"{value!r}. For an object, write {{'_target_': 'module.Class', 'argument': value}}."
    )


def _resolved(config: Any) -> Any:
    """Resolves a Hydra config where it stands, so that it can refer to the rest of its script's."""
    try:
        return OmegaConf.to_container(config, resolve=True, enum_to_str=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"'{error.full_key}' has no usable value. {reason}") from None


def _name_of(target: Any, key: str) -> str:
    module, name = getattr(target, "__module__", ""), getattr(target, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not target:
        raise ConfigError(
            f"'{key}': a checkpoint stores code by its name, and {target!r} has none. Define it at "
            "the top level of a module."
        )
    return f"{module}.{name}"
