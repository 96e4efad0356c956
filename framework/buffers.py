"""Builds the buffer that a config asks for, after checking that it suits the agent and fits."""

import inspect
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from rich.filesize import decimal

from framework import randomness
from framework.actor import Actor
from framework.agent import Agent, Rollouts, Sequences
from framework.config.checks import refuse_unknown
from framework.config.schema import Config
from framework.config.targets import check_arguments, instantiate, locate_subclass
from framework.errors import ConfigError
from sheeprl_buffers import Buffer, EpisodeBuffer

DEFAULT_SIZE = 1_000_000
_OURS = ("buffer_size", "n_envs", "obs_keys", "memmap", "memmap_dir", "seed")


class BufferPlan:
    """Everything about a run's buffer that can be known before a file exists."""

    def __init__(self, config: Config, actor: Actor) -> None:
        self._config, self._agent = config, actor.agent
        self.cls: type[Buffer] = locate_subclass(config.buffer._target_, Buffer, "buffer._target_")
        self._options = _check_options(self.cls, config)
        self.rows = _count_rows(self.cls, config, actor.agent)
        self.n_bytes = self.rows * _row_bytes(actor)

    def check_room(self, parent: Path) -> None:
        """Refuse a buffer that cannot fit in memory or, if it is mapped, in `parent`."""
        if self._config.buffer.memmap:
            existing = next(path for path in (parent, *parent.absolute().parents) if path.exists())
            free, place = shutil.disk_usage(existing).free, f"on the disk of {parent}"
            remedy = "point buffer.memmap_dir to a larger disk"
        else:
            free, place, remedy = _free_memory(), "in memory", "set buffer.memmap=True"
        if self.n_bytes > free:
            raise ConfigError(
                f"A buffer of {self.rows:,} rows needs {decimal(self.n_bytes)}, and "
                f"{decimal(free)} is free {place}. Lower buffer.size, {remedy}, or make images "
                "smaller with env.screen_size or env.grayscale."
            )

    def build(self, memmap_dir: Path | None) -> Buffer:
        n_envs = self._config.env.num_envs
        arguments: dict[str, Any] = {
            "buffer_size": self.rows // (1 if issubclass(self.cls, EpisodeBuffer) else n_envs),
            "n_envs": n_envs,
            "obs_keys": tuple(self._agent.spaces.observations),
            "memmap": memmap_dir is not None,
            "memmap_dir": memmap_dir,
            "seed": randomness.derive(self._config.seed, "buffer"),
        }
        options = check_arguments(self.cls, self._options, "buffer", given=_OURS)
        try:
            return self.cls(**arguments, **options)
        except ValueError as error:
            if not self.cls.__module__.startswith("sheeprl_buffers"):
                raise  # the user's own code keeps its traceback
            raise ConfigError(f"'buffer': {error}") from None


def _check_options(cls: type[Buffer], config: Config) -> dict[str, Any]:
    known: dict[str, Any] = {}
    # A subclass that takes **kwargs hands them to its parent.
    for parent in (parent for parent in cls.__mro__ if "__init__" in vars(parent)):
        parameters = list(inspect.signature(parent).parameters.values())
        known |= {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    if missing := [name for name in _OURS if name not in known]:
        raise ConfigError(f"{cls.__name__} must take the arguments {missing}, or **kwargs.")
    allowed = known.keys() - _OURS | vars(config.buffer).keys() - {"options"}
    refuse_unknown(config.buffer.options, dict.fromkeys(allowed), "buffer.")
    return instantiate(config.buffer.options, "buffer")


def _count_rows(cls: type[Buffer], config: Config, agent: Agent) -> int:
    source, n_envs, name = agent.learns_from, config.env.num_envs, type(agent).__name__
    if isinstance(source, Rollouts):
        if issubclass(cls, EpisodeBuffer):
            raise ConfigError(
                f"{name} learns from the latest steps of every environment, in order, and "
                f"{cls.__name__} keeps and drops whole episodes. Use buffer=replay."
            )
        least = default = (source.steps + 1) * n_envs
    else:
        least = (source.length if isinstance(source, Sequences) else 2) * n_envs
        default = max(DEFAULT_SIZE, least)
    rows = config.buffer.size or default
    if rows < least:
        raise ConfigError(
            f"'buffer.size' is {rows}, and {name} needs at least {least} rows for {n_envs} "
            "environments to make a batch."
        )
    return math.ceil(rows / n_envs) * n_envs


def _row_bytes(actor: Actor) -> int:
    """Measured on a blank row, as only the agent knows what it adds to one."""
    rows = {
        key: np.zeros((actor.n_envs, *shape), np.uint8 if len(shape) == 3 else np.float32)
        for key, shape in actor.agent.spaces.observations.items()
    }
    state = actor.state
    with randomness.preserved():
        actions, extras = actor.act(rows | {"is_first": np.ones((actor.n_envs, 1), bool)}, False)
    actor.state = state
    reward_and_flags = 4 + 3
    return reward_and_flags + sum(a[0].nbytes for a in (actions, *rows.values(), *extras.values()))


def _free_memory() -> int:
    """What the system has, or less if a container or a job scheduler sets a limit."""
    free = int(psutil.virtual_memory().available)
    try:
        group = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    except OSError:
        return free
    folder = Path("/sys/fs/cgroup", group)
    for limit in (path / "memory.max" for path in (folder, *folder.parents)):
        if limit.is_file() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free
