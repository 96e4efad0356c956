"""What snapshots of a mapped buffer of random 64 x 64 x 3 frames cost, in bytes, time and memory.

    python benchmarks/snapshot_cost.py [frames] [latents] [--rows 200000] [--folder DIR]

`frames` measures a tenth of the rows and then all of them, to show how the cost per row scales.
`latents` takes a fifth of the rows, with DreamerV3's latents at size 200m, and saves 150 times,
each after new latents for 1% of the rows. The folder needs 5 GB at the default size. Memory is read
on Linux only.
"""

import argparse
import os
import re
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sheeprl_buffers
from sheeprl_buffers import Field

N_ENVS = 4
WINDOW = 64
LATENTS = {"latent_h": Field(8192, "float16"), "latent_z": Field(32, "uint8")}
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


def noise(like: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Rows that do not compress."""
    return {
        key: np.frombuffer(rng.bytes(rows.nbytes), rows.dtype).reshape(rows.shape)
        for key, rows in like.items()
    }


def fill(buffer: sheeprl_buffers.Buffer, rows: int, rng: np.random.Generator) -> None:
    """Add rows with random frames and latents to a buffer that has its columns."""
    step = buffer.get(np.full((1, buffer.n_envs), -1))
    for _ in range(rows // buffer.n_envs):
        buffer.add(step | noise({key: step[key] for key in ("rgb", *LATENTS)}, rng))


def write_back(buffer: sheeprl_buffers.Buffer, rows: int, rng: np.random.Generator) -> float:
    """Store new latents in random windows, as Dreamer does. Returns the seconds that this took."""
    lines = buffer.n_stored // buffer.n_envs - WINDOW
    starts = rng.integers(lines * buffer.n_envs, size=-(-rows // WINDOW))
    ids = (starts[:, None] + buffer.n_envs * np.arange(WINDOW)).ravel()[:rows]
    old = buffer.get(ids)
    latents, start = noise({key: old[key] for key in LATENTS}, rng), time.perf_counter()
    buffer.update(ids, latents)
    return time.perf_counter() - start


def bytes_written(snapshot: Path) -> int:
    return sum(file.st_size for file in _files(snapshot) if file.st_nlink == 1)


def bytes_held(snapshot: Path) -> int:
    return sum(file.st_size for file in _files(snapshot))


def _files(snapshot: Path) -> list[os.stat_result]:
    return [path.stat() for path in snapshot.rglob("*") if path.is_file()]


def time_to_load(snapshot: Path, live: Path) -> float:
    return min(measure(lambda: sheeprl_buffers.load(snapshot, live).close()).seconds for _ in "abc")


def latents(rows: int, root: Path, saves: int = 150) -> None:
    rng, fields = np.random.default_rng(0), {"rgb": Field((64, 64, 3), "uint8")} | LATENTS
    options = {"fields": fields, "memmap": True, "memmap_dir": root / "live"}
    written, held, waits = [], [], []
    with sheeprl_buffers.EnvIndependentReplayBuffer(rows // 16, 16, **options) as buffer:
        fill(buffer, rows, rng)
        buffer.save(root / "0")
        whole, first_load = bytes_held(root / "0"), time_to_load(root / "0", root / "loaded")
        for save in range(1, saves + 1):
            write_back(buffer, rows // 100, rng)
            path, start = root / str(save), time.perf_counter()
            pending = buffer.begin_save(path)
            frozen = time.perf_counter()
            pending.write()
            waits.append((frozen - start) / (time.perf_counter() - start))
            written.append(bytes_written(path) / whole)
            held.append(bytes_held(path) / whole)
            shutil.rmtree(root / str(save - 1))
    print(
        f"{rows:,} rows with latents, {whole / 1e6:,.0f} MB; {saves} saves, each after 1% changed"
    )
    for name, shares in {"Written": written, "Snapshot": held, "Freezing's time": waits}.items():
        print(f"{name:16} median {statistics.median(shares):6.1%}, most {max(shares):6.1%}")
    print(f"Load: {first_load:.2f} s at first, {time_to_load(path, root / 'loaded'):.2f} s at last")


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


def frames(most_rows: int, folder: Path | None) -> None:
    results = {}
    for rows in (most_rows // 10, most_rows):
        with tempfile.TemporaryDirectory(dir=folder) as root:
            results[rows] = run(rows, Path(root))
    print(f"{'rows':28}", *(f"{rows:>10,}" for rows in results))
    for name in results[most_rows]:
        print(f"{name:28}", *(f"{result[name]:10.2f}" for result in results.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["frames", "latents"])
    parser.add_argument("--rows", type=int, default=200_000, help="frames in the larger buffer")
    parser.add_argument("--folder", type=Path, help="where to write; a temporary folder by default")
    arguments = parser.parse_args()
    if "frames" in arguments.parts:
        frames(arguments.rows, arguments.folder)
    if "latents" in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
            latents(arguments.rows // 5, Path(root))


if __name__ == "__main__":
    main()
