"""Sends a spawned process the definitions that it could not import, such as a notebook's."""

import pickle
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym

from framework.config.schema import Config
from framework.config.targets import find_targets
from framework.envs.suites import load_suite
from framework.errors import ConfigError

_MAIN = "__main__"


class WithDefinitions:
    """Wraps a child process's `work`, so that the child first gets what the config refers to.

    That is the environment's registration, and the objects that the config names in `__main__`.
    A forked child has them already, and nothing is pickled for it.
    """

    def __init__(self, work: Callable[..., Any], config: Config) -> None:
        self._work, self._config = work, config
        self._error: ConfigError | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._error:
            raise self._error
        return self._work(*arguments)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._work, self._config, *self._packed

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Define the objects before the child unpickles its arguments, which may need them."""
        self._work, self._config, *definitions = state
        self._error = None
        try:
            _define(*definitions)
        except ConfigError as error:  # there is no line to the parent yet
            self._error = error

    @cached_property
    def _packed(self) -> tuple[str, list[str], bytes | str]:
        """The id and the names to send, and their pickle or the reason why there is none."""
        module, _, env_id = self._config.env.id.rpartition(":")
        spec = gym.registry.get(env_id) if module in ("", _MAIN) else None
        targets = [str(target) for _, target in find_targets(self._config.to_dict())]
        for entry_point in (spec.entry_point, spec.vector_entry_point) if spec else ():
            if isinstance(entry_point, str):
                targets.append(entry_point.replace(":", "."))
        main = vars(sys.modules[_MAIN])
        objects = {name: main[name] for name in list(main) if f"{_MAIN}.{name}" in targets}
        try:
            packed: bytes | str = cloudpickle.dumps((spec, objects))
        except Exception as error:  # no matter, if the child can import them
            packed = str(error)
        return env_id if spec else "", list(objects), packed


def _define(env_id: str, names: list[str], packed: bytes | str) -> None:
    """Add what this child lacks. What it defined itself, by importing a script again, stays."""
    main = vars(sys.modules[_MAIN])
    load_suite(env_id)
    try:
        if isinstance(packed, str):
            raise pickle.PicklingError(packed)
        spec, objects = pickle.loads(packed)
    except Exception as error:
        lacks = [f"{_MAIN}.{name}" for name in names if name not in main]
        if lacks := lacks + [env_id] * bool(env_id and env_id not in gym.registry):
            raise ConfigError(
                f"A child process can neither import nor unpickle {', '.join(lacks)}: {error}. "
                "Define it in a module, and name that, as in env.id=module:Name-v0."
            ) from None
        return
    main.update({name: objects[name] for name in names if name not in main})
    own = gym.registry.get(env_id)
    if spec and (own is None or isinstance(own.entry_point, str)):
        gym.registry[env_id] = spec
