"""A command line, and the config that it gives by itself or on top of a saved one."""

import copy
import functools
import re
from typing import Any, NamedTuple

from framework.config.checks import build, convert
from framework.config.files import GROUPS, ConfigFiles, check_groups
from framework.config.grammar import SWEEP_HINT, TEXT_KEYS, parse_text, parse_value, split_config_dir
from framework.config.limits import Size
from framework.config.mappings import Given, Overrides, as_words
from framework.config.nested import assign, copy_key, keep_known, merge, path_to, remove
from framework.config.options import EvalOptions
from framework.config.references import escape, resolve
from framework.config.schema import Config
from framework.config.targets import constructor_arguments, find_targets, locate
from framework.errors import ConfigError, suggest

COMMANDS = ("eval", "plot", "inspect", "export")
# The key that names a group's class or environment, for which its other keys are meant.
_DEFINING_KEYS = {"algo": "_target_", "buffer": "_target_", "env": "id"}
_EVAL_KEYS = ("eval.episodes", "eval.seed", "eval.max_episode_steps", "num_threads")
_RESUME = "checkpoint.resume_from"
_NO_SUCH_COMMAND = {
    "train": "Leave it out: training is the default.",
    "resume": "To resume, write checkpoint.resume_from=PATH.",
}


class _Override(NamedTuple):
    """One `key=value` of the command line or, if it `removes`, a `~key` or `~key=value`."""

    key: str
    removes: bool
    value: Any


