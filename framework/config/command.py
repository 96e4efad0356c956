"""A command line, and the config that it gives by itself or on top of a saved one."""

import copy
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config.checks import build, convert
from framework.config.files import GROUPS, ConfigFiles
from framework.config.options import EvalOptions
from framework.config.schema import Config
from framework.config.targets import constructor_arguments, find_targets, locate
from framework.errors import ConfigError, suggest

T = TypeVar("T")

COMMANDS = ("eval", "plot", "inspect", "export")
# Hydra's grammar would read `2026_12_25` as a number, and refuse `a,b` or `é`.
PATH_KEYS = (
    "run_dir",
    "buffer.memmap_dir",
    "buffer.load_from",
    "checkpoint.resume_from",
    "checkpoint.init_from",
    "video",
)
_TEXT_KEYS = (*PATH_KEYS, "env.id")  # neither parsed nor interpolated
# What makes a group's other keys meaningful.
_IDENTITY = {"algo": "_target_", "buffer": "_target_", "env": "id"}
_EVAL_KEYS = ("eval.episodes", "eval.seed", "eval.max_episode_steps", "num_threads")
_DELETE = object()
_SWEEP_HINT = "For a run with each, add -m."
_NO_SUCH_COMMAND = {
    "train": "Leave it out: training is the default.",
    "resume": "To resume, write checkpoint.resume_from=PATH.",
}


