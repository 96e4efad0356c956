"""Fits a user's primary config, which `--config-name` names, onto our config groups.

Hydra would have the file list every group, in the right order. Here it lists those that it chooses
from. The groups that it leaves out are added, with the options that `configs/config.yaml` gives.
"""

import functools
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from framework.config.checks import convert
from framework.config.grammar import GROUPS
from framework.config.hydra_keys import LOGGING_GROUPS
from framework.errors import ConfigError

_SELF = "_self_"


def without_hydra_groups(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Takes Hydra's own groups out of a file's `defaults`, as we do not compose its config."""
    if not isinstance(values.get("defaults"), list):
        return values
    kept = []
    for entry in values["defaults"]:
        group = _group(entry).split(" ")[-1].lstrip("/")
        if not group.startswith("hydra/"):
            kept.append(entry)
        elif group not in LOGGING_GROUPS:
            hint = "Choose it on the command line, with -m." * (group == "hydra/launcher")
            raise ConfigError(f"{path}: nothing reads '{group}' in a file. {hint}".strip())
    return values | {"defaults": kept}


def with_our_groups(values: dict[str, Any], path: Path, is_primary: bool) -> dict[str, Any]:
    """Returns a top-level file with a `defaults` list in which each group comes exactly once.

    So the primary config lists them all, and a file that it includes only overrides them.
    """
    entries = convert(list, values.get("defaults", []), "defaults")
    entries += [_SELF] * (_SELF not in entries)
    # Beside a `config.yaml` of the user's, `config` means that file, as it does to Hydra.
    has_own = path.name != "config.yaml" and path.with_name("config.yaml").is_file()
    roots = () if has_own else ("config", "/config")
    if is_primary:
        entries = _with_every_group(entries, roots)
    else:
        chosen = [entry for entry in entries if _group(entry) in GROUPS]
        entries = [entry for entry in entries if entry not in (*roots, *chosen)]
        entries += [
            _override(_group(entry), *entry.values()) for entry in chosen if any(entry.values())
        ]
    named = [group for group in GROUPS if isinstance(values.get(group), str)]  # as in `exp: ppo`
    entries += [_override(group, values[group]) for group in named]
    return {key: values[key] for key in values if key not in named} | {"defaults": entries}


def chosen_options(entries: list[Any]) -> dict[str, str]:
    """Returns what a `defaults` list chooses from our groups, other than their defaults."""
    chosen = [entry for entry in entries if _group(entry) and entry not in _built_in_groups()]
    options = {key.split(" ")[-1].lstrip("/"): entry[key] for entry in chosen for key in entry}
    return {group: options[group] for group in GROUPS if options.get(group)}


def _with_every_group(entries: list[Any], roots: tuple[str, ...]) -> list[Any]:
    listed = set(map(_group, entries))
    places = [i for i, entry in enumerate(entries) if entry in roots or _group(entry) in GROUPS]
    start = places[0] if places else 0
    if any(isinstance(entry, str) and entry != _SELF for entry in entries[:start]):
        start = 0  # a file that is included may override the groups, so they come before it
    missing = [entry for entry in _built_in_groups() if _group(entry) not in listed]
    entries = [*entries[:start], *missing, *(each for each in entries[start:] if each not in roots)]
    # An experiment overrides the other groups too.
    places = [i for i, entry in enumerate(entries) if _group(entry) in GROUPS]
    experiment = next(i for i in places if _group(entries[i]) == "exp")
    entries.insert(places[-1], entries.pop(experiment))
    return entries


@functools.cache
def _built_in_groups() -> list[dict[str, Any]]:
    root = yaml.safe_load(files("framework.configs").joinpath("config.yaml").read_bytes())
    return [entry for entry in root["defaults"] if entry != _SELF]


def _group(entry: Any) -> str:
    """The key of an entry such as `algo: ppo` or `override algo: ppo`."""
    is_pair = isinstance(entry, dict) and len(entry) == 1
    return str(*entry).removeprefix("/") if is_pair else ""


def _override(group: str, option: Any) -> dict[str, Any]:
    return {f"override {group}": option}
