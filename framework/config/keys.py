"""Which keys the classes in a config read, found without importing torch, which takes seconds."""

import functools
import re
from pathlib import Path
from typing import Any

from framework import run_folder
from framework.config.checks import refuse_unknown
from framework.config.command import Command
from framework.config.files import ConfigFiles
from framework.config.schema import Config
from framework.config.targets import constructor_arguments, locate, locate_subclass
from framework.errors import ConfigError

OURS = ("buffer_size", "n_envs", "obs_keys", "memmap", "memmap_dir", "seed")
# The loop decides the columns and their stacking, and has no use for the library's other options.
_COLUMNS = ("fields", "meta_fields", "default_dtype", "frame_stack")
_UNUSED = ("index", "shared", "validation")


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


def buffer_class(config: Config) -> Any:
    """The class that the config names, if it reads all of the config's keys."""
    from sheeprl_buffers import Buffer, EpisodeBuffer  # most typos need not wait for NumPy

    cls = locate_subclass(config.buffer._target_, Buffer, "buffer._target_")
    allowed = constructor_arguments(cls) - {*OURS, *_COLUMNS, *_UNUSED}
    allowed |= vars(config.buffer).keys() - {"options"}
    refuse_unknown(config.buffer.options, allowed, "buffer.")
    if config.buffer.options.get("eviction") == "random" and not issubclass(cls, EpisodeBuffer):
        raise ConfigError(
            "'buffer.eviction': learning needs neighbouring rows, which a ring loses if it evicts "
            "at random. With buffer=episode, whole episodes are evicted."
        )
    return cls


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
