"""What Atari needs beyond Gymnasium's preprocessing."""

from typing import Any

import gymnasium as gym

from framework.envs.wrappers import LIFE_LOST


class ReportLostLives(gym.Wrapper[Any, Any, Any, Any]):
    """Makes training end an episode at each lost life. `info["life_lost"]` tells other wrappers."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info[LIFE_LOST] = info["life_lost"] = info["lives"] < self._lives
        self._lives = info["lives"]
        return observation, reward, terminated, truncated, info
