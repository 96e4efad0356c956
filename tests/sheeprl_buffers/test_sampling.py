"""What the samplers draw, and how often."""

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    NotEnoughData,
    ReplayBuffer,
    SequentialReplayBuffer,
    sampling,
)
from tests.sheeprl_buffers.builders import (
    CLASSES,
    DRAWS,
    assert_drawn_as,
    episodes,
    make,
    rows,
    streams,
    windows,
)


def test_rows_are_uniform_after_the_ring_wraps():
    buffer = make(ReplayBuffer, 5, 2)
    buffer.add(streams(8, 2))
    starts = [3, 4, 5, 6, 1003, 1004, 1005, 1006]
    assert_drawn_as(buffer.sample(DRAWS)["tag"], dict.fromkeys([*starts, 7, 1007], 1))
    assert_drawn_as(buffer.sample(DRAWS, True)["tag"], dict.fromkeys(starts, 1))


def test_windows_are_uniform_over_uneven_environments():
    buffer = make(EnvIndependentReplayBuffer, 6, 3, buffer_cls=SequentialReplayBuffer)
    buffer.add(rows(range(9)), [0])
    buffer.add(rows(range(100, 104)), [2])
    drawn = buffer.sample(DRAWS, sequence_length=3)["tag"][0, 0]
    assert_drawn_as(drawn, dict.fromkeys([3, 4, 5, 6, 100, 101], 1))


@pytest.mark.parametrize("cls", CLASSES)
def test_transitions_are_uniform_over_legal_starts(cls):
    buffer = make(cls, 20)
    buffer.add(episodes(2, 1, 4))
    buffer.add(rows([7, 8, 9, 10], is_first=[1, 0, 1, 0]))  # 8 has no end flag, yet leads nowhere
    drawn = buffer.sample_transitions(DRAWS)["tag"]
    assert_drawn_as(drawn, dict.fromkeys([0, 3, 4, 5, 7, 9], 1))


def test_rare_starts_are_uniform_too():
    buffer = make(ReplayBuffer, 200)
    buffer.add(episodes(*[1] * 90, 3, *[1] * 90, 2))
    drawn = [buffer.sample_transitions(4)["tag"] for _ in range(500)]
    assert_drawn_as(drawn, {90: 1, 91: 1, 183: 1})


@pytest.mark.parametrize(
    ("prioritize_ends", "weights"),
    [(False, {3: 1, 4: 1, 7: 2}), (True, {3: 1, 4: 4, 7: 5})],
)
def test_sample_draws_an_episode_and_then_a_start(prioritize_ends, weights):
    buffer = make(EpisodeBuffer, 20)
    buffer.prioritize_ends = prioritize_ends
    buffer.add(episodes(2, 1, 4, 3))
    buffer.add(rows(range(10, 15)))
    assert_drawn_as(buffer.sample(DRAWS, sequence_length=3)["tag"][0, 0], weights)


