"""The factory that a caller gives to `framework.train(env=...)`.

No checkpoint can hold a function, so the config has only the word `from_python` in its place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from framework.config.mappings import as_words
from framework.config.schema import EnvConfig
from framework.config.targets import locate
from framework.errors import ConfigError

Factory = Callable[..., Any]

FROM_PYTHON = "from_python"
FACTORY: ContextVar[Factory | None] = ContextVar("factory", default=None)


@contextmanager
def giving(env: str | Factory | None) -> Iterator[list[str]]:
    """Yields the overrides that stand for `env`, and which hold inside `with`."""
    if env is None or isinstance(env, str):
        overrides = {} if env is None else {"env.id": env, "env.make": None}
    elif callable(env):
        overrides = {"env.make._target_": FROM_PYTHON}
    else:
        raise ConfigError(
            f"'env' must be a Gymnasium id or a factory, and not a {type(env).__name__}: a run "
            "builds several environments. Write env=lambda: MyEnv(...)."
        )
    token = FACTORY.set(env if callable(env) else None)
    try:
        yield as_words(overrides)
    finally:
        FACTORY.reset(token)


def find_factory(config: EnvConfig) -> Factory:
    """The factory of a config that has `env.make`."""
    if config.id != FROM_PYTHON:
        return locate(config.id, "env.make._target_")
    if (factory := FACTORY.get()) is None:
        raise ConfigError(
            "This run's environment came from Python, and no checkpoint holds it. Give it again, "
            "as in framework.train(..., env=make_env). On the command line, name it with "
            "env.make._target_=module.make_env."
        )
    return factory