class Command:
    """`choices` are the options named for config groups; `edits` are all other overrides."""

    def __init__(self, arguments: Sequence[str]) -> None:
        if isinstance(arguments, str):
            raise ConfigError(f"Give the arguments as a list, such as {arguments.split()}.")
        config_dir, words = take_config_dir(arguments)
        self.choices: dict[str, str] = {}
        self.edits: dict[str, Any] = {}
        for word in words:
            name, equals, text = word.partition("=")
            key = name.lstrip("+~")
            if name.startswith("~"):
                self.edits[key] = _DELETE
            elif not equals or name.startswith("-"):
                close = difflib.get_close_matches(word, COMMANDS, n=1, cutoff=0.55)
                hint = f"Did you mean '{close[0]}'?" if close else "See --help."
                hint = _NO_SUCH_COMMAND.get(word, hint)
                raise ConfigError(f"'{word}' is not of the form key=value. {hint}")
            elif key.startswith("choices"):
                raise ConfigError(f"'{key}' only records a choice, such as buffer=episode.")
            elif key.startswith(("hydra/", "hydra.")):
                raise ConfigError(f"'{key}' is for sweeps. To run one, add -m.")
            elif key in (*GROUPS, "env.id") and "," in text:
                raise ConfigError(f"'{word}' names several values. {_SWEEP_HINT}")
            elif key in GROUPS:
                self.choices[key] = text
            else:
                self.edits[key] = _text(text) if key in _TEXT_KEYS else _value(key, text)
        source = self.edits.get("checkpoint.resume_from")
        #: The run or checkpoint that it names to resume from.
        self.source: str | None = None if source in ("auto", _DELETE) else source
        self.files = ConfigFiles(config_dir)
        for group, option in self.choices.items():
            if not self.files.has(group, option):
                options = self.files.options(group)
                is_yml = option in options
                hint = "Its file must end in .yaml." if is_yml else suggest(option, options)
                if group == "env" and re.search(r"-v\d+$", option):
                    hint = f"For a Gymnasium id, write env.id={option}."
                raise ConfigError(f"There is no {group} named '{option}'. {hint}")

    def config(self, saved: dict[str, Any] | None = None) -> Config:
        """The config of a new run or, given the one that a checkpoint holds, of its resumption."""
        values = self._compose(saved)
        if "_target_" not in values.get("algo", {}):
            experiments = ", ".join(self.files.options("exp"))
            raise ConfigError(f"Choose an experiment with exp=NAME: {experiments}.")
        try:
            resolved: Any = OmegaConf.to_container(
                OmegaConf.create(values), resolve=True, throw_on_missing=True
            )
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise ConfigError(f"'{error.full_key}' has no usable value. {reason}") from None
        return Config.from_dict(resolved)

    def targets(self) -> list[Any]:
        """Every `_target_` that the user names now, here or in the files chosen here."""
        named = [value for key, value in self.edits.items() if key.endswith("._target_")]
        sources = [self.edits, self.files.compose(self.choices)]
        return named + [target for _, target in find_targets(sources)]

    def take_eval_options(self) -> EvalOptions:
        """What stays in this command overrides the run's config."""
        names = vars(EvalOptions()).keys()
        options = build(EvalOptions, {key: self.edits.pop(key) for key in names & self.edits})
        for key in (*self.edits, *self.choices):
            is_about_env = key.split(".")[0] == "env" or key.endswith("._target_")
            if not is_about_env and key not in _EVAL_KEYS:
                raise ConfigError(f"eval does not take '{key}'. {suggest(key, [*names, 'env.*'])}")
        return options

    def _compose(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        values = self.files.compose(self.choices if saved is None else {})
        if saved is not None:  # a key that is newer than the checkpoint has its default
            values = _merge(values, escape(saved))
        for group in GROUPS[1:]:
            convert(dict, values.get(group), group)  # a bare `algo:` in a file makes it null
        for group, option in self.choices.items():
            if group != "exp":
                values[group] = self._choose(group, option, values, saved)
            values["choices"][group] = option
        if "buffer._target_" in self.edits:  # the options of the class that it replaces must go
            cls = locate(self.edits["buffer._target_"], "buffer._target_")
            known = {*self.files.own("config")["buffer"], *constructor_arguments(cls)}
            values["buffer"] = _keep(values["buffer"], dict.fromkeys(known))
        for key, value in self.edits.items():
            _edit(values, key, escape(value) if key in _TEXT_KEYS else value)
        return values

    def _choose(
        self, group: str, option: str, values: dict[str, Any], saved: dict[str, Any] | None
    ) -> dict[str, Any]:
        """A group's values, with `option` winning over the experiment's or the saved ones."""
        inherited = self.files.inherited(group, option)
        is_new = saved is not None and saved["choices"][group] != option
        wins = inherited if is_new else self.files.own(f"{group}/{option}")
        current, identity = values[group], _IDENTITY.get(group)
        if identity in inherited:
            wins[identity] = inherited[identity]
            experiment = {name: self.choices[name] for name in self.choices if name == "exp"}
            replaced = (saved or self.files.compose(experiment))[group].get(identity)
            if replaced != inherited[identity]:
                # Settings made for one class or environment must not reach another.
                current = _merge(_keep(current, self.files.own("config")[group]), inherited)
        return _merge(current, wins)


def take_config_dir(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The folder that `--config-dir` names, and the other arguments."""
    config_dir, others, words = None, [], iter(arguments)
    for word in words:
        name, equals, text = word.partition("=")
        if name in ("--config-dir", "-cd"):
            config_dir = text if equals else next(words, "")
        else:
            others.append(word)
    return config_dir, others


def take_options(cls: type[T], arguments: Sequence[str]) -> tuple[T, list[Path], list[str]]:
    """A command's own `key=value` options, its paths, and the `_target_`s that it names again."""
    values, paths, targets = {}, [], []
    for word in arguments:
        key, equals, text = word.partition("=")
        if word.startswith("-") or (hasattr(cls, word) and not Path(word).exists()):
            name = key.lstrip("-")
            value = text or ("True" if getattr(cls, name, None) is False else "VALUE")
            raise ConfigError(f"'{word}' is not of the form key=value, as in {name}={value}.")
        if not equals or Path(word).exists():
            paths.append(Path(word).expanduser())
        elif key.endswith("._target_"):
            targets.append(word)
        else:
            values[key] = _text(text) if key in ("to", "metric") else _value(key, text)
    return build(cls, values), paths, targets


def _text(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text == "null" else text


def _value(key: str, text: str) -> Any:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        if text.startswith(("[", "{", "'", '"')):
            raise ConfigError(f"'{key}': cannot read {text}. Is a bracket or quote open?") from None
        return text
    if override.is_sweep_override():
        as_list = "" if text.endswith(")") else f" If it takes a list, write [{text}]."
        raise ConfigError(f"'{key}={text}' names several values. {_SWEEP_HINT}{as_list}")
    return override.value()


def _edit(values: dict[str, Any], key: str, value: Any) -> None:
    *path, last = key.split(".")
    node: Any = values
    try:
        for name in path:
            slot = _slot(node, name)
            if isinstance(node, dict) and node.get(slot) is None:
                node[slot] = {}
            node = node[slot]
        slot = _slot(node, last)
        if value is _DELETE:
            del node[slot]
        else:
            node[slot] = _merge(node.get(slot), value) if isinstance(node, dict) else value
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError(f"The config has no key '{key}'.") from None


def _slot(node: Any, name: str) -> Any:
    """The index or key that one part of a dotted key names. Keys can be numbers too."""
    if isinstance(node, list):
        return int(name)
    return next((key for key in node if str(key) == name), name)


def _merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return copy.deepcopy(over)
    return base | {key: _merge(base.get(key), value) for key, value in over.items()}


def _keep(values: Any, known: Any) -> Any:
    if not (isinstance(values, dict) and isinstance(known, dict)):
        return values
    return {key: _keep(value, known[key]) for key, value in values.items() if key in known}


def escape(value: Any) -> Any:
    """A copy in which no text is taken for an interpolation."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
