"""Draws a metric of training: a panel for each case, and a line for each seed."""

import json
import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

COLUMNS = 4


def draw(cases: dict[str, tuple[str, list[Path]]], file: Path) -> None:
    """`cases` has the metric and the run folders of each."""
    columns, rows = min(len(cases), COLUMNS), math.ceil(len(cases) / COLUMNS)
    width, height = (6.0, 3.4) if len(cases) <= 2 else (3.2, 2.4)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    for place, (name, (metric, folders)) in enumerate(cases.items(), 1):
        panel = figure.add_subplot(rows, columns, place)
        for folder in folders:
            lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
            values = {line["step"]: line[metric] for line in lines if metric in line}
            panel.plot(list(values), list(values.values()), linewidth=1)
        panel.set_ylabel(metric)
        panel.set_title(name, fontsize=10)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
    figure.supxlabel("Steps")
    figure.savefig(file, dpi=80)
