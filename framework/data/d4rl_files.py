"""Reads D4RL's layout: flat arrays with one entry for each step, episode after episode."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from framework.config.schema import EnvConfig
from framework.data.recorded_steps import (
    array_name,
    episode_spans,
    observed_parts,
    read_actions,
    read_observations,
    read_scalars,
    to_episodes,
)
from framework.errors import ConfigError
from framework.spaces import Spaces
from framework.spaces.observations import Arrays, walk

log = logging.getLogger(__name__)


def array_names(spaces: Spaces) -> list[str]:
    """Lists every array that `read` may use."""
    return [*_required_names(spaces), *_observation_names("next_observations", spaces), "timeouts"]


def read(
    arrays: Mapping[str, Any], config: EnvConfig, spaces: Spaces, source: str
) -> Iterator[Arrays]:
    """`arrays` may lie on a disk: they are read an episode at a time."""
    next_names = _observation_names("next_observations", spaces)
    has_next = any(name in arrays for name in next_names)
    _check_layout(arrays, _required_names(spaces) + (next_names if has_next else []), source)
    terminated = read_scalars(arrays, "terminals", source) != 0
    if "timeouts" in arrays:
        truncated = read_scalars(arrays, "timeouts", source) != 0
    else:
        truncated = (
            np.zeros_like(terminated) if has_next else _infer_timeouts(terminated, config, source)
        )
    read_as = spaces.observation_space, spaces.preprocess, source
    dtypes = [arrays[name].dtype for name in arrays if "observations" in name.partition("/")[0]]
    n_flagged = truncated.sum()
    for span in episode_spans(terminated | truncated):
        steps = {name: array[span] for name, array in arrays.items()}
        observations, next_observations = read_observations(steps, "observations", *read_as), None
        if has_next:
            next_observations = read_observations(steps, "next_observations", *read_as)
            truncated[span][:-1] = _discontinuities(observations, next_observations, dtypes)
        actions = read_actions(steps, spaces, source)
        rewards = read_scalars(steps, "rewards", source)
        yield from to_episodes(
            observations, next_observations, actions, rewards, terminated[span], truncated[span]
        )
    if n_cuts := truncated.sum() - n_flagged:
        log.warning(
            f"In {n_cuts:,} of the {len(truncated):,} steps in {source}, no flag ends the episode, "
            "but 'next_observations' is not what the next step observes. Episodes were cut there."
        )


def _required_names(spaces: Spaces) -> list[str]:
    actions = [array_name("actions", path) for path, _ in walk(spaces.action_space)]
    return [*_observation_names("observations", spaces), *actions, "rewards", "terminals"]


def _observation_names(root: str, spaces: Spaces) -> list[str]:
    return [array_name(root, path) for path in observed_parts(spaces.preprocess)]


def _check_layout(arrays: Mapping[str, Any], needed: list[str], source: str) -> None:
    if missing := [name for name in needed if name not in arrays]:
        raise ConfigError(
            f"{source} is no export of a buffer, and for D4RL's layout it lacks {missing}."
        )
    if len({array.shape[:1] for array in arrays.values()}) > 1 or not arrays["rewards"].shape:
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        raise ConfigError(f"The arrays in {source} need one entry for each step, but are {shapes}.")


def _discontinuities(
    observations: Arrays, next_observations: Arrays, dtypes: list[np.dtype[Any]]
) -> NDArray[np.bool_]:
    """For each step but the last, whether the next one starts somewhere else than it led.

    `dtypes` are those in the file, of which float16 rounds by more than `isclose` allows.
    """
    half = np.finfo(np.float16)
    is_half = any(dtype.type is np.float16 for dtype in dtypes)
    tolerances = (half.eps, half.smallest_subnormal) if is_half else (1e-5, 1e-8)
    same = [
        np.isclose(next_observations[key][:-1], observations[key][1:], *tolerances)
        for key in observations
    ]
    return ~np.all([each.all(tuple(range(1, each.ndim))) for each in same], 0)


def _infer_timeouts(
    terminated: NDArray[np.bool_], config: EnvConfig, source: str
) -> NDArray[np.bool_]:
    """Marks the steps at which the environment's time limit was reached."""
    spec = gym.registry.get(config.id.rpartition(":")[2])
    limit = config.max_episode_steps or (spec and spec.max_episode_steps)
    timeouts = np.zeros_like(terminated)
    if not limit:
        return timeouts
    length = math.ceil(limit / config.action_repeat)
    for span in episode_spans(terminated):
        timeouts[span][length - 1 :: length] = True
    if (timeouts & ~terminated)[:-1].any():
        log.warning(
            "%s has neither 'timeouts' nor 'next_observations', so its episodes are taken to end "
            "at the time limit of %d steps. For another, set env.max_episode_steps.",
            source,
            length,
        )
    return timeouts
