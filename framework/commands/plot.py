"""Draws learning curves from `metrics.jsonl`."""

import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from framework import run_folder
from framework.config.options import PlotOptions
from framework.errors import ConfigError, suggest

log = logging.getLogger(__name__)

Settings = dict[str, Any]
Lines = list[dict[str, float]]

# Runs that differ only in these learn the same way.
_IGNORED = ("seed", "max_time", "checkpoint.", "logger.", "choices.logger")
_AXES = {"step": ("step", "Steps"), "time": ("time/total", "Seconds")}


def plot(paths: Sequence[Path], options: PlotOptions) -> Path:
    """Each path is a run, or a folder with runs anywhere inside. Returns the file written."""
    runs = {run.resolve(): run_folder.read_metrics(run) for path in paths for run in _runs(path)}
    groups: dict[str, list[Lines]] = {}
    for run, lines in runs.items():
        groups.setdefault(json.dumps(_settings(run), sort_keys=True), []).append(lines)
    settings = [json.loads(text) for text in groups]
    metrics = _choose_metrics(options.metric, list(itertools.chain(*runs.values())))

    figure = Figure(figsize=(8, 1.5 + 3 * len(metrics)), layout="constrained")
    (x_key, x_label), named = _AXES[options.x], _differing(settings)
    for place, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(len(metrics), 1, place, xlabel=x_label, ylabel=metric)
        for i, (own, members) in enumerate(zip(settings, groups.values(), strict=True)):
            style = {"color": f"C{i}", "linestyle": ["-", "--", ":"][i // 10 % 3]}
            _draw(panel, members, x_key, metric, _label(own, named), style)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
    legend = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    figure.legend(legend.values(), map(str, legend), loc="outside lower center", frameon=False)
    file = Path(options.to or Path(paths[0] if len(paths) == 1 else "", run_folder.CURVE))
    try:
        file.expanduser().parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file.expanduser(), dpi=110, bbox_inches="tight")
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error.strerror}.") from None
    return file


def _runs(path: Path) -> list[Path]:
    if not (runs := sorted(file.parent for file in path.rglob(run_folder.METRICS))):
        raise ConfigError(f"'{path}' is not a run, nor a folder that holds any.")
    return runs


def _settings(run: Path) -> Settings:
    settings = run_folder.flatten(run_folder.read_config(run)) or {"choices.exp": run.name}
    return {key: value for key, value in settings.items() if not key.startswith(_IGNORED)}


def _choose_metrics(wanted: str | None, lines: Lines) -> list[str]:
    logged = dict.fromkeys(key for line in lines for key in line)
    if not logged:
        raise ConfigError("Nothing has been logged yet.")
    if wanted is None:  # an offline run has no episodes
        losses = (key for key in logged if key.startswith("loss/"))
        return [
            next(filter(logged.__contains__, ["episode/return", "eval/return", *losses, "step"]))
        ]
    for metric in wanted.split(","):
        if metric not in logged:
            raise ConfigError(f"No run has logged '{metric}'. {suggest(metric, logged)}")
    return wanted.split(",")


def _differing(settings: list[Settings]) -> list[str]:
    """The keys that differ, but for those that follow from the experiment or their group."""

    def differs(key: str, a: Settings, b: Settings) -> bool:
        causes = {"choices.exp", f"choices.{key.partition('.')[0]}"} - {key}
        return a.get(key) != b.get(key) and all(a.get(k) == b.get(k) for k in causes)

    keys, pairs = sorted(set().union(*settings)), list(itertools.combinations(settings, 2))
    named = [key for key in keys if any(differs(key, *pair) for pair in pairs)]
    return sorted(named, key=lambda key: not key.startswith("choices.")) or [
        "choices.exp",
        "env.id",
    ]


def _label(settings: Settings, keys: list[str]) -> str:
    words = (f"{key.removeprefix('choices.')}={settings[key]}" for key in keys if key in settings)
    return " ".join(words).replace("$", r"\$")  # or matplotlib reads a formula


def _draw(panel: Axes, runs: list[Lines], x_key: str, key: str, label: str, style: Any) -> None:
    """The mean of the runs that have got so far, in a band from the lowest to the highest."""
    curves = [np.array(points).T for lines in runs if (points := _points(lines, x_key, key))]
    if not curves:
        log.warning("%s has not logged '%s'.", label, key)
        return
    x = np.unique(np.concatenate([curve[0] for curve in curves]))
    y = np.array([np.interp(x, xs, ys, left=np.nan, right=np.nan) for xs, ys in curves])
    label += f" ({len(curves)} seeds)" * (len(curves) > 1)
    panel.plot(x, np.nanmean(y, 0), label=label, marker="o" * (len(x) == 1), **style)
    panel.fill_between(x, np.nanmin(y, 0), np.nanmax(y, 0), color=style["color"], alpha=0.2, lw=0)


def _points(lines: Lines, x_key: str, key: str) -> list[tuple[float, float]]:
    """A line with only an evaluation has no time of its own, and takes the last one."""
    places = itertools.accumulate(lines, lambda last, line: line.get(x_key, last), initial=0.0)
    rest = itertools.islice(places, 1, None)
    return [(x, line[key]) for x, line in zip(rest, lines, strict=True) if key in line]