@pytest.mark.parametrize(("prioritize_ends", "last"), [(False, 1), (True, 4)])
def test_episode_sequences_cover_short_and_open_episodes(prioritize_ends, last):
    buffer = make(EpisodeBuffer, 20, prioritize_ends=prioritize_ends)
    buffer.add(episodes(2, 5, start=1))
    buffer.add(rows(range(8, 12)))
    batch = buffer.sample_sequences(DRAWS, 3)
    assert_drawn_as(batch["tag"][0], {1: last, 3: 1, 4: 1, 5: last, 8: 1, 9: last})
    padding = ~batch["_mask"]
    assert (padding.any(axis=0) == (batch["tag"][0, :, 0] == 1)).all()
    assert (batch["_ids"][padding] == -1).all()
    assert not any(batch[key][padding].any() for key in rows([0]))


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("flag_type", [bool, np.uint8, np.float32])
@pytest.mark.parametrize(("terminated", "truncated"), [(0, 1), (1, 0), (1, 1)])
def test_n_step_windows_stop_at_the_final_observation(cls, flag_type, terminated, truncated):
    end = np.array([0, 0, 0, 1, 0])
    data = rows([9, 10, 11, 12, 50], end * terminated, end * truncated, [1, 0, 0, 0, 1])
    data["rewards"][:, 0, 0] = [0, 1, 2, 4, 100]
    buffer = make(cls, 10)
    buffer.add({k: v.astype(flag_type) if v.dtype == bool else v for k, v in data.items()})
    batch = buffer.sample_transitions(100, n_step=3, gamma=0.5)
    found = np.hstack([batch[key] for key in ("tag", "next_tag", "rewards", "_discounts")])
    on = 1 - terminated
    assert set(map(tuple, found)) == {(9, 12, 3, on / 8), (10, 12, 4, on / 4), (11, 12, 4, on / 2)}
    assert batch["rewards"].dtype == batch["_discounts"].dtype == np.float32
    assert batch["_ids"].shape == (100,)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_refused_sample_leaves_the_generator_alone(cls):
    asked, spared = make(cls, 50), make(cls, 50)
    for buffer in (asked, spared):
        buffer.add(episodes(1, 1, 1))
    with pytest.raises(NotEnoughData):
        asked.sample_transitions(4)
    assert windows(asked.sample_sequences(30, 1)) == windows(spared.sample_sequences(30, 1))


def test_online_serves_each_new_window_once_and_oldest_first():
    buffer = make(SequentialReplayBuffer, 1000, 2)
    buffer.add(streams(7, 2))
    assert windows(buffer.sample_sequences(3, 3, True)) == [
        (0, 1, 2),
        (1000, 1001, 1002),
        (3, 4, 5),
    ]
    buffer.add(streams(2, 2, start=7))
    assert buffer.sample(3, sequence_length=3, online=True)["tag"][0, 0, :, 0].tolist() == [
        1003,
        6,
        1006,
    ]
    buffer.add(streams(1100, 2, start=9))  # what was overwritten is no longer owed
    assert windows(buffer.sample_sequences(1, 3, True)) == [(109, 110, 111)]


def test_online_serves_short_episodes_tails_and_open_episodes():
    buffer = make(EpisodeBuffer, 100)
    buffer.add(episodes(2, 7))
    buffer.add(rows([9, 10, 11, 12]))
    expected = [(0, 1), (2, 3, 4), (5, 6, 7), (6, 7, 8), (9, 10, 11)]
    assert [windows(buffer.sample_sequences(1, 3, True))[0] for _ in expected] == expected
    buffer.truncate_episodes()
    assert windows(buffer.sample_sequences(1, 3, True)) == [(10, 11, 12)]


def test_online_misses_no_row_of_interleaved_episodes(monkeypatch):
    # Random windows would hide the gaps, so each is the very first one.
    monkeypatch.setattr(sampling, "draw", lambda rng, pool, count, wanted: np.zeros(count, int))
    buffer, rng, seen = make(EpisodeBuffer, 2000, 3), np.random.default_rng(0), set()
    for step in range(600):
        ended = (rng.random((1, 3)) < [0.5, 0.1, 0.01]) | (step == 599)
        buffer.add(rows([step + 1000 * np.arange(3)], terminated=ended))
        if step % 4 == 0:
            seen.update(*windows(buffer.sample_sequences(2, 4, online=True)))
    for _ in range(100):
        seen.update(*windows(buffer.sample_sequences(5, 4, online=True)))
    assert len(seen) == 1800


def test_online_sample_passes_over_episodes_that_are_too_short():
    buffer = make(EpisodeBuffer, 100)
    buffer.add(episodes(*[1] * 20, 3, 1, 3, 1, 4))
    drawn = buffer.sample(4, sequence_length=3, online=True)["tag"][0, 0, :, 0]
    assert drawn.tolist() == [20, 24, 28, 29]
