"""Stops one run again and again, by each signal, mostly in the middle of a background save.

    python -m benchmarks.kills [--kills 200] [--algo sac] [--signals KILL TERM INT HUP USR1]

The signal goes to the run's process group. Half of the time that includes a `tee`, which reads the
run's output and dies of it. Each start is forked from this process, which has imported torch and
trained once, so no stop falls into Python's imports. Blocks are so small that they get patches.

After each stop, every checkpoint must verify and the newest must be no older than any seen before.
After any signal but KILL, the newest must hold the last step that was taken. At the end, each one
that was seen must equal that of an unbroken run at the same step, which waits for its saves.
"""

import argparse
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import xxhash

from framework.checkpoint.checkpoint_folder import Checkpoint, list_checkpoints, step_of
from framework.collect.collector import Collector
from framework.system import display
from framework.system.signals import STOP_SIGNALS
from framework.training import loop
from framework.training.run import Run
from framework.training.train import train
from sheeprl_buffers.snapshot import blocks
from tests import runs

EVERY = 30
COMMAND = ["buffer.memmap=True", "buffer.size=1000", f"checkpoint.every={EVERY}"]
ALGOS = {"sac": runs.TINY["sac"], "dreamer_v3": [*runs.TINY["dreamer_v3"], "algo.anneal_lr=False"]}
SIGNALS = ["KILL", "TERM", "INT", "HUP", "USR1"]
FORK = multiprocessing.get_context("fork")


def command(algo: str, run: Path, *overrides: str) -> list[str]:
    return [*ALGOS[algo], *COMMAND, f"run_dir={run}", "checkpoint.resume_from=auto", *overrides]


def train_quietly(words: list[str]) -> None:
    with Path(os.devnull).open("w") as null, redirect_stdout(null):
        train(words)


def reset_signals() -> None:
    """A shell or `nohup` may have told this process to ignore some."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def train_until_stopped(words: list[str], output: int, reached: Any) -> None:
    """`reached.value` is the last step taken, or 0 before the first."""
    advance = Collector.advance

    def advance_and_tell(collector: Collector) -> Any:
        episodes = advance(collector)
        reached.value = collector.step
        return episodes

    os.dup2(output, 1)
    os.dup2(output, 2)
    reset_signals()
    reached.value = 0
    with patch.object(Collector, "advance", advance_and_tell):
        train([*words, "algo.total_steps=1e9", "max_time=5m"])  # in case the benchmark is killed


@contextmanager
def started(words: list[str], log: Path, is_piped: bool, reached: Any) -> Iterator[Any]:
    """A run's process, in a process group of its own or of its `tee`."""
    with ExitStack() as stack:
        file = stack.enter_context(log.open("w"))
        if is_piped:
            options = {"stdin": subprocess.PIPE, "stdout": file, "preexec_fn": reset_signals}
            tee = stack.enter_context(subprocess.Popen(["tee"], process_group=0, **options))
            file = tee.stdin
        process = FORK.Process(target=train_until_stopped, args=(words, file.fileno(), reached))
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        os.setpgid(process.pid, tee.pid if is_piped else 0)
        while reached.value < 0 and process.is_alive():
            time.sleep(0.001)
        yield process


