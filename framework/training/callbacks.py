"""A run's callbacks: checking them, calling their hooks, and saving their state."""

import inspect
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_fabric import Fabric

from framework.config.hooks import HOOKS, has_hook
from framework.config.schema import Config
from framework.config.targets import instantiate
from framework.errors import ConfigError, suggest
from framework.state import randomness
from framework.state.stateful import has_state_dict

log = logging.getLogger(__name__)


class Callbacks:
    """Calls ours, the config's, the caller's, and then those of `fabric.callbacks`.

    Attributes:
        given: Those that came from Python.
        of_user: All but ours.
    """

    def __init__(
        self, ours: Sequence[Any], config: Config, given: Sequence[Any], fabric: Fabric
    ) -> None:
        own = [*_from_config(config), *given]
        for callback in own:
            _check(callback, "callbacks", by_name=False)
        for callback in fabric._callbacks:
            _check(callback, "fabric.callbacks", by_name=True)
        self.given, self.of_user = given, [*own, *fabric._callbacks]
        self._ours, self._called, self._fabric = ours, [*ours, *own], fabric

    def have(self, hook: str) -> bool:
        return any(hasattr(callback, hook) for callback in (*self._ours, *self.of_user))

    def call(self, hook: str, **arguments: Any) -> None:
        """Fabric passes arguments by name. Other callbacks may call them what they like."""
        for callback in self._called:
            if method := getattr(callback, hook, None):
                method(*arguments.values())
        self._fabric.call(hook, **arguments)

    def state_dict(self) -> dict[str, Any]:
        return {"ours": _states(self._ours), "of_user": _states(self.of_user)}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of the user's callbacks that were saved, and are missing now."""
        for callbacks, saved in (self._ours, state["ours"]), (self.of_user, state["of_user"]):
            for name, callback in _by_name(callbacks).items():
                if saved.get(name) is not None and has_state_dict(callback):
                    callback.load_state_dict(saved[name])
        return [name for name in state["of_user"] if name not in _by_name(self.of_user)]


def _from_config(config: Config) -> list[Any]:
    for i, entry in enumerate(config.callbacks):
        if "_target_" not in entry:
            raise ConfigError(f"'callbacks.{i}' needs a _target_, such as module.Callback.")
    with randomness.preserved():  # so that the run is the same as with callbacks from Python
        return instantiate(config.callbacks, "callbacks")


def _check(callback: Any, key: str, by_name: bool) -> None:
    if isinstance(callback, type):
        raise ConfigError(f"'{key}' takes objects, not classes. Write {callback.__name__}().")
    name = type(callback).__name__
    if not (by_name or has_hook(callback)):  # Fabric's may serve other callers of `fabric.call`
        raise ConfigError(f"'{key}': a {name} has none of the hooks {', '.join(HOOKS)}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ConfigError(f"'{key}': {name} needs both state_dict and load_state_dict.")
    for hook, names in HOOKS.items():
        if (method := getattr(callback, hook, None)) and not _takes(method, names, by_name):
            raise ConfigError(f"'{key}': {name}.{hook} must take ({', '.join(names)}).")
    for method in dir(type(callback)):
        if method.startswith("on_") and method not in HOOKS:
            log.warning("%s.%s is no hook of a run. %s", name, method, suggest(method, HOOKS))


def _takes(method: Any, names: Sequence[str], by_name: bool) -> bool:
    try:
        signature = inspect.signature(method)
        if by_name:  # Fabric passes only those that it asks for
            signature.bind(**{name: None for name in names if name in signature.parameters})
        else:
            signature.bind(*names)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in function may have no signature
    return True


def _by_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    """A state belongs to a class, so that callbacks may be added, moved or put in another order."""
    named, counts = {}, Counter[str]()
    for callback in callbacks:
        counts[name := type(callback).__name__] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return named


def _states(callbacks: Iterable[Any]) -> dict[str, Any]:
    return {
        name: callback.state_dict() if has_state_dict(callback) else None
        for name, callback in _by_name(callbacks).items()
    }
