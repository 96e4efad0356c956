"""Train, resume and use reinforcement-learning agents. Start with `python -m framework --help`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, `algos` and `configs` lie beside this package instead of inside it.
if not (Path(__file__).parent / "configs").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from framework.agent import Agent, Rollouts, Sequences, Transitions
    from framework.checkpoint import CheckpointCallback
    from framework.commands.export_policy import export_policy
    from framework.compiling import compilable
    from framework.errors import CheckpointError, ConfigError, FrameworkError
    from framework.graphs import capturable
    from framework.policy import Policy, load_policy
    from framework.spaces import Spaces
    from framework.training import train

__all__ = [
    "Agent",
    "CheckpointCallback",
    "CheckpointError",
    "ConfigError",
    "FrameworkError",
    "Policy",
    "Rollouts",
    "Sequences",
    "Spaces",
    "Transitions",
    "capturable",
    "compilable",
    "export_policy",
    "load_policy",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    lightest_first = ("errors", "spaces", "compiling", "graphs", "agent", "checkpoint", "policy")
    for module in (*lightest_first, "training", "commands.export_policy") * (name in __all__):
        if found := getattr(import_module(f"framework.{module}"), name, None):
            return found
    raise AttributeError(f"module 'framework' has no attribute {name!r}")
