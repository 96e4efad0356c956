"""The keys that each command beside training takes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from framework.config.checks import Count, Natural, Rule

POLICY_FORMATS = (".onnx", ".pt2")
BUFFER_FORMATS = (".h5", ".hdf5", ".npz")
EXPORT_TARGETS = "a .onnx or .pt2 file for the policy, or .h5, .npz or minari:ID for the buffer"


def _file(*suffixes: str) -> Rule:
    wanted = f"the path of a {' or '.join(suffixes)} file"
    return Rule(wanted, lambda path: path.lower().endswith(suffixes))


@dataclass(frozen=True)
class EvalOptions:
    """None keeps the run's own setting."""

    episodes: Count | None = None
    seed: Natural | None = None
    deterministic: bool | None = None
    video: Annotated[str, _file(".gif")] | None = None
    json: bool = False


@dataclass(frozen=True)
class PlotOptions:
    metric: str | None = None  # or several, with commas
    x: Literal["step", "time"] = "step"
    to: Annotated[str, _file(".png", ".pdf", ".svg")] | None = None


@dataclass(frozen=True)
class InspectOptions:
    verify: bool = False
    json: bool = False


@dataclass(frozen=True)
class ExportOptions:
    to: Annotated[
        str,
        Rule(
            EXPORT_TARGETS,
            lambda to: to.startswith("minari:") or to.endswith(POLICY_FORMATS + BUFFER_FORMATS),
        ),
    ]
    overwrite: bool = False
