"""Errors whose message says it all, so that the command line shows them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

_OTHER_NAMES = {"learning_rate": "lr", "n_envs": "num_envs", "n_steps": "rollout_steps"}


class FrameworkError(Exception):
    """A run cannot start or go on, for a reason that the message explains."""


class ConfigError(FrameworkError, ValueError):
    """A setting is wrong."""


class UnavailableError(ConfigError):
    """A setting needs something that this machine lacks, and another may have."""


class CheckpointError(FrameworkError):
    """A checkpoint is missing, or cannot be read or written."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were written."""


class UnreadableBufferError(CheckpointError):
    """A buffer could not be restored. Verifying its checkpoint tells why."""


class ActorError(FrameworkError):
    """An actor's process has failed or died."""


class LostRankError(FrameworkError):
    """Another rank no longer answers, and has most likely reported why."""


def suggest(wrong: object, choices: Iterable[object]) -> str:
    """A sentence or two that lead from a wrong name to the valid ones."""
    names = sorted(map(str, choices))
    by_lower_case = {name.lower(): name for name in names}
    by_lower_case |= {other: ours for other, ours in _OTHER_NAMES.items() if ours in names}
    close = difflib.get_close_matches(str(wrong).lower(), by_lower_case, n=1)
    hints = [f"Did you mean '{by_lower_case[close[0]]}'?"] if close else []
    if 0 < len(names) <= 30:
        hints.append(f"The choices are: {', '.join(names)}.")
    return " ".join(hints)


def check_extra(extra: str, user: str, *modules: str) -> None:
    if not all(find_spec(module.partition(".")[0]) for module in modules):
        command = f'pip install "sheeprl-buffers[{extra}]"'
        raise UnavailableError(f"{user} needs the '{extra}' extra. Install it with: {command}")


def require(module: str, extra: str, user: str) -> Any:
    """Import a module that one of our extras installs."""
    check_extra(extra, user, module)
    return importlib.import_module(module)
