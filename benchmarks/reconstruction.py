"""Trains Dreamer briefly on 64 x 64 images of a moving ball, and draws what it reconstructs.

python -m benchmarks.reconstruction [PICTURE.png]
"""

import sys
import tempfile

import gymnasium as gym
import numpy as np
import torch
from PIL import Image

import framework
import sheeprl_buffers
from tests import runs


class Ball(gym.Env):
    """The actions push a ball left, right, up and down. Being to the right pays."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.np_random.integers(4, size=2)
        return self.draw(), {}

    def step(self, action):
        self.cell = (self.cell + [(0, -1), (0, 1), (-1, 0), (1, 0)][action]) % 4
        return self.draw(), float(self.cell[1] == 3), False, False, {}

    def draw(self):
        offsets = np.indices((64, 64)) - (14 + 12 * self.cell)[:, None, None]
        inside = np.hypot(*offsets) < 11
        return np.where(inside[..., None], (255, 160, 0), (20, 40, 90)).astype(np.uint8)


if __name__ == "__main__":
    gym.register("Ball-v0", Ball, max_episode_steps=6)
    algo = "per_rank_batch_size=8 per_rank_sequence_length=4 horizon=3 learning_starts=200 lr=3e-3"
    overrides = [f"algo.{word}" for word in f"{algo} replay_ratio=0.25 total_steps=2600".split()]
    with tempfile.TemporaryDirectory() as scratch:
        place = ["buffer.memmap=True", "buffer.size=4000", f"run_dir={scratch}", "logger.every=4"]
        run = framework.train(["exp=dreamer_v3", "env.id=Ball-v0", *overrides, *place])
        losses = [m["loss/reconstruction"] for m in runs.metrics(run) if "loss/value" in m]
        agent = framework.load_policy(run).agent
        buffer = sheeprl_buffers.load(run / "checkpoints" / f"step_{runs.steps(run)[-1]}/buffer_0")
    batch = {key: torch.as_tensor(rows) for key, rows in buffer.sample_sequences(1, 13).items()}
    with torch.no_grad():
        h, z, _ = agent.observe(batch, agent.encoder(batch))
        decoded = (255 * agent.decoder(h, z.flatten(-2))["rgb"]).byte()
    strips = [torch.hstack(list(frames[1:, 0])) for frames in (batch["rgb"], decoded)]
    path = sys.argv[1] if len(sys.argv) > 1 else "reconstruction.png"
    Image.fromarray(torch.vstack(strips).numpy()).save(path)
    print(f"Reconstruction loss: {losses[0]:.1f} at first, {np.mean(losses[-10:]):.1f} at the end")
    print(f"{path} has real frames above their reconstructions.")