def stop_once(algo: str, run: Path, number: int, rng: random.Random) -> Counter[str]:
    """Start the run and stop it. The result counts the kind of stop, and what went wrong."""
    log, reached = run.with_name("output.txt"), FORK.RawValue("q", -1)
    moment, is_piped = rng.random(), rng.random() < 0.5

    def wait_for(condition: Callable[[], bool]) -> None:
        while process.is_alive() and not condition():
            time.sleep(0.001)
        if not process.is_alive():
            raise SystemExit(f"A resume failed:\n{log.read_text()}")

    def is_saving() -> bool:
        return any(run.glob("checkpoints/.partial_*"))

    with started(command(algo, run), log, is_piped, reached) as process:
        if moment < 0.1:  # while it starts and loads
            time.sleep(rng.uniform(0, 0.3))
        elif moment < 0.25:
            wait_for(lambda: reached.value > 0)
            time.sleep(rng.uniform(0, 0.05))
        else:
            wait_for(lambda: reached.value > 0 and is_saving())
            began = time.monotonic()
            wait_for(lambda: not is_saving())
            duration = time.monotonic() - began
            wait_for(is_saving)
            time.sleep(rng.uniform(0, duration))
        wait_for(lambda: True)
        complete, was_training = max(runs.steps(run), default=0), reached.value > 0
        was_saving = was_training and is_saving()
        os.killpg(os.getpgid(process.pid), number)
        process.join(timeout=120)
        code = process.exitcode
    due = complete if number == signal.SIGKILL else max(complete, reached.value)
    has_no_handler = number == signal.SIGKILL or not reached.value
    return Counter(
        {
            "Stops": 1,
            "Through a pipe": is_piped,
            "During a save": was_saving,
            "While starting": not was_training,
            "Lost": max(runs.steps(run), default=0) < due,
            "Wrong exit code": code != 128 + number and not (has_no_handler and code == -number),
        }
    )


def digest(path: Path) -> tuple[int, str]:
    state = Checkpoint(path).state()
    kept = {key: state[key] for key in ("agent", "trainables", "learner", "ranks")}
    content = repr(runs.bits(kept | {"rows": runs.rows(path)}))
    return step_of(path), xxhash.xxh3_64_hexdigest(content.encode())


def unbroken_digests(words: list[str], steps: Collection[int]) -> set[tuple[int, str]]:
    """Train without a stop, and checkpoint at these steps, as a signal may have come at any."""
    digests, is_crossed, save = set(), loop._is_crossed, Run.save

    def is_due(every: int | None, before: int, step: int) -> bool:
        return step in steps if every == EVERY else is_crossed(every, before, step)

    def save_and_digest(run: Run, *arguments: Any, **options: Any) -> None:
        save(run, *arguments, **options)
        digests.add(digest(list_checkpoints(run.checkpoints.folder)[-1]))

    with patch.object(loop, "_is_crossed", is_due), patch.object(Run, "save", save_and_digest):
        train_quietly([*words, "checkpoint.background=False"])
    return digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--algo", choices=ALGOS, default="sac")
    parser.add_argument("--signals", choices=SIGNALS, nargs="+", default=SIGNALS)
    options, rng = parser.parse_args(), random.Random(0)
    algo, counts = options.algo, {name: Counter[str]() for name in options.signals}
    blocks.BLOCK_ROWS = 256
    with tempfile.TemporaryDirectory() as scratch:
        stopped, unbroken = Path(scratch, "stopped"), Path(scratch, "unbroken")
        train_quietly(command(algo, Path(scratch, "warm-up"), "algo.total_steps=100"))
        seen: set[tuple[int, str]] = set()
        for done in range(1, options.kills + 1):
            name = options.signals[done % len(options.signals)]
            counts[name].update(stop_once(algo, stopped, signal.Signals[f"SIG{name}"], rng))
            seen.update(map(digest, list_checkpoints(stopped / "checkpoints")))
            if done % 50 == 0:
                print(f"{done} stops so far", file=sys.stderr)
        steps = {step for step, _ in seen}
        total = f"algo.total_steps={max(steps, default=0) + 100}"
        train_quietly(command(algo, stopped, total))
        wrong = seen - unbroken_digests(command(algo, unbroken, total), steps)
        differing = runs.differences(stopped, unbroken)
        left = [*stopped.glob("**/.*"), *stopped.glob("buffer-scratch-*")]
    every = counts["All"] = Counter[str]()
    for name in options.signals:
        every.update(counts[name])
    rows = {
        name: "  ".join(f"{row[key]:>{len(key)}d}" for key in every) for name, row in counts.items()
    }
    print(display.table({"Signal": "  ".join(every)} | rows))
    print(
        f"{len(seen)} checkpoints checked, up to step {max(steps, default=0)}: {len(wrong)} wrong"
    )
    print(f"At the end: {len(differing)} values differ, {len(left)} scratch files are left")
    sys.exit(bool(every["Lost"] or every["Wrong exit code"] or wrong or differing or left))


if __name__ == "__main__":
    main()
