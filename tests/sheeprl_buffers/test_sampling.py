"""What the samplers draw, and how often."""

import itertools
from collections import Counter

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    NotEnoughData,
    Prioritized,
    ReplayBuffer,
    SequentialReplayBuffer,
    WithoutReplacement,
)
from sheeprl_buffers.sampling import rejection
from tests.sheeprl_buffers.builders import (
    CLASSES,
    DRAWS,
    assert_drawn_as,
    episodes,
    make,
    rows,
    streams,
    tags,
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
    monkeypatch.setattr(
        rejection, "draw", lambda rng, candidates, filters, count, _: np.zeros(count, int)
    )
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


def wrapped(cls, **options):
    """Holds episodes of tags 10-13 and 14-15, and an open one of 16-17; a ring also row 9."""
    buffer = make(cls, 9 if cls is not EpisodeBuffer else 7, **options)
    buffer.add(episodes(5, 5, 4, 2))
    buffer.add(rows([16, 17], is_first=[1, 0]))
    return buffer


@pytest.mark.parametrize("cls", CLASSES)
def test_histories_are_uniform_and_stay_inside_their_episode(cls):
    batch = wrapped(cls).sample_history(DRAWS, 3)
    assert_drawn_as(batch["tag"][-1], dict.fromkeys(range(10, 18), 1))  # 9 has lost its history
    assert {(10,), (10, 11), (11, 12, 13), (14, 15)} <= set(windows(batch))


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("discount", [1, 0.5])
@pytest.mark.parametrize("cutoff", ["hard", "soft"])
def test_offsets_are_uniform_or_geometric(cls, discount, cutoff):
    batch = wrapped(cls).sample_pairs(DRAWS, 3, discount, cutoff)
    left = dict(zip(range(9, 18), [0, 3, 2, 1, 0, 1, 0, 1, 0], strict=True))
    chances = Counter()
    for tag in range(9 + (cls is EpisodeBuffer), 18):
        for offset in range(3) if cutoff == "soft" or left[tag] >= 2 else ():
            chances[10 * tag + min(offset, left[tag])] += discount**offset
    assert_drawn_as(10 * batch["tag"][:, 0] + batch["_offsets"], chances)
    assert (batch["future_tag"][:, 0] == batch["tag"][:, 0] + batch["_offsets"]).all()


@pytest.mark.parametrize("cls", CLASSES)
def test_whole_episodes_are_uniform_or_follow_their_first_row_s_priority(cls):
    assert_drawn_as(wrapped(cls).sample_episodes(DRAWS)["_lengths"], {4: 1, 2: 1})
    buffer = wrapped(cls, sampler=Prioritized(alpha=1))
    buffer.update_priorities(buffer.get_all_data()["_ids"][:, 0], [1, 3])
    assert_drawn_as(buffer.sample_episodes(DRAWS)["_lengths"], {4: 1, 2: 3})


@pytest.mark.parametrize("cls", CLASSES)
def test_an_epoch_draws_each_start_once_in_a_uniform_order(cls):
    buffer, starts = wrapped(cls, sampler=WithoutReplacement()), [10, 11, 12, 14, 16]
    drawn = [buffer.sample_transitions(size)["tag"] for size in (3, 4, 1, 3992)]
    epochs = np.concatenate(drawn).reshape(-1, 5)
    assert (np.sort(epochs) == starts).all()
    orders = {100 * one + two: 1 for one, two in itertools.permutations(starts, 2)}
    assert_drawn_as(epochs[:, :2] @ [100, 1], orders)


def test_an_epoch_passes_over_overwritten_rows_and_leaves_new_ones_to_the_next():
    buffer = make(ReplayBuffer, 50, sampler=WithoutReplacement())
    buffer.add(rows(range(50)))
    owed = set(range(20, 50)) - set(buffer.sample(10)["tag"].ravel())
    buffer.add(rows(range(50, 70)))
    assert sorted(buffer.sample(len(owed))["tag"].ravel()) == sorted(owed)
    assert sorted(buffer.sample(50)["tag"].ravel()) == list(range(20, 70))


@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_random_eviction_takes_any_age_alike_and_sampling_stays_uniform(cls):
    buffer, ages = make(cls, 10, eviction="random"), []
    buffer.add(episodes(*[2] * 5))
    count = 2 if cls is EpisodeBuffer else 1
    for start in range(10, 1200, 2):
        before = tags(buffer)
        buffer.add(episodes(count, start=start))
        ages.append(np.isin(before, tags(buffer)).argmin())
    assert_drawn_as(ages, dict.fromkeys(range(0, 10, count), 1))
    assert_drawn_as(buffer.sample(DRAWS)["tag"], dict.fromkeys(tags(buffer), 1))


def test_rows_are_uniform_across_the_holes_that_random_eviction_leaves():
    buffer = make(EpisodeBuffer, 60, eviction="random")
    for start in range(0, 300, 10):
        buffer.add(episodes(2, 5, 3, start=start))
        assert_drawn_as(buffer.sample_sequences(3000, 1)["tag"], dict.fromkeys(tags(buffer), 1))
