"""Kills one run again and again with SIGKILL, mostly in the middle of a save.

    python -m benchmarks.kills [--kills 200] [--algo sac]

Saves are written in the background, and blocks are made so small that they get patches.
After each kill, every checkpoint must verify and the newest must be no older than any seen before.
At the end, each one that was seen must equal that of an unbroken run at the same step, which
waits for its saves.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import xxhash

from framework.checkpoint_folder import Checkpoint, list_checkpoints, step_of
from framework.training import train
from sheeprl_buffers import blocks
from tests import runs

COMMAND = ["buffer.memmap=True", "buffer.size=1000", "checkpoint.every=30"]
ALGOS = {"sac": runs.TINY["sac"], "dreamer_v3": [*runs.TINY["dreamer_v3"], "algo.anneal_lr=False"]}


def quietly_train(algo: str, folder: Path, *overrides: str) -> None:
    sys.stdout = (folder.parent / "output.txt").open("a")
    blocks.BLOCK_ROWS = 256
    train([*ALGOS[algo], *COMMAND, f"run_dir={folder}", "checkpoint.resume_from=auto", *overrides])


def start(algo: str, folder: Path, *overrides: str) -> multiprocessing.Process:
    # Forked, so that no time goes on importing torch hundreds of times.
    context = multiprocessing.get_context("fork")
    process = context.Process(target=quietly_train, args=(algo, folder, *overrides))
    process.start()
    return process


def digest(path: Path) -> str:
    state = Checkpoint(path).state()
    kept = {key: state[key] for key in ("agent", "trainables", "learner", "ranks")}
    return xxhash.xxh3_64_hexdigest(repr(runs.bits(kept | {"rows": runs.rows(path)})).encode())


def kill_once(algo: str, run: Path, rng: random.Random) -> tuple[bool, int]:
    """Whether the kill came during a save, and the newest step that was complete before it."""
    process, checkpoints = start(algo, run, "algo.total_steps=1e9"), run / "checkpoints"

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if not process.is_alive():
                raise SystemExit("A resume failed.")
            time.sleep(0.0005)

    def newest() -> int:
        return max(runs.steps(run), default=0)

    def is_saving() -> bool:
        return any(checkpoints.glob(".partial_*"))

    kind, before = rng.random(), newest()
    if kind < 0.1:  # while it starts and loads
        time.sleep(rng.uniform(0, 0.5))
    else:
        wait_for(lambda: newest() > before and not is_saving())
        if kind < 0.2:
            time.sleep(rng.uniform(0, 0.1))
        else:
            wait_for(is_saving)
            began = time.monotonic()
            wait_for(lambda: not is_saving())
            duration = time.monotonic() - began
            wait_for(is_saving)
            time.sleep(rng.uniform(0, duration))
    complete = newest()
    if not process.is_alive():
        raise SystemExit("A resume failed.")
    process.kill()
    process.join()
    return kind >= 0.1 and is_saving(), complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--algo", choices=ALGOS, default="sac")
    options, rng = parser.parse_args(), random.Random(0)
    kills, algo = options.kills, options.algo
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        seen, during_saves, lost = {}, 0, 0
        for _ in range(kills):
            was_saving, complete = kill_once(algo, killed, rng)
            during_saves += was_saving
            lost += max(runs.steps(killed), default=0) < complete
            seen |= {step_of(p): digest(p) for p in list_checkpoints(killed / "checkpoints")}
        total = f"algo.total_steps={max(seen) + 100}"
        start(algo, killed, total).join()
        start(
            algo, unbroken, total, "checkpoint.keep_last=null", "checkpoint.background=False"
        ).join()
        wrong = sum(digest(unbroken / "checkpoints" / f"step_{s}") != seen[s] for s in seen)
        differing = runs.differences(killed, unbroken)
        left = [*killed.glob("**/.*"), *killed.glob("buffer-scratch-*")]
    print(f"{kills} kills, {during_saves} of them during a save; every resume worked")
    print(f"{len(seen)} checkpoints checked: {lost} lost, {wrong} wrong")
    print(f"At the end: {len(differing)} values differ, {len(left)} scratch files are left")
    sys.exit(bool(lost or wrong or differing or left))


if __name__ == "__main__":
    main()
