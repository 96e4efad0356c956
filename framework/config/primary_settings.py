"""What a user's primary config sets itself, apart from what it takes from our groups."""

import logging
from typing import Any, NamedTuple

from framework.config.files import ConfigFiles
from framework.config.grammar import DEFINING_KEYS, GROUPS, write_value
from framework.config.nested import flatten, merge
from framework.config.own_keys import is_referred_to, own_keys
from framework.config.primary import chosen_options

log = logging.getLogger(__name__)


class PrimarySettings(NamedTuple):
    """It covers the files that the primary config includes, and the user's groups that they list.

    It leaves out what loses in Hydra's order, and what is set for a class or an environment that
    the command line replaces.
    """

    values: dict[str, Any]
    choices: dict[str, str]  # from our groups
    own_groups: set[str]


def primary_settings(files: ConfigFiles, choices: dict[str, str]) -> PrimarySettings:
    """`choices` are those of the command line."""
    found = PrimarySettings({}, {}, set())
    if files.primary is None:
        return found
    whole, included = files.compose(choices), files.defaults_list(choices).defaults
    parents = {each.config_path: each.parent for each in included}
    for each in included:
        if not _is_outside_our_groups(each.config_path, parents):
            continue
        values = files.read(each.config_path)
        for group, option in chosen_options(values.pop("defaults", [])).items():
            if whole["choices"][group] == option:
                found.choices[group] = option
        for name in reversed(each.package.split(".") if each.package else []):
            values = {name: values}
        found.values.update(merge(found.values, _agreeing(values, whole)))
        found.own_groups.add(each.config_path.rpartition("/")[0])
    found.values.update({key: whole[key] for key in own_keys(whole) if is_referred_to(key, whole)})
    for group in DEFINING_KEYS.keys() & choices.keys() & found.values.keys():
        key, chosen = DEFINING_KEYS[group], files.inherited(group, choices[group])
        if key in chosen and found.values[group].get(key, chosen[key]) != chosen[key]:
            del found.values[group]
    return found


def warn_of_edits(
    files: ConfigFiles,
    choices: dict[str, str],
    new_run: dict[str, Any],
    saved: dict[str, Any],
    told_of: set[str],
) -> None:
    """Names the values that a repeated command does not read, unless they are in `told_of`."""
    now, before = flatten(new_run), flatten(saved)
    keys = flatten(primary_settings(files, choices).values).keys() & now.keys() & before.keys()
    keys -= {"run_dir", "checkpoint.resume_from", *told_of}
    if edited := {key for key in keys if now[key] != before[key] and "${" not in str(now[key])}:
        told_of |= edited
        log.warning(
            "The same command goes on with its saved config, so %s does not change it. For that, "
            "add to the command: %s",
            files.primary,
            " ".join(f"{key}={write_value(now[key])}" for key in sorted(edited)),
        )


def _is_outside_our_groups(name: str, parents: dict[str, str]) -> bool:
    if name not in parents:
        return True
    return name.rpartition("/")[0] not in GROUPS and _is_outside_our_groups(parents[name], parents)


def _agreeing(values: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """Returns those of `values` that `whole` has too."""
    kept = {}
    for key in (key for key in values if key in whole):
        if isinstance(values[key], dict) and isinstance(whole[key], dict):
            kept[key] = _agreeing(values[key], whole[key])
        elif values[key] == whole[key]:
            kept[key] = values[key]
    return kept
