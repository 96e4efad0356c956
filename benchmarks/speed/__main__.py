"""Time this project and its peers on the same work, and print the results as Markdown.

Each contender has a process of its own and one thread. They take turns, round after round, so that
a drift in the machine's speed hits them all alike. It needs Linux, and 3 GB of disk in the folder.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .catalogue import ROWS
from .rows import Row
from .timing import duration, spread

ROOT = Path(__file__).parents[2]
PEERS = ["sheeprl==0.8.4", "stable-baselines3==2.9.2", "cpprb==11.0.0", "torchrl==0.15.0"]
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
HEADER = """\
| Work | Contender | Median | Fastest to slowest round | Over ours | Peak memory | Target |
|---|---|--:|--:|--:|--:|---|"""


class Result(NamedTuple):
    seconds: list[float]  # of each round
    peak_bytes: int


def install_peers(venv: Path) -> Path:
    """The Python of an environment apart, since SheepRL adds a plugin to Hydra."""
    python = venv.absolute() / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [python, "-m", "pip"]
    installed = subprocess.check_output([*pip, "freeze"], text=True).replace("_", "-").split()
    if not set(PEERS) <= set(installed):
        install = [*pip, "install", "-c", ROOT / "constraints.txt", *PEERS]
        subprocess.run(install, check=True, stdout=sys.stderr)
    return python


class Entry(NamedTuple):
    contender: str
    python: Path | str = sys.executable
    checkout: Path = ROOT


def against_peers(row: Row, peers_python: Path) -> dict[str, Entry]:
    ours = {name: Entry(name) for name in row.ours}
    return ours | {name: Entry(name, peers_python) for name in row.peers}


def against_checkout(checkout: Path) -> dict[str, Entry]:
    return {"ours": Entry("ours"), checkout.name: Entry("ours", checkout=checkout)}


def race(key: str, n_rounds: int, entries: dict[str, Entry], root: Path) -> dict[str, Result]:
    workers = {}
    with ExitStack() as stack:
        for name, (contender, python, checkout) in entries.items():
            command = [python, "-m", "benchmarks.speed.worker", key, contender]
            worker = subprocess.Popen(
                [*command, tempfile.mkdtemp(dir=root)],
                cwd=checkout,
                env=os.environ | ONE_THREAD | {"PYTHONPATH": str(checkout)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            workers[name] = stack.enter_context(worker)
        times = {name: [] for name in workers}
        for _ in range(n_rounds):
            for name, worker in workers.items():
                worker.stdin.write(b"\n")
                if not (answer := worker.stdout.readline()):
                    sys.exit(f"{name} failed in the row {key!r}. Its error is above.")
                times[name].append(float(answer))
        return {name: Result(times[name], int(workers[name].communicate()[0])) for name in workers}


def report(row: Row, results: dict[str, Result]) -> None:
    medians = {name: statistics.median(result.seconds) for name, result in results.items()}
    for place, (name, result) in enumerate(results.items()):
        cells = [
            "" if place else row.work,
            name,
            duration(medians[name]),
            spread(result.seconds),
            f"{medians[name] / medians['ours']:.2f}x",
            f"{result.peak_bytes / 1e6:.0f} MB",
            "; ".join(aim.verdict(medians, row.peers) for aim in row.targets if aim.who == name),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    names = [*ROWS, "scaling"]
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {names}; by default all")
    parser.add_argument("--folder", type=Path, help="on a real disk; a temporary one by default")
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-peers", help="the peers' venv")
    parser.add_argument("--against", type=Path, help="another checkout, to race in place of peers")
    parser.add_argument("--rounds", type=int, help="instead of each row's own number")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"there is no row {sorted(unknown)}; choose from {names}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.folder and not arguments.folder.is_dir():
        parser.error(f"--folder {arguments.folder} is not a folder")
    if (other := arguments.against) and not (other / "benchmarks" / "speed").is_dir():
        parser.error(f"--against {other} is not a checkout of this project")
    chosen = arguments.rows or names
    if raced := [key for key in chosen if key in ROWS]:
        python = None if other else install_peers(arguments.peers)
        print(HEADER, flush=True)
    for key in raced:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
            row = replace(ROWS[key], targets=[]) if other else ROWS[key]
            entries = against_checkout(other.resolve()) if other else against_peers(row, python)
            report(row, race(key, arguments.rounds or row.rounds, entries, Path(root).absolute()))
    if "scaling" in chosen:
        print(flush=True)
        command = [sys.executable, "-m", "benchmarks.speed.scaling"]
        subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, check=True)


if __name__ == "__main__":
    main()
