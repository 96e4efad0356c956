"""A batch of observations is preprocessed as each of its members would be alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from framework.config.command import Command
from framework.envs.batched.simulator import Simulator


class Noise(gym.vector.VectorEnv):
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs, shape):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "NextStep"}
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.batch = np.random.default_rng(0).integers(256, size=(num_envs, *shape), dtype=np.uint8)


@pytest.mark.parametrize("change", [[], ["env.grayscale=True"], ["env.screen_size=12"]])
@pytest.mark.parametrize(
    "shape", ["2,3", "12,12", "1,12,12", "9,16,1", "12,12,3", "3,12,12", "12,12,12,1", "2,12,12,3"]
)
def test_numpy_and_torch_give_what_one_member_gives(shape, change):
    words = [f"env.make._target_={__name__}.Noise", f"env.make.shape=[{shape}]", "env.num_envs=2"]
    config = Command(["exp=ppo", *words, *change * (shape != "2,3")]).config().env
    simulator = Simulator(config, 0, torch.device("cpu"), render=False)
    batch = simulator.env.batch
    alone = [simulator.spaces.preprocess(member) for member in batch]
    for simulator.xp in (np, torch):
        [(key, column)] = simulator.read(batch).items()
        np.testing.assert_array_equal(column, np.stack([a[key] for a in alone]), strict=True)
        assert not np.shares_memory(column, batch)
