"""The keys under `hydra`: those that name a run's folder, and those that a config can refer to."""

import re
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from framework.config.checks import convert
from framework.config.nested import flatten, merge
from framework.config.references import escape
from framework.errors import ConfigError

RUN_DIR, SWEEP_DIR = "hydra.run.dir", "hydra.sweep.dir"
#: A run writes no log file of Hydra's, so any choice from these has nothing to change.
LOGGING_GROUPS = ("hydra/job_logging", "hydra/hydra_logging")
_READ = (RUN_DIR, SWEEP_DIR, "hydra.job.name", "hydra.searchpath")
# What they could switch off is off already.
_ONLY_OFF = {
    "hydra.job.chdir": "A run never changes the current folder.",
    "hydra.output_subdir": "A run keeps its config in config.yaml, in its own folder.",
    "hydra.verbose": "To see how the config is composed, add --info.",
}


def is_for_sweeps(key: str) -> bool:
    return key.startswith(("hydra/launcher", "hydra/sweeper", "hydra.launcher.", "hydra.sweep"))


def with_hydra(values: dict[str, Any], job: dict[str, Any], in_sweep: bool) -> dict[str, Any]:
    """Returns the config with Hydra's folder as its `run_dir`, and with all that `${hydra...}` has.

    `job` holds the values of `hydra.job`.
    """
    given = convert(dict, values.get("hydra", {}), "hydra")
    settings = flatten(given, "hydra.")
    for key, value in settings.items():
        _check(key, value, in_sweep)
    if values.get("run_dir") is None:
        values = values | {"run_dir": settings.get(SWEEP_DIR if in_sweep else RUN_DIR)}
    runtime = {"cwd": str(Path.cwd()), "choices": values.get("choices")}
    known = escape({"job": job, "runtime": runtime})
    if values["run_dir"] is not None:
        known["runtime"]["output_dir"] = "${run_dir}"
        given = merge(given, {"run": {"dir": "${run_dir}"}})
    values = values | {"hydra": merge(known, given)}
    # Inside a script's `@hydra.main`, Hydra itself answers `${hydra:KEY}`.
    return values if HydraConfig.initialized() else _with_plain_references(values)


def _check(key: str, value: Any, in_sweep: bool) -> None:
    if key in _ONLY_OFF:
        if value:
            raise ConfigError(f"'{key}' cannot be {value!r}. {_ONLY_OFF[key]}")
    elif key not in _READ and (in_sweep or not is_for_sweeps(key)):
        raise ConfigError(
            f"Nothing reads the key '{key}'. Of Hydra's own keys, a config takes "
            f"{', '.join(_READ)}. A sweep takes hydra.launcher.KEY on its command line."
        )


def _with_plain_references(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_plain_references, value))
    return re.sub(r"(?<!\\)\$\{hydra:", "${hydra.", value) if isinstance(value, str) else value
