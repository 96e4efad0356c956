"""Reads the config groups with Hydra: the user's files first, then the built-in ones."""

import codecs
import copy
import os
import reprlib
import warnings
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config import hydra_internals
from framework.config.checks import convert
from framework.config.limits import Size, read_yaml
from framework.errors import ConfigError, suggest

GROUPS = ("exp", "algo", "env", "buffer", "checkpoint", "fabric", "logger")
# PyYAML lets Python's own errors through, as for `!!int x`.
_YAML_ERRORS = (yaml.YAMLError, OmegaConfBaseException, AttributeError, LookupError, ValueError)
_BUILT_IN = "main"  # the provider of the files in `configs/`

_Composition = tuple[dict[str, Any], dict[str, str | None]]  # the values, and each group's option
# One command composes several times, and a sweep for every job. A user's files may be edited in
# between, so only what is made of built-in files alone is kept.
_built_in_compositions: dict[tuple[str | None, ...], _Composition] = {}


class UserFiles(ConfigSource):
    """The Hydra plugin that reads a `--config-dir`, whose files may come from any editor."""

    @staticmethod
    def scheme() -> str:
        return "user"

    # `os.path` says no where `Path` would raise, as for a name that is too long.
    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(Path(self.path, config_path))  # noqa: PTH112

    def is_config(self, config_path: str) -> bool:
        path = Path(self.path, self._normalize_file_name(config_path))
        # A user's own top-level `config.yaml` must not replace ours.
        return "/" in config_path and os.path.isfile(path)  # noqa: PTH113

    def available(self) -> bool:
        return self.is_group("")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: list[str] = []
        for path in Path(self.path, config_path).iterdir():
            relative = Path(config_path, path.name).as_posix()
            self._list_add_result(names, relative, path.name, results_filter)
        return sorted(set(names))

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            data = read_yaml(path)
            is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
            values = hydra_internals.parse_yaml(text)
            if not isinstance(values, dict | None):
                found = "a list" if isinstance(values, list) else reprlib.repr(values)
                raise ConfigError(
                    f"{path} must hold keys and values, such as seed: 1, not {found}."
                )
            Size(str(path)).add_all(values)
            config, header = OmegaConf.create(values or {}), self._get_header_dict(text)
        except ConfigError:
            raise
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except _YAML_ERRORS as error:
            raise ConfigError(f"{path} is not valid YAML in UTF-8: {error}") from None
        if config_path.startswith("exp/"):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, f"user://{self.path}", config, header)


class ConfigFiles:
    """The options of every config group. It leaves alone the Hydra of a script that calls us."""

    def __init__(self, config_dir: str | None = None) -> None:
        search_path = {"hydra": "pkg://hydra.conf"}
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise ConfigError(f"--config-dir: there is no folder '{config_dir}'.")
            search_path["user"] = f"user://{Path(config_dir).resolve()}"
        search_path |= {_BUILT_IN: "pkg://framework.configs", "schema": "structured://"}
        setup_globals()
        Plugins.instance().register(UserFiles)
        self.loader = hydra_internals.make_loader(search_path)
        self._has_user_files = config_dir is not None

    def options(self, group: str) -> list[str]:
        with warnings.catch_warnings(action="ignore"):  # Hydra warns on seeing a `.yml`
            return self.loader.get_group_options(group)

    def has(self, group: str, option: str) -> bool:
        return bool(option) and self._source_of(f"{group}/{option}") is not None

    def compose(self, choices: dict[str, str]) -> dict[str, Any]:
        """Returns the whole config for these options, with its references unresolved."""
        overrides = [f"{group}='{name}'" for group, name in choices.items()]
        config, taken = self._load("config", overrides)
        if "choices" in config:
            raise ConfigError(
                "'choices' only records the choices. A file makes them in 'defaults'."
            )
        check_groups(config)
        return {"choices": {group: taken.get(group) for group in GROUPS}} | config

    def inherited(self, group: str, option: str) -> dict[str, Any]:
        """Returns what an option sets, together with the files in its defaults list."""
        return convert(dict, self._load(None, [f"+{group}='{option}'"])[0].get(group) or {}, group)

    def own(self, name: str) -> dict[str, Any]:
        """Returns what one file, such as `buffer/episode`, sets by itself in its group."""
        source = self._source_of(name)
        assert source is not None
        result = source.load_config(name)
        values = _plain(result.config)
        values.pop("defaults", None)
        is_global = "/" in name and result.header["package"] == "_global_"
        return values.get(name.partition("/")[0], {}) if is_global else values

    def _source_of(self, name: str) -> ConfigSource | None:
        return next((each for each in self.loader.get_sources() if each.is_config(name)), None)

    def _load(self, root: str | None, overrides: list[str]) -> _Composition:
        """Composes the file `root`, or nothing, with the options that `overrides` choose."""
        key = root, *overrides
        if key in _built_in_compositions and not self._has_user_files:
            return copy.deepcopy(_built_in_compositions[key])
        size, providers = Size("The config, with the files that it includes,"), set()

        def count(file: ConfigResult) -> None:
            size.add_all(_plain(file.config))
            providers.add(file.provider)

        try:
            config, choices = hydra_internals.compose(self.loader, root, overrides, count)
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            hint = suggest(name, self.options(group))
            raise ConfigError(f"There is no config file '{group}/{name}.yaml'. {hint}") from None
        except ConfigError:
            raise
        except RecursionError:
            raise ConfigError(
                "A config file includes itself. A file with a built-in option's name replaces "
                "that option, so give yours another name to build on it."
            ) from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise ConfigError(f"The config files do not compose: {error}") from None
        composition = _plain(config), choices
        if providers == {_BUILT_IN}:
            _built_in_compositions[key] = copy.deepcopy(composition)
        return composition


def check_groups(values: dict[str, Any]) -> None:
    """Refuses a config in which a group, such as `algo`, is not a mapping."""
    for group in GROUPS[1:]:
        convert(dict, values.get(group), group)  # a bare `algo:` in a file makes it null


def _plain(config: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))
