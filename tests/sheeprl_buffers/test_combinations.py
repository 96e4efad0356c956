"""Places where two features meet."""

import copy

import numpy as np
import pytest
import torch

from sheeprl_buffers import EpisodeBuffer, Field, Prioritized, ReplayBuffer, load
from sheeprl_buffers.sampling.sum_tree import SumTree


def episodes_of(length, count, **options):
    buffer = ReplayBuffer(length * count, obs_keys=["x"], seed=0, **options)
    zeros = np.zeros(length)
    buffer.store_episode([{"x": np.arange(length), "actions": zeros, "rewards": zeros}] * count)
    return buffer


def test_last_rows_of_high_priority_cost_transitions_no_draws(monkeypatch):
    buffer = episodes_of(20, 500, sampler=Prioritized(alpha=1.0))
    ids = np.flatnonzero(np.arange(10_000) % 20 < 19)
    buffer.update_priorities(ids, np.full(len(ids), 1e-6))
    find, drawn = SumTree.find, []
    monkeypatch.setattr(SumTree, "find", lambda tree, at: drawn.append(len(at)) or find(tree, at))
    buffer.sample_transitions(64)
    assert 64 <= sum(drawn) < 128
    assert (buffer.sample(64)["x"] == 19).all()  # as single rows, they still count


@pytest.mark.parametrize("through_a_view", [False, True])
def test_editing_end_flags_changes_which_transitions_have_priority(through_a_view):
    buffer = episodes_of(4, 50, sampler=Prioritized())
    buffer.sample_transitions(8)
    if through_a_view:
        buffer["truncated"][1::4] = True
    else:
        buffer.update(np.arange(1, 200, 4), {"truncated": np.ones((50, 1), bool)})
    buffer.save("saved")
    ids = buffer.sample_transitions(64)["_ids"]
    assert set(ids % 4) == {0, 2}
    assert ids.tolist() == load("saved").sample_transitions(64)["_ids"].tolist()


def test_weights_come_through_every_way_of_adding():
    source, copied = (ReplayBuffer(20, obs_keys=["x"], sampler=Prioritized(1.0)) for _ in range(2))
    for x, weight in enumerate([0, 2, 0]):
        source.add_transition(x, 0, 0.0, x + 1, x == 2, False, _priorities=weight)
    source.store_episode(x=[7, 8], actions=[0, 0], rewards=[0, 0], _priorities=0)
    copied.add(source)
    assert set(copied.sample_transitions(50)["x"]) == {1}


def test_store_episode_needs_columns_to_mark_the_end_in():
    buffer = ReplayBuffer(20, fields={"x": Field()})
    with pytest.raises(KeyError, match="terminated"):
        buffer.store_episode(x=[1, 2, 3])
    assert buffer.n_stored == 0


def test_the_tail_of_an_overlong_episode_is_no_episode():
    buffer = EpisodeBuffer(10, 1, obs_keys=["x"])
    with pytest.warns(UserWarning, match="Skipped 1"):
        for t in range(14):
            buffer.add_transition(t, 0, 1.0, t + 1, t == 13, False)
    buffer.add_transition(50, 0, 1.0, 51, True, False)
    assert buffer.get_all_rows()["x"].tolist() == [50, 51]


def test_a_copy_made_while_validating_trains_on_the_training_split():
    buffer = EpisodeBuffer(100, 1, validation=0.25)
    buffer.store_episode([{"x": [i] * 3} for i in range(16)])
    with buffer.validating():
        copied = copy.deepcopy(buffer)
    assert copied.get_all_data("x")["x"].tolist() == buffer.get_all_data()["x"].tolist()


def test_rows_out_of_order_stay_refused_in_another_buffer():
    source = episodes_of(4, 2)
    source._buffer_core.index.interleaved = (
        True  # as writers that take turns inside an episode leave it
    )
    source.save("saved")
    restored, added = (ReplayBuffer(9, obs_keys=["x"]) for _ in range(2))
    restored.restore("saved")
    added.add(source)
    for buffer in (restored, added):
        with pytest.raises(ValueError, match="took turns"):
            buffer.sample_transitions(1)
    with pytest.raises(ValueError, match="took turns"):
        EpisodeBuffer(9, 1).restore("saved")


def test_meta_fields_are_not_made_up_for_a_snapshot_without_them():
    episodes_of(3, 1).save("saved")
    with pytest.raises(ValueError, match="meta_fields"):
        EpisodeBuffer(9, 1, meta_fields={"goal": Field()}).restore("saved")


def test_a_dataset_notices_that_a_stacks_earlier_frames_are_gone():
    buffer = episodes_of(6, 1, frame_stack=3)
    dataset = buffer.dataset(by="timestep")
    assert dataset[2]["x"].tolist() == [0, 1, 2]
    buffer.store_episode(x=[50, 51], actions=[0, 0], rewards=[0, 0])
    with pytest.raises(KeyError, match="overwritten"):
        dataset[2]


def test_a_list_of_tensors_with_gradients_is_stored():
    buffer = ReplayBuffer(4, fields={"x": Field((2,))})
    buffer.store(x=[torch.ones(2, requires_grad=True)] * 3)
    assert buffer.get_all_rows()["x"].sum() == 6
