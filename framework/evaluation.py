"""Measures a policy's return, in an environment of its own."""

import itertools
import json
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from framework import randomness
from framework.agent import Agent, make_agent
from framework.checkpoint_folder import find_checkpoint
from framework.config.checks import Count, Natural, build
from framework.config.command import Command
from framework.config.schema import EnvConfig, EvalConfig
from framework.envs.make import Env, make_env
from framework.errors import ConfigError, FrameworkError, suggest
from framework.policy import Policy
from framework.saved_config import refuse_misfit, resumed_config
from framework.spaces import Spaces

log = logging.getLogger(__name__)

_MAX_VIDEO_FRAMES = 2000  # a GIF is held in memory until it is written


@dataclass(frozen=True)
class Scores:
    returns: list[float]
    lengths: list[int]

    def summary(self) -> dict[str, float]:
        statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
        return {name: float(function(self.returns)) for name, function in statistics.items()}

    def metrics(self) -> dict[str, float]:
        summary = self.summary()
        means = {"eval/return": summary.pop("mean"), "eval/length": float(np.mean(self.lengths))}
        return means | {f"eval/return_{name}": value for name, value in summary.items()}

    def __str__(self) -> str:
        text = (
            "Return over {n} episodes: mean {mean:.1f}, std {std:.1f}, min {min:.1f}, max {max:.1f}"
        )
        return text.format(n=len(self.returns), **self.summary())


def evaluate(
    agent: Agent,
    env_config: EnvConfig,
    config: EvalConfig,
    video: Path | None = None,
    deterministic: bool | None = None,
) -> Scores:
    """Play episode `i` from `reset(seed=config.seed + i)`. No global generator is disturbed."""
    scores = Scores([], [])
    with randomness.preserved():
        randomness.seed(config.seed)
        policy = Policy(agent, deterministic, config.seed)
        with closing(make_env(env_config, render=video is not None)) as env:
            for i in range(config.episodes):
                rewards = _play(policy, env, config.seed + i, config.max_episode_steps, video)
                scores.returns.append(sum(rewards))
                scores.lengths.append(len(rewards))
                video = None
    if config.max_episode_steps in scores.lengths:
        log.warning("Episodes were cut at eval.max_episode_steps=%d.", config.max_episode_steps)
    return scores


def _play(policy: Policy, env: Env, seed: int, max_steps: int, video: Path | None) -> list[float]:
    rewards: list[float] = []
    frames: list[Image.Image] = []
    policy.reset()
    observation, _ = env.reset(seed=seed)
    terminated = truncated = False
    for step in itertools.count():
        if video and step < _MAX_VIDEO_FRAMES:
            frame = Image.fromarray(np.asarray(env.render()))
            frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
        if terminated or truncated or step == max_steps:
            break
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        rewards.append(float(np.asarray(reward).item()))
        if not np.isfinite(rewards[-1]):
            raise FrameworkError(f"The reward at step {step} of an evaluation is {rewards[-1]}.")
    if video:
        video.parent.mkdir(parents=True, exist_ok=True)
        duration = max(1000 / (env.metadata.get("render_fps") or 30), 20)  # GIF's shortest
        frames[0].save(video, save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return rewards


@dataclass(frozen=True)
class EvalOptions:
    """The keys of `python -m framework eval`. None keeps the run's own setting."""

    episodes: Count | None = None
    seed: Natural | None = None
    deterministic: bool | None = None
    video: str | None = None
    json: bool = False


def evaluate_checkpoint(path: str, arguments: Sequence[str]) -> str:
    """What `python -m framework eval` prints."""
    command = Command(arguments)
    names = vars(EvalOptions())
    options = build(
        EvalOptions, {key: command.edits.pop(key) for key in names & command.edits.keys()}
    )
    for key in (*command.edits, *command.choices):
        if key.split(".")[0] not in ("env", "eval", "num_threads") and "_target_" not in key:
            raise ConfigError(f"eval does not take '{key}'. {suggest(key, [*names, 'env.*'])}")
    video = Path(command.texts["video"] or "").expanduser() if options.video else None
    if video and video.suffix.lower() != ".gif":
        raise ConfigError(f"'video' must be the path of a .gif file, not '{options.video}'.")

    checkpoint = find_checkpoint(path, with_buffers=False)
    config = resumed_config(checkpoint, command, builds=["algo", "env"])
    torch.set_num_threads(config.num_threads)
    with closing(make_env(config.env)) as env:
        agent = make_agent(config.algo, Spaces(env.observation_space, env.action_space, config.env))
    state = checkpoint.state()
    refuse_misfit(checkpoint, state, config, agent)
    agent.load_state_dict(state["agent"])

    episodes = options.episodes or config.eval.episodes or 20
    seed = config.eval.seed if options.seed is None else options.seed
    settings = EvalConfig(None, episodes, seed, config.eval.max_episode_steps)
    scores = evaluate(agent.eval(), config.env, settings, video, options.deterministic)
    if not options.json:
        return f"{checkpoint.path} on {config.env.id}, from seed {seed}\n{scores}"
    record = {"checkpoint": str(checkpoint.path), "step": checkpoint.step, "env": config.env.id}
    record |= {"episodes": episodes, "seed": seed}
    return json.dumps(record | scores.summary() | vars(scores))
