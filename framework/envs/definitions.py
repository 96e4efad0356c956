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
from framework.envs import given
from framework.envs.suites import load_suite
from framework.errors import ConfigError

_MAIN = "__main__"


class ByValue:
    """Arrives in a spawned process as `value` itself, even if that is a lambda or a notebook's."""

    def __init__(self, value: Any, name: str) -> None:
        self._value, self._name = value, name

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (cloudpickle.dumps(self._value),)
        except Exception as error:
            raise ConfigError(
                f"'{self._name}' cannot be sent to another process: {error}. Define it in a "
                "module, and open files and connections only once it is called."
            ) from None


class WithDefinitions:
    """Wraps a child process's `work`, so that the child first gets what the config refers to.

    That is the environments' registrations or the caller's factory, and the objects that the config
    names in `__main__`. A forked child has them already, and nothing is pickled for it.
    """

    def __init__(self, work: Callable[..., Any], config: Config) -> None:
        self._work, self._config = work, config
        self._error: ConfigError | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._error:
            raise self._error
        return self._work(*arguments)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._work, self._config, ByValue(given.FACTORY.get(), "env"), *self._packed

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Define the objects before the child unpickles its arguments, which may need them."""
        self._work, self._config, factory, *definitions = state
        self._error = None
        given.FACTORY.set(factory)
        try:
            _define(*definitions)
        except ConfigError as error:  # there is no line to the parent yet
            self._error = error

    @cached_property
    def _packed(self) -> tuple[list[str], list[str], bytes | str]:
        """The ids and the names to send, and their pickle or the reason why there is none."""
        targets = [str(target) for _, target in find_targets(self._config.to_dict())]
        specs = {}
        for env in self._config.env, self._config.eval_env():
            module, _, env_id = env.id.rpartition(":")
            if module in ("", _MAIN) and env_id in gym.registry:
                spec = specs[env_id] = gym.registry[env_id]
                entry_points = spec.entry_point, spec.vector_entry_point
                targets += [
                    each.replace(":", ".") for each in entry_points if isinstance(each, str)
                ]
        main = vars(sys.modules[_MAIN])
        objects = {name: main[name] for name in list(main) if f"{_MAIN}.{name}" in targets}
        try:
            packed: bytes | str = cloudpickle.dumps((specs, objects))
        except Exception as error:  # no matter, if the child can import them
            packed = str(error)
        return list(specs), list(objects), packed


def _define(env_ids: list[str], names: list[str], packed: bytes | str) -> None:
    """Add what this child lacks. What it defined itself, by importing a script again, stays."""
    main = vars(sys.modules[_MAIN])
    for env_id in env_ids:
        load_suite(env_id)
    try:
        if isinstance(packed, str):
            raise pickle.PicklingError(packed)
        specs, objects = pickle.loads(packed)
    except Exception as error:
        lacks = [f"{_MAIN}.{name}" for name in names if name not in main]
        if lacks := lacks + [env_id for env_id in env_ids if env_id not in gym.registry]:
            raise ConfigError(
                f"A child process can neither import nor unpickle {', '.join(lacks)}: {error}. "
                "Define it in a module, and name that, as in env.id=module:Name-v0."
            ) from None
        return
    main.update({name: objects[name] for name in names if name not in main})
    for env_id, spec in specs.items():
        own = gym.registry.get(env_id)
        if own is None or isinstance(own.entry_point, str):
            gym.registry[env_id] = spec
