"""Check and time this project on a GPU, and print the results as Markdown as they come.

The parts run one after another. `tests`, `exact` and `learning` compare no times, so they may also
run side by side, as commands of their own. It needs Linux and the `atari` extra. The peers run if
they can be imported: `stable_baselines3`, and `dreamerv3`, the official code, with JAX. The end of
a failed process's output goes to the standard error.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from . import cuda_tests, exact, learning, steps, updates
from .options import Options

PARTS = {
    "tests": cuda_tests,
    "exact": exact,
    "updates": updates,
    "steps": steps,
    "learning": learning,
}
ROWS = [*exact.CASES, *updates.ROWS, *steps.ROWS]


def describe_machine(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"
    facts = [name, f"{len(os.sched_getaffinity(0))} cores", f"Python {platform.python_version()}"]
    facts.append(f"torch {torch.__version__}")
    for package in ("triton", "jax", "stable-baselines3", "ale-py"):
        facts += [f"{package} {d.version}" for d in metadata.distributions(name=package)][:1]
    return ", ".join(facts) + "."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {list(PARTS)}; by default all")
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=f"of {ROWS}")
    add("--without", nargs="+", default=[], metavar="WORD", help="skip contenders so named")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for all our runs")
    add("--rounds", type=int, default=5, help="timed rounds of each contender; 5 by default")
    add(
        "--time-limit",
        type=float,
        default=360,
        metavar="SECONDS",
        help="for each part; 360 by default. Timed rounds and a last checkpoint come on top",
    )
    add("--rehearse", action="store_true", help="on the CPU, at tiny sizes, and uncompiled")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {sorted(unknown)}; choose from {list(PARTS)}")
    if arguments.rounds < 1 or arguments.time_limit <= 0:
        parser.error("--rounds and --time-limit must be above 0")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. To try the benchmark on the CPU, add --rehearse")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # As an exception, so that no process is left behind on the GPU.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(line_buffering=True)
    options = Options(
        is_rehearsal=arguments.rehearse,
        rows=arguments.rows,
        without=arguments.without,
        overrides=arguments.set,
        rounds=arguments.rounds,
        time_limit=arguments.time_limit,
    )
    print(describe_machine(options.device), *(f"With `{word}`." for word in options.overrides))
    for name in arguments.parts or PARTS:
        print(f"\n### {PARTS[name].TITLE}\n")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            PARTS[name].run(options, Path(folder))


if __name__ == "__main__":
    main()
