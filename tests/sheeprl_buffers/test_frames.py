"""Frames are stored once, and stacked when they are sampled."""

import gymnasium as gym
import numpy as np
import pytest

from sheeprl_buffers import ReplayBuffer
from tests.sheeprl_buffers.builders import CLASSES, episodes, make, rows, streams


def play(seed, n_rows):
    """Rows of CartPole with single frames, and the stacks that Gymnasium's wrapper shows."""
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1", max_episode_steps=9), 4)
    env.action_space.seed(seed)
    played = [(env.reset(seed=seed)[0], False, False, True)]
    while len(played) < n_rows:
        if any(played[-1][1:3]):
            played.append((env.reset()[0], False, False, True))
        else:
            stack, _, terminated, truncated, _ = env.step(env.action_space.sample())
            played.append((stack, terminated, truncated, False))
    return [np.array(column) for column in zip(*played, strict=True)]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("cls", CLASSES)
def test_stacks_equal_gymnasium_s_also_after_the_ring_wraps(cls, device):
    stacks, *flags = (np.stack(pair, 1) for pair in zip(play(0, 57), play(1, 57), strict=True))
    buffer = make(cls, 25, 2, obs_keys=["state"], frame_stack=4, device=device)
    buffer.add(rows(np.arange(114).reshape(57, 2), *flags) | {"state": stacks[:, :, -1]})
    stacks = stacks.reshape(114, 4, 4)
    for batch in (buffer.sample_sequences(300, 3, online=True), buffer.sample(300, True)):
        batch = {key: np.asarray(value) for key, value in batch.items()}
        tags = batch["tag"][..., 0]
        np.testing.assert_array_equal(batch["state"], stacks[tags])
        assert batch["is_first"].any()
    np.testing.assert_array_equal(batch["next_state"], stacks[tags + 2])
    batch = buffer.sample_transitions(300, n_step=2, gamma=0.5)
    tags = buffer.get(batch["_ids"])["tag"][:, 0]
    ends = np.where(np.logical_or(*flags[:2]).ravel()[tags + 2] | (tags >= 110), 2, 4) + tags
    np.testing.assert_array_equal(batch["state"], stacks[tags])
    np.testing.assert_array_equal(batch["next_state"], stacks[ends])


def test_a_row_whose_earlier_frames_are_lost_is_not_drawn(tmp_path):
    two = make(ReplayBuffer, 4, 2)
    two.add(streams(6, 2))
    two.save(tmp_path)
    joined = make(ReplayBuffer, 8, frame_stack=3)
    joined.restore(tmp_path)
    drawn = set(map(tuple, joined.sample(100)["tag"][0, :, :, 0].tolist()))
    assert drawn == {(2, 3, 4), (3, 4, 5), (1002, 1003, 1004), (1003, 1004, 1005)}


def test_stacking_needs_to_know_where_episodes_begin():
    data = episodes(3)
    del data["is_first"]
    with pytest.raises(KeyError, match=r"frame_stack.*is_first"):
        make(ReplayBuffer, 4, frame_stack=2).add(data)


def test_ten_thousand_stacked_frames_take_71_megabytes(tmp_path):
    buffer = make(ReplayBuffer, 10_000, folder=tmp_path, obs_keys=["rgb"], frame_stack=4)
    buffer.add(episodes(9) | {"rgb": np.ones((9, 1, 84, 84), np.uint8)})
    assert round(sum(file.stat().st_size for file in tmp_path.iterdir()) / 1e6) == 71
    assert buffer.sample_transitions(2)["next_rgb"].shape == (2, 4, 84, 84)
