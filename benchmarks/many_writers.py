"""Four processes add to one shared buffer, step by step, while this one samples and saves.

    python benchmarks/many_writers.py [--rows 100000] [--start fork|spawn]

It fails if a row is lost, repeated or torn, in the buffer, a sample or a snapshot.
"""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from sheeprl_buffers import Buffer, Field, NotEnoughData, ReplayBuffer, load

WRITERS = 4
FIELDS = {"tag": Field(1, "int64"), "echo": Field(16, "int64")}


def write(buffer: Buffer, first: int, count: int) -> None:
    for tag in range(first, first + count):
        buffer.add({"tag": np.full((1, 1, 1), tag), "echo": np.full((1, 1, 16), tag)})


def whole_tags(rows: dict[str, np.ndarray]) -> np.ndarray:
    if (rows["echo"] != rows["tag"]).any():
        raise SystemExit("A row is torn.")
    return rows["tag"].ravel()


def read_and_save(buffer: ReplayBuffer, snapshot: Path) -> None:
    for _ in range(20):
        with suppress(NotEnoughData):
            whole_tags(buffer.sample(256))
    before = buffer.n_stored
    buffer.save(snapshot)
    saved = load(snapshot)
    if not before <= len(np.unique(whole_tags(saved.get_all_rows()))) == saved.n_stored:
        raise SystemExit("A snapshot lacks or repeats rows.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000, help="for each writer")
    parser.add_argument("--start", choices=["fork", "spawn"], default="spawn")
    arguments = parser.parse_args()
    count, total, saves = arguments.rows, WRITERS * arguments.rows, 0
    buffer = ReplayBuffer(total, fields=FIELDS, shared=True, seed=0)
    context, began = multiprocessing.get_context(arguments.start), time.perf_counter()
    writers = [
        context.Process(target=write, args=(buffer, writer * count, count), daemon=True)
        for writer in range(WRITERS)
    ]
    for writer in writers:
        writer.start()
    with tempfile.TemporaryDirectory() as folder:
        while running := [writer for writer in writers if writer.is_alive()]:
            read_and_save(buffer, Path(folder))
            saves += 1
            running[0].join(2)
    if not np.array_equal(np.sort(whole_tags(buffer.get_all_rows())), np.arange(total)):
        raise SystemExit("Rows are lost or repeated.")
    seconds = time.perf_counter() - began
    print(f"All {total:,} rows are there and none is torn; {saves} snapshots loaded.")
    print(f"{seconds:.0f} s, or {seconds / total * 1e6:.0f} us a row.")


if __name__ == "__main__":
    main()
