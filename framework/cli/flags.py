"""Reads Hydra's flags that say what to do with a config: run it, sweep over it, or print it."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.errors import ConfigError, suggest

_LONG = {"-c": "--cfg", "-i": "--info", "-p": "--package", "-m": "--multirun", "-r": "--run"}
_LONG |= {"-h": "--help", "--hydra-help": "--help"}
# Each may be followed by one of these words.
_SUBJECTS = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}
_SWITCHES = ("--help", "--multirun", "--run", "--resolve")


@dataclass(frozen=True)
class Flags:
    """Each flag that was given, under its long name, with its value or else with ""."""

    given: dict[str, str]
    others: list[str]  # the remaining arguments

    @property
    def only_prints(self) -> bool:
        return "--cfg" in self.given or "--info" in self.given


def read_flags(arguments: Sequence[str]) -> Flags:
    given, others, words = {}, [], list(arguments)
    while words:
        name, equals, text = (word := words.pop(0)).partition("=")
        flag = _LONG.get(name, name)
        if flag in _SWITCHES and not equals:
            given[flag] = ""
        elif flag == "--package":
            given[flag] = text if equals or not words else words.pop(0)
        elif flag in _SUBJECTS:
            if not equals and words and words[0].replace("-", "_").isidentifier():
                text = "" if words[0].startswith("-") else words.pop(0)
            if text and text not in _SUBJECTS[flag]:
                raise ConfigError(f"{flag} cannot be '{text}'. {suggest(text, _SUBJECTS[flag])}")
            given[flag] = text
        else:
            others.append(word)
    return Flags(given, others)


def refuse_conflicts(flags: Flags) -> None:
    for flag in flags.given.keys() & {"--resolve", "--package"}:
        if "--cfg" not in flags.given:
            raise ConfigError(f"{flag} says how to print the config, so it needs --cfg job.")
    for pair in ({"--cfg", "--info"}, {"--run", "--multirun"}):
        if pair <= flags.given.keys():
            raise ConfigError(f"Give {' or '.join(sorted(pair))}, and not both.")
