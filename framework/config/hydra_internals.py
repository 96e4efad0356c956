"""Every private name of Hydra and OmegaConf that we use, each with the reason for it.

`pyproject.toml` holds both packages to one minor version. Before allowing another, check this file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.config_loader import ConfigLoader
from hydra.plugins.config_source import ConfigResult
from omegaconf import AnyNode, DictConfig
from omegaconf._utils import get_yaml_loader

from framework.config.limits import MAX_INCLUDES
from framework.errors import ConfigError


def make_loader(search_path: dict[str, str]) -> ConfigLoader:
    """Makes a loader that searches these places in order, each under its provider's name.

    `hydra.initialize` would not do. It makes the process's one global loader, and so fails inside
    a user's `@hydra.main`.
    """
    places = ConfigSearchPathImpl()
    for provider, place in search_path.items():
        places.append(provider, place)
    return ConfigLoaderImpl(places)


class Composed(NamedTuple):
    config: DictConfig
    choices: dict[str, str | None]  # the option taken from each group


def compose(
    loader: ConfigLoader,
    root: str | None,
    overrides: list[str],
    check: Callable[[ConfigResult], None],
) -> Composed:
    """Merges the files that `root` and `overrides` include, once each has passed `check`.

    `ConfigLoader.load_configuration` would not do. It follows files that include each other without
    any limit, and takes over twice as long, as it also composes Hydra's own config.
    """
    assert isinstance(loader, ConfigLoaderImpl)
    found, repository = _follow_defaults(loader, root, overrides, skip_missing=False)
    for included in found.defaults:
        check(repository.load_config(included.config_path))
    config = loader._compose_config_from_defaults_list(found.defaults, repository)
    return Composed(config, found.overrides.known_choices)


def list_defaults(loader: ConfigLoader, root: str, overrides: list[str]) -> DefaultsList:
    """Finds the files that `compose` would merge, passing over a group that has yet to be chosen.

    `ConfigLoader.compute_defaults_list` would not do, for the reasons that `compose` gives.
    """
    return _follow_defaults(loader, root, overrides, skip_missing=True)[0]


def _follow_defaults(
    loader: ConfigLoader, root: str | None, overrides: list[str], skip_missing: bool
) -> tuple[DefaultsList, Any]:
    assert isinstance(loader, ConfigLoaderImpl)
    parsed, repository = loader._parse_overrides_and_create_caching_repo(root, overrides)
    counting = cast(Any, _CountingRepository(repository))
    found = create_defaults_list(
        counting, root, parsed, prepend_hydra=False, skip_missing=skip_missing
    )
    return found, repository


class _CountingRepository:
    """Hydra's repository of files, which refuses to include more than `MAX_INCLUDES` of them."""

    def __init__(self, repository: Any) -> None:
        self._repository, self._count = repository, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._repository, name)

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._count += 1
        if self._count > 2 * MAX_INCLUDES:  # Hydra reads a file's header, and then its list
            raise ConfigError(f"The 'defaults' lists include more than {MAX_INCLUDES:,} files.")
        return self._repository.load_config(config_path)


def parse_yaml(text: str) -> Any:
    """Parses OmegaConf's dialect of YAML, in which `3e-4` is a number, into plain data.

    `OmegaConf.load` would not do. It builds its nodes before their depth can be checked, and takes
    a file of bare words for a key.
    """
    return yaml.load(text, get_yaml_loader())


def watched_node_class(on_read: Callable[[Any], None]) -> type[AnyNode]:
    """Makes a class of config values that call `on_read` with their content on every read.

    OmegaConf has no public way to count or limit the references that it follows.
    """

    class WatchedNode(AnyNode):
        def _value(self) -> Any:
            on_read(value := super()._value())
            return value

    return WatchedNode
