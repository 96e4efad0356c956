"""Prioritized replay: who is drawn, with what weight, and what a restore keeps."""

import pickle
from copy import deepcopy

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    NotEnoughData,
    Prioritized,
    ReplayBuffer,
    load,
)
from tests.sheeprl_buffers.builders import (
    CLASSES,
    DRAWS,
    assert_drawn_as,
    assert_same,
    episodes,
    make,
    rows,
    streams,
    windows,
)

LINEAR = Prioritized(alpha=1, beta=1)


@pytest.fixture(autouse=True)
def deep_trees(monkeypatch):
    monkeypatch.setattr("sheeprl_buffers.sampling.sum_tree.TOP", 2)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def weighted(data, weights=None):
    """`data` with priorities, by default each row's tag."""
    tags = data["tag"][..., 0]
    return data | {"_priorities": tags if weights is None else np.reshape(weights, tags.shape)}


def firsts(buffer):
    return buffer.sample_sequences(DRAWS, 1)["tag"]


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_rows_transitions_and_sequences_follow_priorities_after_a_wrap(cls, alpha):
    buffer = make(cls, 40, sampler=Prioritized(alpha))
    buffer.add(weighted(episodes(*[10] * 7)))

    def chances(last_step):
        return {tag: tag**alpha for tag in range(30, 70) if tag % 10 <= last_step}

    assert_drawn_as(buffer.sample(DRAWS)["tag"], chances(9))
    assert_drawn_as(buffer.sample_transitions(DRAWS)["tag"], chances(8))
    inside = chances(7) if cls is EpisodeBuffer else {t: t**alpha for t in range(30, 68)}
    assert_drawn_as(buffer.sample_sequences(DRAWS, 3)["tag"][0], inside)


@pytest.mark.parametrize("alpha", [0, 1])
def test_a_row_of_weight_zero_is_never_drawn(alpha):
    buffer = make(ReplayBuffer, 600, sampler=Prioritized(alpha))
    buffer.add(weighted(rows(range(600)), np.zeros(600)))
    twin = deepcopy(buffer)
    with pytest.raises(NotEnoughData, match="above zero"):
        buffer.sample(1)
    for each in (buffer, twin):
        each.update_priorities([17, 599], [1e-30, 3e-30])
    assert buffer.sample(99)["_ids"].tolist() == twin.sample(99)["_ids"].tolist()
    assert_drawn_as(firsts(buffer), {17: 1, 599: 3**alpha})


def test_only_legal_windows_appear_though_short_episodes_are_most_urgent():
    buffer = make(EpisodeBuffer, 20, sampler=LINEAR)
    buffer.add(weighted(episodes(2, 1, 4, 3), [1e9] * 3 + [1, 2, 1e9, 1e9, 3, 1e9, 1e9]))
    drawn = buffer.sample(DRAWS, sequence_length=3)["tag"][0, :, :, 0]
    assert set(map(tuple, drawn.T.tolist())) == {(3, 4, 5), (4, 5, 6), (7, 8, 9)}
    assert_drawn_as(drawn[0], {3: 1, 4: 2, 7: 3})


@pytest.mark.parametrize("cls", CLASSES)
def test_new_rows_get_the_highest_and_updates_drop_stale_ids(cls):
    buffer = make(cls, 3, sampler=LINEAR)
    ids = []
    for tag in range(4):
        buffer.add(episodes(1, start=tag))
        ids.append(buffer.sample_sequences(50, 1)["_ids"].max())
    buffer.update_priorities([ids[0], -1, ids[2], ids[2], ids[3]], [99, 99, 50, 2, 5])
    buffer.add(episodes(1, start=4))
    assert_drawn_as(firsts(buffer), {2: 2, 3: 5, 4: 5})


def test_weights_undo_the_bias_as_beta_anneals():
    buffer = make(ReplayBuffer, 4, sampler=Prioritized(0.5, 0.0, 1.0, anneal_samples=2))
    buffer.add(weighted(rows([1, 16])))
    for expected in (1, 0.5, 0.25, 0.25):
        batch = buffer.sample_sequences(200, 1)
        assert batch["_weights"].dtype == np.float32
        found = set(zip(batch["tag"].ravel(), batch["_weights"], strict=True))
        assert found == {(1, 1), (16, expected)}


