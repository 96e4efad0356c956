"""Fits to a run the config that a script's own Hydra has composed from our files."""

from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from framework.config.files import ConfigFiles
from framework.config.grammar import GROUPS

_HYDRAS_OWN_FOLDER = "/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def as_overrides(values: dict[str, Any], unresolved: dict[str, Any]) -> dict[str, Any]:
    """`values` are the config's, resolved. One that holds only overrides is returned as it is."""
    if values.keys() & {"choices", "exp"}:
        return values
    has_defaults = ConfigFiles().own("config").keys() <= values.keys()
    taken, typed = {}, set()
    if HydraConfig.initialized():
        hydra = HydraConfig.get()
        taken = {group: hydra.runtime.choices.get(group) for group in GROUPS}
        typed = {word.partition("=")[0].lstrip("+") for word in hydra.overrides.task}
        if has_defaults and values["run_dir"] is None:
            values = values | {"run_dir": _named_folder()}
    checkpoint, algo = values.get("checkpoint"), values.get("algo")
    source = checkpoint.get("resume_from") if isinstance(checkpoint, dict) else None
    if has_defaults and source not in (None, "auto"):
        return _without_defaults(values, unresolved, taken, typed)
    if taken and isinstance(algo, dict) and "_target_" in algo:
        return values | {"choices": taken}  # they name the run's folder, and its curves
    return values


def _named_folder() -> str | None:
    """The folder of Hydra's job, if the user has said where that is."""
    hydra = HydraConfig.get()
    section = hydra.sweep if hydra.mode == RunMode.MULTIRUN else hydra.run
    written = cast(dict[str, Any], OmegaConf.to_container(section))["dir"]
    is_default = written in (f"outputs{_HYDRAS_OWN_FOLDER}", f"multirun{_HYDRAS_OWN_FOLDER}")
    return None if is_default else hydra.runtime.output_dir


def _without_defaults(
    values: dict[str, Any], unresolved: dict[str, Any], taken: dict[str, Any], typed: set[str]
) -> dict[str, Any]:
    """Keeps what the user has set, as our defaults must not replace a saved run's values."""
    files = ConfigFiles()
    named = {group: taken[group] for group in {"exp", *typed} if taken.get(group)}
    ours = {group: option for group, option in named.items() if files.has(group, option)}
    defaults = files.compose(ours)
    kept = _set_by_user(values, unresolved, defaults, typed - {*GROUPS})
    if values["run_dir"] is not None:
        kept["run_dir"] = values["run_dir"]
    # With a `+`, a section can stand beside the choice from the group of its name.
    return ours | {"choices": named} | {f"+{key}": value for key, value in kept.items()}


def _set_by_user(
    values: dict[str, Any], unresolved: Any, defaults: dict[str, Any], typed: set[str]
) -> dict[str, Any]:
    kept = {}
    for key, value in values.items():
        inside = {name.removeprefix(f"{key}.") for name in typed if name.startswith(f"{key}.")}
        if key in typed or key not in defaults:
            kept[key] = value
        elif isinstance(unresolved[key], dict) and isinstance(defaults[key], dict):
            if part := _set_by_user(value, unresolved[key], defaults[key], inside):
                kept[key] = part
        elif inside or unresolved[key] != defaults[key]:
            kept[key] = value
    return kept
