"""Measures a policy's return, in an environment of its own."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from framework.config.schema import EnvConfig, EvalConfig
from framework.envs.make import opened_env
from framework.envs.restore.layer_state import seed_spaces
from framework.envs.watchdog import HangGuard
from framework.envs.wrappers import Env
from framework.errors import FrameworkError
from framework.policy import Policy
from framework.state import randomness

log = logging.getLogger(__name__)

_MAX_VIDEO_FRAMES = 2000  # a GIF is held in memory until it is written


class Scores(NamedTuple):
    returns: list[float]
    lengths: list[int]

    def summary(self) -> dict[str, float]:
        names = "mean", "std", "min", "max"
        return {name: float(getattr(np, name)(self.returns)) for name in names}

    def metrics(self) -> dict[str, float]:
        summary = self.summary()
        means = {"eval/return": summary.pop("mean"), "eval/length": float(np.mean(self.lengths))}
        return means | {f"eval/return_{name}": value for name, value in summary.items()}

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.1f}" for name, value in self.summary().items())
        return f"Return over {len(self.returns)} episodes: {figures}"


class Interrupted(Exception):
    """An evaluation was asked to stop."""


def evaluate(
    policy: Policy,
    env_config: EnvConfig,
    config: EvalConfig,
    video: Path | None = None,
    must_stop: Callable[[], bool] = bool,
) -> Scores:
    """Play episode `i` from `reset(seed=config.seed + i)`. No global generator is disturbed."""
    scores, guard = Scores([], []), HangGuard("The evaluation's environment")
    with randomness.preserved():
        randomness.seed(config.seed)
        with opened_env(env_config, video is not None, guard) as env:
            seed_spaces(env, config.seed)
            for i in range(config.episodes):
                frames, length = [], 0
                for length in _play(policy, env, guard, config.seed + i, config.max_episode_steps):
                    if must_stop():
                        raise Interrupted
                    if video and i == 0 and length < _MAX_VIDEO_FRAMES:
                        frame = Image.fromarray(np.asarray(guard.call(env.render)))
                        frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
                scores.returns.append(env.get_wrapper_attr("episode_score"))
                scores.lengths.append(length)
                if video and frames:
                    _save_gif(video, frames, env.metadata.get("render_fps") or 30)
    if not np.isfinite(scores.returns).all():
        raise FrameworkError("The environment returned NaN or infinity in 'rewards' in evaluation.")
    if config.max_episode_steps in scores.lengths:
        log.warning("Episodes were cut at eval.max_episode_steps=%d.", config.max_episode_steps)
    return scores


def _play(policy: Policy, env: Env, guard: HangGuard, seed: int, max_steps: int) -> Iterator[int]:
    """Yields the count of steps so far, after the reset and after each step."""
    policy.reset()
    observation, _ = guard.call(partial(env.reset, seed=seed))
    yield 0
    for step in range(1, max_steps + 1):
        observation, _, terminated, truncated, _ = guard.call(env.step, policy(observation))
        yield step
        if terminated or truncated:
            return


def _save_gif(path: Path, frames: list[Image.Image], fps: float) -> None:
    duration = max(1000 / fps, 20)  # a GIF's shortest, in milliseconds
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=duration, loop=0)
    except OSError as error:
        log.warning("The video could not be written to %s: %s", path, error)
