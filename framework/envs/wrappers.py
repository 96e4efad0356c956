"""The wrappers that we put around environments."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from framework.envs.suites.opengl import choose_backend
from framework.errors import FrameworkError

Env = gym.Env[Any, Any]
LIFE_LOST = "life_lost"  # the key of `info` at which training ends an episode, and the game goes on
_REUSE_THEIR_WORLD = ("gymnasium.envs.box2d.bipedal_walker", "gymnasium.envs.box2d.car_racing")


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


def repair(env: Env) -> Env:
    """Keep Gymnasium's simulators from depending on earlier episodes, or on each other."""
    if type(env.unwrapped).__module__ in _REUSE_THEIR_WORLD:
        return FreshWorld(env)
    if hasattr(env.unwrapped, "mujoco_renderer") and env.render_mode == "rgb_array":
        return OwnRenderer(env)
    return env


class FreshWorld(gym.Wrapper[Any, Any, Any, Any]):
    """A used Box2D world solves contacts in another order, which a replay cannot know."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        base: Any = self.unwrapped
        base._destroy()
        base.world = type(base.world)(gravity=tuple(base.world.gravity))
        return self.env.reset(**options)


class OwnRenderer(gym.Wrapper[Any, Any, Any, Any]):
    """MuJoCo draws with, and frees things in, the OpenGL context of whoever rendered last."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        choose_backend(required=True)
        env.reset(seed=0)
        env.render()  # the first frame aims the camera for good
        self._viewer = env.get_wrapper_attr("mujoco_renderer").viewer

    def render(self) -> Any:
        self._viewer.make_context_current()
        return self.env.render()

    def close(self) -> None:
        self._viewer.make_context_current()
        self._viewer.con.free()
        self.env.close()


#: The attributes that hold all the state of each.
STATE_OF_WRAPPERS: dict[type, tuple[str, ...]] = {
    ActionRepeat: (),
    CheckResults: (),
    OwnRenderer: (),
    Score: ("episode_score",),
}
