"""`--cfg` and `--info`: print a command's config, or where it comes from, and train nothing."""

from collections.abc import Iterator
from functools import reduce
from importlib.metadata import version
from operator import getitem
from typing import Any

import yaml
from hydra.core.default_element import DefaultsTreeNode, GroupDefault
from hydra.core.plugins import Plugins

from framework.cli.flags import Flags
from framework.cli.spelling import check_spelling
from framework.config.command import Command
from framework.config.nested import path_to
from framework.config.own_keys import own_keys
from framework.config.references import resolve, with_references


def print_configs(commands: list[Command], flags: Flags) -> None:
    """Prints what the flags ask for, of each command in turn."""
    if "--info" in flags.given:
        texts = [_info(command, flags.given["--info"] or "all") for command in commands]
    else:
        for command in commands:  # all of them, before the first imports torch
            check_spelling(command)
        texts = [_config_text(command, flags) for command in commands]
    print("---\n".join(texts), end="")


def _config_text(command: Command, flags: Flags) -> str:
    subject, package = flags.given["--cfg"], flags.given.get("--package", "_global_")
    config, values = _checked(command)
    # A bare `--cfg` is ours, and shows the values that a run would use.
    if subject and "--resolve" not in flags.given:
        config = with_references(config, values) | {key: values[key] for key in own_keys(values)}
        hydra = values["hydra"]
    else:
        hydra = resolve(values, ["hydra"]) if subject in ("hydra", "all") else None
    shown = {"hydra": {"hydra": hydra}, "all": {"hydra": hydra} | config}.get(subject, config)
    if package == "_global_":
        return _as_yaml(shown)
    part = reduce(getitem, path_to(shown, package), shown)
    is_nested = isinstance(part, dict | list)
    return f"# @package {package}\n{_as_yaml(part)}" if is_nested else f"{part}\n"


def _checked(command: Command) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the config that the run would have, and the values that it is made of."""
    from framework.checkpoint.checkpoint_folder import find_checkpoint
    from framework.checkpoint.saved_config import resumed_config
    from framework.training.start import check_config

    if command.source is None:
        return check_config(command.config()).to_dict(), command.values()
    checkpoint = find_checkpoint(command.source, with_buffers=False)
    config = resumed_config(checkpoint, command.source, command)
    return check_config(config).to_dict(), command.values(checkpoint.config())


def _info(command: Command, subject: str) -> str:
    """It checks no key, so that it helps with a config that is refused."""
    found = command.files.defaults_list(command.choices)
    sections = {
        "plugins": ("Installed Hydra Plugins", _plugins),
        "searchpath": ("Config search path", lambda: _search_path(command)),
        "defaults-tree": ("Defaults Tree", lambda: "".join(_tree(found.defaults_tree))),
        "defaults": ("Defaults List", lambda: _defaults(found.defaults)),
        "config": ("Config", lambda: _as_yaml(_without_hydra(command.values()))),
    }
    names = {"all": list(sections), "config": list(sections)[1:]}.get(subject, [subject])
    parts = [f"Hydra {version('hydra-core')}\n"] * (subject == "all")
    parts += [
        f"{title}\n{'*' * len(title)}\n{text()}" for title, text in map(sections.__getitem__, names)
    ]
    return "\n".join(parts)


def _plugins() -> str:
    plugins = Plugins.instance().discover()
    return "".join(sorted({f"{plugin.__module__}.{plugin.__name__}\n" for plugin in plugins}))


def _search_path(command: Command) -> str:
    rows = [(source.provider, source.full_path()) for source in command.files.loader.get_sources()]
    return _table([("Provider", "Search path"), *rows])


def _defaults(defaults: list[Any]) -> str:
    """Lists the files in the order in which they are merged."""
    rows = [(each.config_path, each.package, each.parent or "") for each in defaults]
    return _table([("Config path", "Package", "Parent"), *rows])


def _tree(tree: Any, indent: str = "") -> Iterator[str]:
    node, children = (
        (tree.node, tree.children) if isinstance(tree, DefaultsTreeNode) else (tree, [])
    )
    if node.is_virtual():
        yield from (line for child in children or () for line in _tree(child))
        return
    name = "_self_" if node.is_self() else node.get_config_path()
    if isinstance(node, GroupDefault):
        name = f"{node.get_override_key()}: {node.get_name() or 'null'}"
    yield f"{indent}{name}{':' * bool(children)}\n"
    for child in children or ():
        yield from _tree(child, indent + "  ")


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


def _without_hydra(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "hydra"}


def _as_yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False)
