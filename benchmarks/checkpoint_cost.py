"""What whole checkpoints cost: Dreamer's, whose latents are rewritten, and one of Atari frames.

    python -m benchmarks.checkpoint_cost [dreamer] [atari] [--rows 200000]

The Dreamer run fills a mapped buffer with random 64 x 64 x 3 frames and checkpoints, then takes 1%
more steps with its usual updates and checkpoints again. It needs 5 GB in the temporary folder.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

import framework
from benchmarks.snapshot_cost import bytes_written, measure
from framework.run import Run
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


def train(*overrides: str) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        return framework.train([*runs.QUIET, *overrides])


def dreamer(rows: int, root: Path) -> None:
    gym.register("Noise-v0", Noise, max_episode_steps=1000)
    save, resume, costs = Run.save, Run.resume, []

    def measured_save(run: Run) -> None:
        cost = measure(lambda: save(run))
        costs.append((cost, bytes_written(run.folder / "checkpoints" / f"step_{run.step}")))

    def measured_resume(*arguments: object) -> None:
        costs.append(measure(lambda: resume(*arguments)))

    sizes = [f"buffer.size={rows}", f"algo.learning_starts={rows}", f"checkpoint.every={rows}"]
    env = ["env.id=Noise-v0", "env.num_envs=16", "buffer.memmap=True", f"run_dir={root}/dreamer"]
    with mock.patch.multiple(Run, save=measured_save, resume=measured_resume):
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
    parser.add_argument("parts", nargs="*", default=["dreamer", "atari"])
    parser.add_argument("--rows", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "dreamer" in options.parts:
            dreamer(options.rows, Path(scratch))
        if "atari" in options.parts:
            atari(Path(scratch))
