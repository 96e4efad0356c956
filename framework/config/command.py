"""A command line, and the config that it gives by itself or on top of a saved one."""

import copy
import difflib
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from framework.config.checks import build, convert
from framework.config.files import GROUPS, ConfigFiles, check_groups
from framework.config.limits import Size
from framework.config.nested import assign, copy_key, keep, merge, path_to, remove
from framework.config.options import EvalOptions, ExportOptions
from framework.config.references import escape, resolve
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
_RESUME = "checkpoint.resume_from"
_SWEEP_HINT = "For a run with each, add -m."
_NO_SUCH_COMMAND = {
    "train": "Leave it out: training is the default.",
    "resume": "To resume, write checkpoint.resume_from=PATH.",
}


class _Step(NamedTuple):
    """An override that sets a key to `value`, or else `~key`, or `~key=value`."""

    key: str
    removes: bool
    value: Any


class Command:
    """`choices` are the options named for config groups; `edits` are the values given to keys."""

    def __init__(self, arguments: Sequence[str]) -> None:
        if isinstance(arguments, str):
            raise ConfigError(f"Give the arguments as a list, such as {arguments.split()}.")
        config_dir, words = take_config_dir(arguments)
        self.arguments = list(arguments)
        self.choices: dict[str, str] = {}
        self.edits: dict[str, Any] = {}
        self._steps: list[_Step] = []
        self._is_applied = False
        for word in words:
            name, equals, text = word.partition("=")
            key = name.lstrip("+~")
            if name.startswith("~"):
                self._steps.append(_Step(key, True, _parse(key, text) if equals else None))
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
                self.edits[key] = _parse(key, text)
                self._add_edit(_Step(key, False, self.edits[key]))
        source = None if _RESUME in self.removals else self.edits.get(_RESUME)
        #: The run or checkpoint that it names to resume from.
        self.source: str | None = None if source == "auto" else source
        self.files = ConfigFiles(config_dir)
        for group, option in self.choices.items():
            if not self.files.has(group, option):
                options = self.files.options(group)
                is_yml = option in options
                hint = "Its file must end in .yaml." if is_yml else suggest(option, options)
                if group == "env" and re.search(r"-v\d+$", option):
                    hint = f"For a Gymnasium id, write env.id={option}."
                raise ConfigError(f"There is no {group} named '{option}'. {hint}")

    @property
    def removals(self) -> list[str]:
        return [step.key for step in self._steps if step.removes]

    def repeated(self) -> "Command":
        """This command for a config that it has made itself, and so must not change again.

        It still says where to read and write, and environment variables are read anew.
        """
        again = copy.copy(self)
        again._is_applied = True
        return again

    def config(self, saved: dict[str, Any] | None = None) -> Config:
        """The config of a new run or, given the one that a checkpoint holds, of its resumption."""
        values = self._new() if saved is None else self._resumed(saved)
        if "_target_" not in convert(dict, values.get("algo", {}), "algo"):
            experiments = ", ".join(self.files.options("exp"))
            raise ConfigError(f"Choose an experiment with exp=NAME: {experiments}.")
        return Config.from_dict(resolve(values))

    def named_code(self) -> list[Any]:
        """The `env.id` and every `_target_` that the user names, here or in the chosen files."""
        files = self.files.compose(self.choices)
        named = [value for key, value in self.edits.items() if key.endswith("._target_")]
        named += [target for _, target in find_targets([self.edits, files])]
        return [*named, self.edits.get("env.id", files["env"].get("id"))]

    def take_eval_options(self) -> EvalOptions:
        """What stays in this command overrides the run's config."""
        names = vars(EvalOptions()).keys()
        options = build(EvalOptions, {key: self.edits.pop(key) for key in names & self.edits})
        self._steps = [step for step in self._steps if step.removes or step.key in self.edits]
        for key in (*self.edits, *self.removals, *self.choices):
            is_about_env = key.split(".")[0] == "env" or key.endswith("._target_")
            if not is_about_env and key not in _EVAL_KEYS:
                raise ConfigError(f"eval does not take '{key}'. {suggest(key, [*names, 'env.*'])}")
        return options

    def _add_edit(self, edit: _Step) -> None:
        """A key's last value replaces its earlier ones, but for those that a removal has seen."""
        for i, step in reversed(list(enumerate(self._steps))):
            if step.removes:
                break
            if step.key == edit.key:
                self._steps[i] = edit
        self._steps.append(edit)

    def _new(self) -> dict[str, Any]:
        values = self.files.compose(self.choices)
        self._apply_choices(values, self.choices, None)
        self._apply(values, self._steps)
        return values

    def _resumed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """With `resume_from=auto`, the overrides are those that start the run.

        They refer to the config files, as `~env.wrappers.0` does to the first wrapper there. So
        each key takes the value that it would have in a new run.
        """
        Size("The saved config").add_all(saved)
        # A key that is newer than the checkpoint has its default.
        values = merge(copy.deepcopy(_defaults()), escape(saved))
        check_groups(values)
        choices, steps = self.choices, self._steps
        if self._is_applied:
            choices, steps = {}, [step for step in steps if self._is_read_anew(step)]
            for key in self.removals:  # or the default would be back
                copy_key(escape(saved), values, key)
        if not self._can_start_the_run():
            self._apply_choices(values, choices, saved)
            self._apply(values, steps)
            return values
        changed = {group: new for group, new in choices.items() if new != values["choices"][group]}
        self._apply_choices(values, changed, saved)
        new_run = self._new()
        for step in steps:
            copy_key(new_run, values, step.key)
        return values

    def _is_read_anew(self, step: _Step) -> bool:
        reads_variable = "${oc.env:" in str(self.edits.get(step.key))
        return not step.removes and (reads_variable or step.key in ("run_dir", _RESUME))

    def _can_start_the_run(self) -> bool:
        """Whether it says `auto`, or leaves it to its files to say where to resume from."""
        if _RESUME in self.edits or not self.choices:
            return self.edits.get(_RESUME) == "auto"
        return bool(self.files.compose(self.choices)["checkpoint"].get("resume_from"))

    def _apply_choices(
        self, values: dict[str, Any], choices: dict[str, str], saved: dict[str, Any] | None
    ) -> None:
        for group, option in choices.items():
            if group != "exp":
                values[group] = self._choose(group, option, values, saved)
            values["choices"][group] = option
        if "buffer._target_" in self.edits:  # the options of the class that it replaces must go
            cls = locate(self.edits["buffer._target_"], "buffer._target_")
            known = {"_target_", *self.files.own("config")["buffer"], *constructor_arguments(cls)}
            values["buffer"] = keep(values["buffer"], dict.fromkeys(known))

    def _apply(self, values: dict[str, Any], steps: list[_Step]) -> None:
        for key, removes, value in steps:
            if not removes:
                assign(values, key, escape(value) if key in _TEXT_KEYS else value)
                continue
            path = path_to(values, key)
            if value is not None and (found := resolve(values, path)) != value:
                raise ConfigError(f"Cannot remove '{key}': it is {found!r}, not {value!r}.")
            remove(values, key)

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
                current = merge(keep(current, self.files.own("config")[group]), inherited)
        return merge(current, wins)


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
    """A command's own `key=value` options, its paths, and the code that it names again."""
    values, paths, targets = {}, [], []
    for word in arguments:
        key, equals, text = word.partition("=")
        if word.startswith("-") or (hasattr(cls, word) and not Path(word).exists()):
            name = key.lstrip("-")
            value = text or ("True" if getattr(cls, name, None) is False else "VALUE")
            raise ConfigError(f"'{word}' is not of the form key=value, as in {name}={value}.")
        if not equals or Path(word).exists():
            paths.append(Path(word).expanduser())
        elif key.endswith("._target_") or (key == "env.id" and cls is ExportOptions):
            targets.append(word)
        else:
            values[key] = _text(text) if key in ("to", "metric") else _value(key, text)
    return build(cls, values), paths, targets


def parse_override(key: str, text: str) -> Override:
    """`text` in Hydra's grammar, whose parser is slow on deep nesting."""
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", text)
    depths = itertools.accumulate((c in "[{(") - (c in "]})") for c in unquoted)
    Size(f"'{key}'").add(1, depth=max(depths, default=0))
    return OverridesParser.create().parse_override(f"key={text}")


@functools.cache
def _defaults() -> dict[str, Any]:
    """The built-in files' values. Those of a user's files must not reach a run that has begun."""
    return ConfigFiles().compose({})


def _parse(key: str, text: str) -> Any:
    return _text(text) if key in _TEXT_KEYS else _value(key, text)


def _text(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text == "null" else text


def _value(key: str, text: str) -> Any:
    try:
        override = parse_override(key, text)
    except HydraException:
        if text.startswith(("[", "{", "'", '"')):
            raise ConfigError(f"'{key}': cannot read {text}. Is a bracket or quote open?") from None
        return text
    if override.is_sweep_override():
        as_list = "" if text.endswith(")") else f" If it takes a list, write [{text}]."
        raise ConfigError(f"'{key}={text}' names several values. {_SWEEP_HINT}{as_list}")
    return override.value()
