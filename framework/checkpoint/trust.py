"""Which code a checkpoint's config may run. The rest runs only if the user names it again."""

import itertools
import os
import re
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym
from torch import nn

from framework.agent import Agent
from framework.checkpoint.run_folder import CHECKPOINTS, read_config
from framework.config.command import Command
from framework.config.hooks import has_hook
from framework.config.schema import Config
from framework.config.targets import find_targets, locate, search_current_folder
from framework.envs.given import FROM_PYTHON
from framework.errors import ConfigError
from sheeprl_buffers import Buffer
from sheeprl_buffers.sampling import SamplerSettings

# The keys under which a config can name a `_target_`.
TARGET_GROUPS = ("algo", "env", "buffer", "fabric", "eval", "callbacks")
_BASES: dict[str, Any] = {
    "algo": Agent,
    r"algo\.encoder": nn.Module,
    "buffer": Buffer,
    r"buffer\.sampler": SamplerSettings,
    r"(eval\.)?env\.make": (gym.Env, gym.vector.VectorEnv),
    r"(eval\.)?env\.wrappers\.\d+": (gym.Wrapper, gym.vector.VectorWrapper),
}


def refuse_untrusted(
    config: Config, command: Command, groups: Collection[str], checkpoint: Path, source: Path
) -> None:
    """`groups` are those that will be built, and `source` is the path that the user gave."""
    folders = {source.expanduser().resolve(), *_folders_of(checkpoint)}
    # The first check imports nothing, and the second imports modules to look at their classes.
    for names, what in [
        (_in_folders(config, groups, folders, sys.modules), "import code in the run's folder for"),
        (_calls(config, groups), "call"),
    ]:
        if unnamed := {key: name for key, name in names if not _is_named(key, name, command)}:
            raise ConfigError(
                f"The checkpoint asks to {what} {', '.join(map(str, unnamed.values()))}, which "
                "could do anything. If you trust it, name it again among the overrides: "
                + " ".join(f"{key}={name}" for key, name in unnamed.items())
            )
    if not _is_in(Path.cwd(), folders):
        search_current_folder()


def trusting_overrides(config: Config, run: Path) -> list[str]:
    """What a later command needs to build all of this run."""
    names = dict(
        [*_in_folders(config, TARGET_GROUPS, {run.resolve()}), *_calls(config, TARGET_GROUPS)]
    )
    return [f"{key}={name}" for key, name in names.items()]


def _is_named(key: str, name: Any, command: Command) -> bool:
    return name in command.named_code() or command.edits.get(key) == name


def _calls(config: Config, groups: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each `_target_` that is not a subclass of what its place in the config calls for."""
    for key, target in _targets(config, groups):
        bases = tuple(base for pattern, base in _BASES.items() if re.fullmatch(pattern, key))
        if target in ("builtins.tuple", FROM_PYTHON):
            continue
        is_callback = re.fullmatch(r"callbacks\.\d+", key)  # which has no base class
        found = locate(target, f"{key}._target_") if bases or is_callback else None
        if not isinstance(found, type) or not (
            has_hook(found) if is_callback else issubclass(found, bases)
        ):
            yield f"{key}._target_", target


def _targets(config: Config, groups: Collection[str]) -> Iterator[tuple[str, Any]]:
    values = config.to_dict()
    return find_targets({group: values[group] for group in groups})


def _in_folders(
    config: Config, groups: Collection[str], folders: set[Path], imported: Collection[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Each name whose module would be imported from `folders`, against the user's intent.

    Python also looks in the current folder, and so in any run that is there or below it.
    """
    names = [(f"{key}._target_", target, ".") for key, target in _targets(config, groups)]
    names += [("env.id", config.env.id, ":")] * ("env" in groups)
    if "eval" in groups and "id" in config.eval.env:
        names.append(("eval.env.id", config.eval.env["id"], ":"))
    chosen = [path for path in _chosen_paths() if _is_in(path, folders)]
    for key, name, separator in names:
        for module, place in _places(str(name).rpartition(separator)[0]):
            if module not in imported and _is_in(place, folders) and not _is_in(place, chosen):
                yield key, name


def _places(module: str) -> Iterator[tuple[str, Path]]:
    """The module and its parent packages, each with the folder of its file. None is imported."""
    search, parts = [*sys.path, str(Path.cwd())], module.split(".")
    for part, name in zip(parts, itertools.accumulate(parts, "{}.{}".format), strict=True):
        spec = PathFinder.find_spec(part, search)
        if spec and spec.origin:
            yield name, Path(spec.origin).parent.resolve()
        found = spec.submodule_search_locations if spec else None
        search = list(getattr(sys.modules.get(name), "__path__", found) or ())


def _chosen_paths() -> set[Path]:
    """Where the user has told Python to look. It looks in the current folder without being told."""
    named = map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    on_path = {Path(entry).resolve() for entry in sys.path} - {Path.cwd()}
    return on_path | {path.resolve() for path in named if path.is_absolute()}


def _folders_of(checkpoint: Path) -> Iterator[Path]:
    """A checkpoint's folder and its run's. The user's project may have a `checkpoints` too."""
    yield checkpoint.resolve()
    for path in checkpoint.absolute(), checkpoint.resolve():
        run = path.parent.parent.resolve()
        if path.parent.name in (CHECKPOINTS, "best") and (
            read_config(run) or not Path.cwd().is_relative_to(run)
        ):
            yield run


def _is_in(path: Path, folders: Collection[Path]) -> bool:
    return any(map(path.is_relative_to, folders))
