"""Buffers and rows for the tests. Every row carries a `tag` that no other row has."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    Field,
    ReplayBuffer,
    SequentialReplayBuffer,
)

ROOT = Path(__file__).parents[2]  # from where a child process can import the library
RINGS = [ReplayBuffer, SequentialReplayBuffer, EnvIndependentReplayBuffer]
CLASSES = [*RINGS, EpisodeBuffer]
DRAWS = 20_000
FIELDS = {
    "tag": Field(1, "int64"),
    **dict.fromkeys(["actions", "rewards"], Field(1)),
    **dict.fromkeys(["is_first", "terminated", "truncated"], Field(1, bool)),
}


def slow(*cases):
    """Parameters of a test that only the full suite runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def make(cls, size, n_envs=1, folder=None, minimum=1, **options):
    """A seeded buffer with room for `size` rows of each environment."""
    options = {"n_envs": n_envs, "obs_keys": ["tag"], "seed": 0, **options}
    options |= {"memmap": folder is not None, "memmap_dir": folder}
    if issubclass(cls, EpisodeBuffer):
        return cls(size * n_envs, minimum, **options)
    return cls(size, **options)


def rows(tags, terminated=0, truncated=0, is_first=0, rewards=None):
    """Row-format steps from `[steps]` or `[steps, n_envs]` tags."""
    tags = np.asarray(tags, np.int64)

    def column(values, dtype):
        return np.broadcast_to(values, tags.shape).astype(dtype).reshape(len(tags), -1, 1)

    return {
        "tag": column(tags, np.int64),
        "actions": column(tags + 0.5, np.float32),
        "rewards": column(tags if rewards is None else rewards, np.float32),
        "is_first": column(is_first, bool),
        "terminated": column(terminated, bool),
        "truncated": column(truncated, bool),
    }


def episodes(*lengths, start=0):
    """Terminated episodes of one environment, tagged `start`, `start + 1`, ..."""
    steps, stops = np.arange(sum(lengths)), np.cumsum(lengths)
    is_first, terminated = np.isin(steps, stops - lengths), np.isin(steps + 1, stops)
    return rows(start + steps, terminated=terminated, is_first=is_first)


def streams(n_steps, n_envs, start=0):
    """Steps of open episodes: environment `e` counts up from `1000 * e + start`."""
    return rows(start + np.arange(n_steps)[:, None] + 1000 * np.arange(n_envs))


def tags(buffer):
    return buffer.get_all_rows()["tag"].ravel().tolist() if buffer.n_stored else []


def windows(batch):
    """The tags of each window of `sample_sequences`, without padding."""
    pairs = zip(batch["tag"][..., 0].T, batch["_mask"].T, strict=True)
    return [tuple(window[mask].tolist()) for window, mask in pairs]


def unpadded(batch):
    """The tags of each episode of `sample_episodes`."""
    pairs = zip(np.asarray(batch["tag"])[..., 0], batch["_lengths"].tolist(), strict=True)
    return [episode[:length].tolist() for episode, length in pairs]


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(actual[key], value, err_msg=key, strict=True)


def assert_drawn_as(drawn, weights):
    """A chi-square test, with its bound five standard deviations out."""
    counts, total = Counter(np.ravel(drawn).tolist()), sum(weights.values())
    assert set(counts) == set(weights)
    expected = {tag: np.size(drawn) * weight / total for tag, weight in weights.items()}
    statistic = sum((counts[tag] - mean) ** 2 / mean for tag, mean in expected.items())
    assert statistic < len(weights) + 5 * (2 * len(weights)) ** 0.5
