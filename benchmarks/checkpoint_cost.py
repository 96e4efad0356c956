"""What whole checkpoints cost: Dreamer's, whose latents are rewritten, and one of Atari frames.

    python -m benchmarks.checkpoint_cost [dreamer] [200m] [atari] [--rows 200000]

The Dreamer run fills a mapped buffer with random 64 x 64 x 3 frames and checkpoints, then takes 1%
more steps with its usual updates and checkpoints again. It needs 5 GB in the temporary folder.

`200m` makes a few updates of DreamerV3 at that size, fills its buffer, and times saves in the
background, during each of which 1% of the rows get new latents. It needs 20 GB there, and 10 GB of
memory.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

import framework
from benchmarks.snapshot_cost import bytes_written, fill, measure, write_back
from framework.training import restore
from framework.training.run import Run
from tests import runs


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(2**64, size=64 * 64 * 3 // 8, dtype=np.uint64)
        return frame.view(np.uint8).reshape(64, 64, 3), 0.0, False, False, {}


gym.register("Noise-v0", Noise, max_episode_steps=1000)


def train(*overrides: str) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        return framework.train([*runs.QUIET, *overrides])


def dreamer(rows: int, root: Path) -> None:
    save, resume, costs = Run.save, restore.resume, []

    def measured_save(run: Run, in_background: bool) -> None:
        cost = measure(lambda: save(run))
        costs.append((cost, bytes_written(run.folder / "checkpoints" / f"step_{run.step}")))

    def measured_resume(*arguments: object) -> None:
        costs.append(measure(lambda: resume(*arguments)))

    sizes = [f"buffer.size={rows}", f"algo.learning_starts={rows}", f"checkpoint.every={rows}"]
    env = ["env.id=Noise-v0", "env.num_envs=16", "buffer.memmap=True", f"run_dir={root}/dreamer"]
    with (
        mock.patch.object(Run, "save", measured_save),
        mock.patch.object(restore, "resume", measured_resume),
    ):
        run = train("exp=dreamer_v3", *sizes, *env, f"algo.total_steps={rows + rows // 100}")
        updates = runs.metrics(run)[-1]["updates"]
        train(f"checkpoint.resume_from={run}", f"algo.total_steps={runs.steps(run)[-1] + 1}")
    (first, first_bytes), (second, second_bytes), load, _ = costs
    print(f"Dreamer, {rows:,} rows. First save: {first_bytes / 1e6:.0f} MB, {first.seconds:.2f} s")
    print(
        f"After 1% new rows and {updates} updates: {second_bytes / 1e6:.1f} MB "
        f"({second_bytes / first_bytes:.1%}), {second.seconds:.2f} s "
        f"({second.seconds / first.seconds:.1%})"
    )
    print(f"Load: {load.seconds:.2f} s")
    saving = max(first.memory, second.memory)
    print(f"Memory: {saving / 1e6:.0f} MB to save, {load.memory / 1e6:.0f} MB to load")


def size_200m(rows: int, root: Path) -> None:
    save, rng, lines = Run.save, np.random.default_rng(0), []

    def measured_saves(run: Run, in_background: bool) -> None:
        fill(run.buffer, rows - run.buffer.n_stored, rng)
        for name in ("First save", "Second", "Third", "Fourth"):
            run.feed.step += 1
            start = time.perf_counter()
            save(run, in_background=True)
            waited = time.perf_counter() - start + write_back(run.buffer, rows // 100, rng)
            run.checkpoints.wait()
            seconds, path = time.perf_counter() - start, run.checkpoints.folder / f"step_{run.step}"
            written, state = bytes_written(path / "buffer_0"), (path / "state.pt").stat().st_size
            lines.append(
                f"{name}: {written / 1e6:,.0f} MB of rows ({written / run.plan.n_bytes:.2%} of the "
                f"buffer) and {state / 1e6:,.0f} MB of state in {seconds:.2f} s, of which training "
                f"waited {waited:.2f} s ({waited / seconds:.1%})"
            )

    brief = ["algo.per_rank_batch_size=1", "algo.per_rank_sequence_length=4", "algo.horizon=2"]
    brief += ["algo.learning_starts=96", "algo.total_steps=160"]
    env = ["env.id=Noise-v0", "env.num_envs=16", "buffer.memmap=True", f"buffer.size={rows}"]
    with mock.patch.object(Run, "save", measured_saves):
        train("algo=dreamer_v3", *brief, *env, f"run_dir={root}/200m")
    print(f"DreamerV3 at size 200m, {rows:,} rows", *lines, sep="\n")


def atari(root: Path) -> None:
    for game in ("Pong", "Breakout", "MsPacman"):
        env = ["env=atari", f"env.id=ale_py:ALE/{game}-v5", "env.frame_stack=1", "env.num_envs=1"]
        idle = ["algo.total_steps=2000", "algo.rollout_steps=4096"]  # an untrained policy plays
        with contextlib.redirect_stderr(io.StringIO()):
            run = train("exp=ppo", *env, *idle, f"run_dir={root / game}")
        raw = runs.rows(run)["rgb"].nbytes
        stored = bytes_written(next(run.glob("checkpoints/*/buffer_0")))
        print(f"{game}: {raw / 1e6:.1f} MB of frames, and the snapshot is {stored / raw:.1%} of it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["dreamer", "200m", "atari"])
    parser.add_argument("--rows", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "dreamer" in options.parts:
            dreamer(options.rows, Path(scratch))
        if "200m" in options.parts:
            size_200m(options.rows, Path(scratch))
        if "atari" in options.parts:
            atari(Path(scratch))