def test_online_windows_come_first_with_weight_one():
    buffer = make(ReplayBuffer, 9, sampler=LINEAR)
    buffer.add(weighted(rows(range(4)), [0, 1, 4, 0]))
    batch = buffer.sample_sequences(200, 2, online=True)
    assert windows(batch)[:2] == [(0, 1), (2, 3)] and batch["_weights"][:2].tolist() == [1, 1]
    assert set(batch["_weights"][2:]) == {1, 0.25}


@pytest.mark.parametrize("bad", [[1, -1], [1, np.nan], [1, np.inf], [1], [[1, 1]], ["a", "b"]])
def test_bad_priorities_are_refused_and_change_nothing(bad):
    buffer = make(ReplayBuffer, 4, sampler=LINEAR)
    buffer.add(weighted(rows([2, 3])))
    with pytest.raises(ValueError, match="riorit"):
        buffer.update_priorities([0, 1], bad)
    with pytest.raises(ValueError, match="riorit"):
        buffer.add(rows([4, 5]) | {"_priorities": np.array(bad)[:, None]})
    assert_drawn_as(firsts(buffer), {2: 2, 3: 3})


def test_a_uniform_buffer_refuses_priorities():
    buffer = make(ReplayBuffer, 4)
    assert buffer.sampler is None
    for call in (lambda: buffer.add(weighted(rows([1]))), lambda: buffer.update_priorities(0, 1)):
        with pytest.raises(ValueError, match="sampler=Prioritized"):
            call()


@pytest.mark.parametrize("cls", CLASSES)
def test_a_copy_draws_the_same_samples_and_weights(cls, tmp_path):
    def train(buffer, start):
        for step in range(start, start + 150):
            ended = np.array([[step % 7 == 6, step % 90 == 89]])
            buffer.add(streams(1, 2, step) | {"terminated": ended[..., None]})
            if step:
                batch = buffer.sample_transitions(8)
                buffer.update_priorities(batch["_ids"], np.sqrt(batch["tag"][:, 0] % 13 + 0.1))
        return batch

    buffer = make(cls, 60, 2, sampler=Prioritized(0.6, 0.4, 1.0, 1000))
    train(buffer, 0)
    buffer.save(tmp_path)
    copies = [load(tmp_path), pickle.loads(pickle.dumps(buffer))]
    expected = train(buffer, 150)
    for copy in copies:
        assert copy.sampler == buffer.sampler
        assert_same(train(copy, 150), expected)


@pytest.mark.parametrize("source", [ReplayBuffer, EpisodeBuffer])
@pytest.mark.parametrize(
    ("target", "n_envs"), [(ReplayBuffer, 1), (ReplayBuffer, 2), (EpisodeBuffer, 3)]
)
def test_any_layout_keeps_the_priorities_and_its_own_alpha(source, target, n_envs, tmp_path):
    saved = make(source, 6, sampler=Prioritized(0.1))
    saved.add(weighted(episodes(3, 3, 3)))
    saved.save(tmp_path)
    buffer = make(target, 6, n_envs, sampler=LINEAR)
    buffer.restore(tmp_path)
    assert_drawn_as(firsts(buffer), {tag: tag for tag in range(3, 9)})


def test_restoring_works_between_prioritized_and_uniform(tmp_path):
    urgent, plain = make(ReplayBuffer, 4, sampler=LINEAR), make(ReplayBuffer, 4)
    urgent.add(weighted(rows([0, 5])))
    for giver, taker in [(urgent, plain), (plain, urgent)]:
        giver.save(tmp_path)
        taker.restore(tmp_path)
        assert_drawn_as(firsts(taker), {0: 1, 5: 1})


def test_one_environment_s_view_stores_and_draws_by_its_parent_s_priorities():
    buffer = make(EnvIndependentReplayBuffer, 4, 2, sampler=LINEAR)
    buffer.store(tag=[5, 6], _priorities=[100, 1])
    buffer.buffer[1].store(tag=7, _priorities=3)
    assert buffer.position == (1, 2)
    assert_drawn_as(buffer.buffer[1].sample(DRAWS)["tag"], {6: 1, 7: 3})
