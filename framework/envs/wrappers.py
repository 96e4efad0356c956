"""The wrappers that we put around environments."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from framework.errors import FrameworkError

Env = gym.Env[Any, Any]


class Score(gym.Wrapper[Any, Any, Any, Any]):
    """Sums the environment's own rewards, beneath any wrapper that clips or rescales them."""

    episode_score = 0.0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.episode_score = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = as_number(reward, "reward")
        self.episode_score += reward
        return observation, reward, terminated, truncated, info


class CheckResults(gym.Wrapper[Any, Any, Any, Any]):
    """Names the mistake of an environment that was written for the old Gym."""

    def reset(self, **options: Any) -> Any:
        return _expect(self.env.reset(**options), "reset", "observation, info")

    def step(self, action: Any) -> Any:
        names = "observation, reward, terminated, truncated, info"
        return _expect(self.env.step(action), "step", names)


def _expect(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, tuple) or len(result) != names.count(",") + 1:
        raise FrameworkError(f"The environment's {method} must return ({names}), as in Gymnasium.")
    return result


def as_number(value: Any, name: str) -> float:
    try:
        return float(value if isinstance(value, float) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise FrameworkError(f"The environment's {name} is not one number: {value!r}") from None


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, times: int) -> None:
        super().__init__(env)
        self.times = times

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
