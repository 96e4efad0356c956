"""Refuses a mistyped key before torch is imported, which takes seconds."""

import functools
import re
from pathlib import Path
from typing import Any

from framework.checkpoint import run_folder
from framework.config.buffer_keys import buffer_class
from framework.config.checks import refuse_unknown
from framework.config.command import Command
from framework.config.files import ConfigFiles
from framework.config.schema import Config
from framework.config.targets import constructor_arguments, locate
from framework.errors import ConfigError


def check_spelling(command: Command, source: str | None = None) -> None:
    """Raise early what the run would raise. `source` is the checkpoint to read, if not resumed."""
    if (source := source or command.source) is None:
        _check(command.config())
        return
    if command.removals or any(re.search(r"\.-?\d+(\.|$)", key) for key in command.edits):
        return  # `config.yaml` is of the latest command, which may have removed a key or an item
    path = Path(source).expanduser()
    saved = run_folder.read_config(run_folder.run_of(path) or path)
    try:
        _check(Command([]).config(saved))
    except (ConfigError, LookupError):
        return  # `config.yaml` is missing or was edited; the checkpoint's own copy will decide
    _check(command.config(saved))


@functools.cache
def built_in_keys(target: str) -> dict[str, Any] | None:
    """The `algo` config of the built-in file that names this class, which lists all its keys."""
    files = ConfigFiles()
    for option in files.options("algo"):
        if files.own(f"algo/{option}").get("_target_") == target:
            return files.own("config")["algo"] | files.inherited("algo", option)
    return None


def _check(config: Config) -> None:
    if known := built_in_keys(str(config.algo["_target_"])):
        _compare(config.algo, known, "algo.")
    if config.buffer.options and _is_built_in(config.buffer._target_):
        buffer_class(config)
    sampler = config.buffer.sampler or {}
    if _is_built_in(target := sampler.get("_target_")):
        arguments = constructor_arguments(locate(target, "buffer.sampler._target_"))
        _compare(sampler, dict.fromkeys(arguments), "buffer.sampler.")


def _compare(values: dict[str, Any], known: dict[str, Any], prefix: str) -> None:
    values = {key: value for key, value in values.items() if key != "_target_"}
    refuse_unknown(values, known.keys() - {"_target_"}, prefix)
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(known[key], dict) and "_target_" not in value:
            _compare(value, known[key], f"{prefix}{key}.")


def _is_built_in(target: Any) -> bool:
    return str(target).startswith("sheeprl_buffers.")
