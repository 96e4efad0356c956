"""Reads the config groups with Hydra: the user's files first, then the built-in ones."""

import codecs
import reprlib
import warnings
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from framework.config.checks import convert
from framework.config.limits import MAX_INCLUDES, Size, read_yaml
from framework.errors import ConfigError, suggest

GROUPS = ("exp", "algo", "env", "buffer", "checkpoint", "fabric", "logger")
# PyYAML lets Python's own errors through, as for `!!int x`.
_MISREAD = (yaml.YAMLError, OmegaConfBaseException, AttributeError, LookupError, ValueError)


class UserFiles(FileConfigSource):
    """A `--config-dir`, whose files may come from any editor."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        # A user's own top-level `config.yaml` must not replace ours.
        return "/" in config_path and bool(super().is_config(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            data = read_yaml(path)
            is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
            values = yaml.load(text, get_yaml_loader())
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
        except _MISREAD as error:
            raise ConfigError(f"{path} is not valid YAML in UTF-8: {error}") from None
        if config_path.startswith("exp/"):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, f"user://{self.path}", config, header)


class ConfigFiles:
    """A loader of its own, so that it also works inside someone else's Hydra application."""

    def __init__(self, config_dir: str | None = None) -> None:
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise ConfigError(f"--config-dir: there is no folder '{config_dir}'.")
            search_path.append("user", f"user://{Path(config_dir).resolve()}")
        search_path.append("main", "pkg://framework.configs")
        search_path.append("schema", "structured://")
        setup_globals()
        Plugins.instance().register(UserFiles)
        self.loader = ConfigLoaderImpl(search_path)

    def options(self, group: str) -> list[str]:
        with warnings.catch_warnings(action="ignore"):  # Hydra warns on seeing a `.yml`
            return self.loader.get_group_options(group)

    def has(self, group: str, option: str) -> bool:
        return bool(option) and self.loader.repository.config_exists(f"{group}/{option}")

    def compose(self, choices: dict[str, str]) -> dict[str, Any]:
        """The whole config for these options of the groups, with interpolations unresolved."""
        overrides = [f"{group}='{name}'" for group, name in choices.items()]
        config, taken = self._load("config", overrides)
        if "choices" in config:
            raise ConfigError(
                "'choices' only records the choices. A file makes them in 'defaults'."
            )
        check_groups(config)
        return {"choices": {group: taken.get(group) for group in GROUPS}} | config

    def inherited(self, group: str, option: str) -> dict[str, Any]:
        """What an option sets, together with the files in its defaults list."""
        return convert(dict, self._load(None, [f"+{group}='{option}'"])[0].get(group) or {}, group)

    def own(self, name: str) -> dict[str, Any]:
        """What one file, such as `buffer/episode`, sets by itself in its group."""
        result = self.loader.repository.load_config(name)
        assert result is not None
        values = _plain(result.config)
        is_global = "/" in name and result.header["package"] == "_global_"
        return values.get(name.partition("/")[0], {}) if is_global else values

    def _load(self, root: str | None, overrides: list[str]) -> tuple[dict[str, Any], Any]:
        """The values, and each group's option. Hydra's own config would triple the time."""
        try:
            files: Any
            parsed, files = self.loader._parse_overrides_and_create_caching_repo(root, overrides)
            found = create_defaults_list(
                cast(Any, _Counted(files)), root, parsed, prepend_hydra=False, skip_missing=False
            )
            size = Size("The config, with the files that it includes,")
            for included in found.defaults:
                size.add_all(_plain(files.load_config(included.config_path).config))
            config = self.loader._compose_config_from_defaults_list(found.defaults, files)
            return _plain(config), found.overrides.known_choices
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


class _Counted:
    """Hydra's repository of files, where files that include each other cannot multiply for ever."""

    def __init__(self, repository: Any) -> None:
        self._repository, self._count = repository, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._repository, name)

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._count += 1
        if self._count > 2 * MAX_INCLUDES:  # Hydra reads a file's header, and then its list
            raise ConfigError(f"The 'defaults' lists include more than {MAX_INCLUDES:,} files.")
        return self._repository.load_config(config_path)


def check_groups(values: dict[str, Any]) -> None:
    for group in GROUPS[1:]:
        convert(dict, values.get(group), group)  # a bare `algo:` in a file makes it null


def _plain(config: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))
