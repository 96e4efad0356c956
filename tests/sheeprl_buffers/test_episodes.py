"""Meta fields, the validation split, and the pairs of options that are refused."""

import pickle

import numpy as np
import pytest
import torch

from sheeprl_buffers import (
    EpisodeBuffer,
    Field,
    Prioritized,
    ReplayBuffer,
    WithoutReplacement,
    load,
)
from tests.sheeprl_buffers.builders import DRAWS, assert_drawn_as, episodes, make, rows, unpadded

META = {"meta_fields": {"goal": Field(dtype=int), "text": Field(500)}}


def with_goals(size=40, n_envs=1, count=30, **options):
    """Episode `e` has 4 rows, tagged from `10 * e`, and the goal `e`."""
    buffer = make(EpisodeBuffer, size, n_envs, **META, **options)
    for goal in range(count):
        steps = {key: value[:, 0] for key, value in episodes(4, start=10 * goal).items()}
        buffer.store_episode(**steps, goal=goal, text=np.full(500, goal), _env=goal % n_envs)
    return buffer


@pytest.mark.parametrize("eviction", ["oldest", "random"])
def test_every_sample_has_its_episode_s_meta_fields_in_any_copy(eviction, tmp_path):
    original = with_goals(20, 2, eviction=eviction)
    original.save(tmp_path)
    smaller, added = with_goals(30, count=3), with_goals(20, 2, count=0)
    smaller.restore(tmp_path)
    smaller.store_episode(
        **{k: v[:, 0] for k, v in episodes(4, start=990).items()}, goal=99, text=[99] * 500
    )
    added.add(original)
    for buffer in (original, load(tmp_path), pickle.loads(pickle.dumps(original)), smaller, added):
        for batch, one_row in [
            (buffer.sample(50, sequence_length=2), np.s_[:, 0]),
            (buffer.sample_transitions(50), ()),
            (buffer.sample_sequences(50, 6), 0),
            (buffer.sample_history(50, 3), -1),
            (buffer.sample_pairs(50, 3), ()),
            (buffer.sample_episodes(50), np.s_[:, 0]),
            (buffer.sample_recent(4), ()),
        ]:
            tags = batch["tag"][one_row]
            np.testing.assert_array_equal(batch["goal"], tags[..., 0] // 10, strict=True)
            assert (batch["text"] == batch["goal"][..., None]).all()


def test_meta_fields_take_room_once_for_each_live_episode():
    one_text = 500 * 4
    assert len(pickle.dumps(with_goals(count=200))) < 3 * 10 * one_text


def test_an_episode_needs_its_meta_fields_at_its_first_row_only():
    buffer = make(EpisodeBuffer, 9, meta_fields={"goal": Field()})
    with pytest.raises(KeyError, match="goal"):
        buffer.add(rows([1]))
    buffer.add(rows([1]) | {"goal": np.full((1, 1), 7)})
    with pytest.raises(KeyError, match="goal"):
        buffer.add(rows([2, 3], terminated=[1, 0]))
    buffer.add(rows([2], terminated=1))
    buffer.add_transition([5], [0], 0, [6], True, False, goal=8)
    assert buffer.get_all_data()["goal"].tolist() == [7, 8]


def test_a_buffer_without_the_meta_fields_refuses_their_snapshot(tmp_path):
    with_goals(count=1).save(tmp_path)
    with pytest.raises(ValueError, match=r"meta_fields.*goal"):
        make(ReplayBuffer, 9).restore(tmp_path)


def test_get_all_data_gives_the_chosen_fields_on_a_device():
    buffer = with_goals(count=2)
    data = buffer.get_all_data(["tag"], ["goal"], device="cpu")
    assert list(data) == ["tag", "_mask", "_ids", "_lengths", "goal"]
    assert unpadded(data) == [[0, 1, 2, 3], [10, 11, 12, 13]]
    assert torch.equal(data["goal"], torch.arange(2))
    with pytest.raises(KeyError, match="gaol"):
        buffer.get_all_data(meta_fields=["gaol"])


@pytest.mark.parametrize("sampler", [None, Prioritized(), WithoutReplacement()])
def test_the_split_holds_out_whole_episodes_and_the_same_after_a_reload(sampler, tmp_path):
    saved = with_goals(200, count=80, validation=0.2, sampler=sampler)
    with saved.validating():
        held = set(saved.get_all_data()["goal"].tolist())
    assert 9 <= len(held) <= 11
    saved.save(tmp_path)
    other = with_goals(100, 3, count=0, validation=0.2, sampler=sampler)
    other.restore(tmp_path)
    for buffer in (saved, load(tmp_path), other):
        with buffer.validating():
            assert_drawn_as(buffer.sample_transitions(DRAWS // 4)["goal"], dict.fromkeys(held, 1))
        trained = dict.fromkeys(set(range(30, 80)) - held, 1)
        assert_drawn_as(buffer.sample(DRAWS // 4)["goal"], trained)
        assert len(buffer.dataset("timestep")) == 4 * len(trained)
        if not isinstance(sampler, WithoutReplacement):
            assert not held & set(buffer.sample_sequences(200, 2, online=True)["goal"])


@pytest.mark.parametrize(
    ("cls", "options", "named"),
    [
        (ReplayBuffer, META, "meta_fields.*ring"),
        (ReplayBuffer, {"validation": 0.1}, "validation.*ring"),
        (ReplayBuffer, {"device": "cpu", "folder": "live"}, "device.*memmap"),
        (ReplayBuffer, {"device": "cpu", "shared": True}, "shared.*device"),
        (
            ReplayBuffer,
            {"shared": True, "folder": "live", "memmap_mode": "c"},
            "shared.*memmap_mode",
        ),
        (ReplayBuffer, {"shared": True}, "shared.*fields"),
        (ReplayBuffer, {"compression": "gzip"}, "compression.*hdf5_dir"),
        (ReplayBuffer, {"eviction": "newest"}, "eviction"),
        (ReplayBuffer, {"sampler": "prioritized"}, "sampler"),
        (ReplayBuffer, {"frame_stack": 0}, "frame_stack"),
        (EpisodeBuffer, {"hdf5_dir": "live", "folder": "live"}, "memmap.*hdf5_dir"),
        (EpisodeBuffer, {"hdf5_dir": "live", "device": "cpu"}, "device.*hdf5_dir"),
        (EpisodeBuffer, {"sampler": Prioritized(), "prioritize_ends": True}, "sampler.*ends"),
        (EpisodeBuffer, {"fields": {"goal": Field()}, **META}, "goal.*meta_fields"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(cls, options, named):
    with pytest.raises(ValueError, match=named):
        make(cls, 4, **options)


def test_the_online_queue_is_refused_where_it_would_disturb_an_order():
    with pytest.raises(ValueError, match=r"WithoutReplacement.*online"):
        with_goals(count=2, sampler=WithoutReplacement()).sample(1, online=True)
    buffer = with_goals(count=2, validation=0.5)
    with buffer.validating(), pytest.raises(ValueError, match=r"validating.*online"):
        buffer.sample(1, online=True)