class Command:
    """The parsed arguments of a command that builds a config.

    `choices` are the options named for config groups, as in `buffer=episode`. `edits` are the
    values given to keys, as in `algo.lr=1e-3`. `arguments` are the command's words, also if it was
    given a dict or a Hydra config, and make the same command again.
    """

    def __init__(self, arguments: Overrides) -> None:
        self.arguments = as_words(arguments)
        config_dir, words = split_config_dir(self.arguments)
        self.choices: dict[str, str] = {}
        self.edits: dict[str, Any] = {}
        self._overrides: list[_Override] = []
        self._is_repeated = False
        for word in words:
            name, equals, text = word.partition("=")
            key = name.lstrip("+~")
            if name.startswith("~"):
                self._overrides.append(_Override(key, True, _parse(key, word) if equals else None))
            elif not equals or name.startswith("-"):
                hint = _NO_SUCH_COMMAND.get(word, "See --help.")
                raise ConfigError(f"'{word}' is not of the form key=value. {hint}")
            elif key.startswith("choices"):
                raise ConfigError(f"'{key}' only records a choice, such as buffer=episode.")
            elif key.startswith(("hydra/", "hydra.")):
                raise ConfigError(f"'{key}' is for sweeps. To run one, add -m.")
            elif key in (*GROUPS, "env.id") and "," in text:
                raise ConfigError(f"'{word}' names several values. {SWEEP_HINT}")
            elif key in GROUPS:
                self.choices[key] = text
            else:
                self.edits[key] = _parse(key, word)
                self._add_edit(_Override(key, False, self.edits[key]))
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
        return [each.key for each in self._overrides if each.removes]

    def repeated(self) -> "Command":
        """Returns this command as it applies to a saved config that already has its overrides.

        A requeued job must not remove a second wrapper, say. So only the keys that say where to
        read and write are applied again, and those that read environment variables.
        """
        again = copy.copy(self)
        again._is_repeated = True
        return again

    def config(self, saved: dict[str, Any] | None = None) -> Config:
        """Builds the config of a new run or, given a checkpoint's config, of a resumed one."""
        values = self._values_of_new_run() if saved is None else self._values_of_resumed_run(saved)
        if "_target_" not in convert(dict, values.get("algo", {}), "algo"):
            experiments = ", ".join(self.files.options("exp"))
            raise ConfigError(f"Choose an experiment with exp=NAME: {experiments}.")
        self._choose_id_or_factory(values["env"])
        return Config.from_dict(resolve(values))

    def named_code(self) -> list[Any]:
        """Lists the `env.id` and every `_target_` that the user names, here or in chosen files."""
        files = self.files.compose(self.choices)
        named = [value for key, value in self.edits.items() if key.endswith("._target_")]
        named += [target for _, target in find_targets([self.edits, files])]
        return [*named, self.edits.get("env.id", files["env"].get("id"))]

    def take_eval_options(self) -> EvalOptions:
        """Takes out the options of `eval`. What stays in this command overrides the config."""
        names = vars(EvalOptions()).keys()
        options = build(EvalOptions, {key: self.edits.pop(key) for key in names & self.edits})
        self._overrides = [
            each for each in self._overrides if each.removes or each.key in self.edits
        ]
        for key in (*self.edits, *self.removals, *self.choices):
            is_about_env = key.split(".")[0] == "env" or key.endswith("._target_")
            if not is_about_env and key not in _EVAL_KEYS:
                raise ConfigError(f"eval does not take '{key}'. {suggest(key, [*names, 'env.*'])}")
        return options

    def _choose_id_or_factory(self, env: dict[str, Any]) -> None:
        """An environment that the command names replaces the factory of a file or a checkpoint."""
        if not (isinstance(env, dict) and env.get("make")):
            return
        names_factory = any(key.startswith("env.make") for key in self.edits)
        chosen = self.files.inherited("env", self.choices["env"]) if "env" in self.choices else {}
        if not names_factory and ("env.id" in self.edits or (chosen and not chosen.get("make"))):
            env["make"] = None
        elif env.get("id") == "???":
            env["id"] = None

    def _add_edit(self, edit: _Override) -> None:
        """Adds an edit, which replaces the key's earlier ones back to the last removal."""
        for i, each in reversed(list(enumerate(self._overrides))):
            if each.removes:
                break
            if each.key == edit.key:
                self._overrides[i] = edit
        self._overrides.append(edit)

    def _values_of_new_run(self) -> dict[str, Any]:
        values = self.files.compose(self.choices)
        self._apply_choices(values, self.choices, None)
        self._apply_overrides(values, self._overrides)
        return values

    def _values_of_resumed_run(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Applies this command to a saved config.

        With `resume_from=auto`, the overrides are those that start the run. They refer to the
        config files, as `~env.wrappers.0` does to the first wrapper there. So each key takes the
        value that it would have in a new run.
        """
        Size("The saved config").add_all(saved)
        # A key that is newer than the checkpoint has its default.
        values = merge(copy.deepcopy(_defaults()), escape(saved))
        check_groups(values)
        choices, overrides = self.choices, self._overrides
        if self._is_repeated:
            choices, overrides = {}, [each for each in overrides if self._is_read_anew(each)]
            for key in self.removals:  # or the default would be back
                copy_key(escape(saved), values, key)
        if not self._also_starts_the_run():
            self._apply_choices(values, choices, saved)
            self._apply_overrides(values, overrides)
            return values
        changed = {group: new for group, new in choices.items() if new != values["choices"][group]}
        self._apply_choices(values, changed, saved)
        new_run = self._values_of_new_run()
        for each in overrides:
            copy_key(new_run, values, each.key)
        return values

    def _is_read_anew(self, each: _Override) -> bool:
        reads_variable = "${oc.env:" in str(self.edits.get(each.key))
        return not each.removes and (reads_variable or each.key in ("run_dir", _RESUME))

    def _also_starts_the_run(self) -> bool:
        """Whether the command has `resume_from=auto`, or its files say where to resume from."""
        if _RESUME in self.edits or not self.choices:
            return self.edits.get(_RESUME) == "auto"
        return bool(self.files.compose(self.choices)["checkpoint"].get("resume_from"))

    def _apply_choices(
        self, values: dict[str, Any], choices: dict[str, str], saved: dict[str, Any] | None
    ) -> None:
        for group, option in choices.items():
            if group != "exp":
                values[group] = self._group_values(group, option, values, saved)
            values["choices"][group] = option
        if "buffer._target_" in self.edits:  # the options of the class that it replaces must go
            cls = locate(self.edits["buffer._target_"], "buffer._target_")
            known = {"_target_", *self.files.own("config")["buffer"], *constructor_arguments(cls)}
            values["buffer"] = keep_known(values["buffer"], dict.fromkeys(known))

    def _apply_overrides(self, values: dict[str, Any], overrides: list[_Override]) -> None:
        for key, removes, value in overrides:
            if not removes:
                assign(values, key, escape(value) if key in TEXT_KEYS else value)
                continue
            path = path_to(values, key)
            if value is not None and (found := resolve(values, path)) != value:
                raise ConfigError(f"Cannot remove '{key}': it is {found!r}, not {value!r}.")
            remove(values, key)

    def _group_values(
        self, group: str, option: str, values: dict[str, Any], saved: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Returns a group's values, with `option` winning over the experiment or saved config."""
        inherited = self.files.inherited(group, option)
        differs_from_saved = saved is not None and saved["choices"][group] != option
        winning = inherited if differs_from_saved else self.files.own(f"{group}/{option}")
        current, defining_key = values[group], _DEFINING_KEYS.get(group)
        if defining_key in inherited:
            winning[defining_key] = inherited[defining_key]
            experiment = {name: self.choices[name] for name in self.choices if name == "exp"}
            replaced = (saved or self.files.compose(experiment))[group].get(defining_key)
            if replaced != inherited[defining_key]:
                # Settings made for one class or environment must not reach another.
                current = merge(keep_known(current, self.files.own("config")[group]), inherited)
        return merge(current, winning)


@functools.cache
def _defaults() -> dict[str, Any]:
    """Returns the built-in defaults. A user's files must not reach a run that has begun."""
    return ConfigFiles().compose({})


def _parse(key: str, word: str) -> Any:
    if isinstance(word, Given):
        return word.value
    text = word.partition("=")[2]
    return parse_text(text) if key in TEXT_KEYS else parse_value(key, text)
