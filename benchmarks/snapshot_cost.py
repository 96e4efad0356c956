"""What snapshots of a mapped buffer of random 64 x 64 x 3 frames cost, in bytes, time and memory.

    python benchmarks/snapshot_cost.py [--rows 200000] [--folder DIR]

It measures a tenth of the rows and then all of them, to show how the cost per row scales. The
folder needs room for twice the frames: 5 GB at the default size. Memory is read on Linux only.
"""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sheeprl_buffers

N_ENVS = 4
STATUS = Path("/proc/self/status")


class Cost(NamedTuple):
    seconds: float
    memory: float  # the peak of anonymous memory, beyond what the process had before


def anonymous_memory() -> float:
    found = re.search(r"RssAnon:\s*(\d+)", STATUS.read_text()) if STATUS.exists() else None
    return int(found[1]) * 1024 if found else float("nan")


def measure(work: Callable[[], object]) -> Cost:
    readings, done = [anonymous_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(anonymous_memory())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return Cost(seconds, max(readings) - readings[0])


def add_frames(buffer: sheeprl_buffers.Buffer, rows: int, rng: np.random.Generator) -> None:
    for _ in range(rows // N_ENVS):
        frames = rng.integers(2**64, size=(1, N_ENVS, 64 * 64 * 3 // 8), dtype=np.uint64)
        rewards = rng.random((1, N_ENVS, 1), np.float32)
        buffer.add({"rgb": frames.view(np.uint8).reshape(1, N_ENVS, 64, 64, 3), "rewards": rewards})


def bytes_written(snapshot: Path) -> int:
    files = [path.stat() for path in snapshot.rglob("*") if path.is_file()]
    return sum(file.st_size for file in files if file.st_nlink == 1)


def run(rows: int, root: Path) -> dict[str, float]:
    rng = np.random.default_rng(0)
    with sheeprl_buffers.EnvIndependentReplayBuffer(
        rows // N_ENVS, N_ENVS, memmap=True, memmap_dir=root / "live"
    ) as buffer:
        add_frames(buffer, rows, rng)
        first = measure(lambda: buffer.save(root / "first"))
        first_bytes = bytes_written(root / "first")
        add_frames(buffer, rows // 100, rng)
        second = measure(lambda: buffer.save(root / "second"))
        second_bytes = bytes_written(root / "second")
    loaded = []
    loading = measure(lambda: loaded.append(sheeprl_buffers.load(root / "second", root / "live")))
    loaded[0].close()
    return {
        "first save, MB": first_bytes / 1e6,
        "first save, s": first.seconds,
        "first save, us a row": first.seconds / rows * 1e6,
        "save after 1% new rows, MB": second_bytes / 1e6,
        "save after 1% new rows, s": second.seconds,
        "  % of the first's bytes": 100 * second_bytes / first_bytes,
        "  % of the first's time": 100 * second.seconds / first.seconds,
        "load, s": loading.seconds,
        "load, us a row": loading.seconds / rows * 1e6,
        "memory to save, MB": max(first.memory, second.memory) / 1e6,
        "memory to load, MB": loading.memory / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=200_000, help="frames in the larger buffer")
    parser.add_argument("--folder", type=Path, help="where to write; a temporary folder by default")
    arguments = parser.parse_args()
    results = {}
    for rows in (arguments.rows // 10, arguments.rows):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
            results[rows] = run(rows, Path(root))
    print(f"{'rows':28}", *(f"{rows:>10,}" for rows in results))
    for name in results[arguments.rows]:
        print(f"{name:28}", *(f"{result[name]:10.2f}" for result in results.values()))


if __name__ == "__main__":
    main()
