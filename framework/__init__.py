"""Train, resume and use reinforcement-learning agents. Start with `python -m framework --help`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, `algos` and `configs` lie beside this package instead of inside it.
if not (Path(__file__).parent / "configs").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from framework.agent import Agent, Rollouts, Sequences, Transitions
    from framework.checkpoint.callback import CheckpointCallback
    from framework.config.schedule import Schedule
    from framework.device.compiling import compilable
    from framework.device.graphs import capturable
    from framework.errors import CheckpointError, ConfigError, FrameworkError
    from framework.policy import Policy, load_policy
    from framework.policy_export import export_policy
    from framework.saved_run import SavedRun, load_run
    from framework.spaces import Spaces
    from framework.training.train import train

__all__ = [
    "Agent",
    "CheckpointCallback",
    "CheckpointError",
    "ConfigError",
    "FrameworkError",
    "Policy",
    "Rollouts",
    "SavedRun",
    "Schedule",
    "Sequences",
    "Spaces",
    "Transitions",
    "capturable",
    "compilable",
    "export_policy",
    "load_policy",
    "load_run",
    "train",
]

_HOMES = {
    "agent": ("Agent", "Rollouts", "Sequences", "Transitions"),
    "checkpoint.callback": ("CheckpointCallback",),
    "config.schedule": ("Schedule",),
    "device.compiling": ("compilable",),
    "device.graphs": ("capturable",),
    "errors": ("CheckpointError", "ConfigError", "FrameworkError"),
    "policy": ("Policy", "load_policy"),
    "policy_export": ("export_policy",),
    "saved_run": ("SavedRun", "load_run"),
    "spaces": ("Spaces",),
    "training.train": ("train",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"framework.{module}"), name)
    raise AttributeError(f"module 'framework' has no attribute {name!r}")
