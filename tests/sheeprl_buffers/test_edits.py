"""Every way to change an end flag reaches the samplers and the count of episodes."""

import operator

import numpy as np
import pytest

from sheeprl_buffers import EnvIndependentReplayBuffer, EpisodeBuffer, Prioritized, ReplayBuffer
from tests.sheeprl_buffers.builders import FIELDS, episodes, make, rows, unpadded

WAYS = {
    "item": operator.setitem,
    "view": lambda buffer, key, flags: np.copyto(buffer[key], flags),
    "tensor": lambda buffer, key, flags: np.copyto(buffer.to_tensor()[key].numpy(), flags),
    "dict item": lambda buffer, key, flags: operator.setitem(buffer.buffer, key, flags),
    "dict update": lambda buffer, key, flags: buffer.buffer.update({key: flags}),
    "dict or": lambda buffer, key, flags: operator.ior(buffer.buffer, {key: flags}),
    "update": lambda buffer, key, flags: buffer.update(np.arange(6)[:, None], {key: flags}),
    "another dtype": lambda buffer, key, flags: operator.setitem(buffer, key, flags * 1.0),
}


def flags_at(*places):
    return np.isin(np.arange(6), places).reshape(6, 1, 1)


def starts(buffer):
    return set(buffer.sample_transitions(300)["tag"].ravel().tolist())


@pytest.mark.parametrize("key", ["terminated", "truncated"])
@pytest.mark.parametrize(
    ("way", "options"),
    [
        *((way, {}) for way in WAYS),
        *(
            (way, options)
            for way in ("item", "update")
            for options in ({"folder": "mapped"}, {"shared": True, "fields": FIELDS})
        ),
        ("item", {"device": "cpu"}),
    ],
)
def test_a_moved_end_changes_which_rows_are_drawn(key, way, options):
    with make(ReplayBuffer, 6, sampler=Prioritized(), **options) as buffer:
        buffer.add(rows(range(6)) | {key: flags_at(1, 2)})
        assert (starts(buffer), buffer.n_episodes) == ({0, 3, 4}, 2)
        WAYS[way](buffer, key, flags_at(3))
        assert (starts(buffer), buffer.n_episodes) == ({0, 1, 2, 4}, 1)


def test_one_environments_flags_are_assigned_through_its_view():
    buffer = make(EnvIndependentReplayBuffer, 6, 2, sampler=Prioritized())
    buffer.add(rows(np.arange(6)[:, None] + [0, 10], terminated=flags_at(1, 2)[..., 0]))
    assert starts(buffer) == {0, 3, 4, 10, 13, 14}
    buffer.buffer[1]["terminated"] = flags_at(3)
    assert (starts(buffer), buffer.n_episodes) == ({0, 3, 4, 10, 11, 12, 14}, 3)


def test_setdefault_makes_a_column_and_keeps_one():
    buffer = make(ReplayBuffer, 6)
    buffer.add(rows(range(6)))
    for key in ("terminated", "goal"):
        buffer.buffer.setdefault(key, flags_at(3))
    assert [buffer.get_all_rows()[key].sum() for key in ("terminated", "goal")] == [0, 1]


def test_an_assignment_to_an_episode_reaches_the_buffer():
    buffer = make(EpisodeBuffer, 9, sampler=Prioritized())
    buffer.add(episodes(3, 3))
    buffer.sample_transitions(1)
    ends = flags_at(2)[:3, 0]
    buffer.buffer[1].update(terminated=0 * ends, truncated=ends)
    batch = buffer.sample_transitions(300, gamma=0.5)
    discounts = dict(zip(batch["tag"][:, 0], batch["_discounts"][:, 0], strict=True))
    assert discounts == {0: 0.5, 1: 0, 3: 0.5, 4: 0.5}


def test_an_end_flag_in_its_newest_row_finishes_an_open_episode():
    buffer = make(EpisodeBuffer, 9, 2)
    buffer.add(rows([[0, 10], [1, 11]]))
    buffer.update(buffer.sample_recent(1)["_ids"][0], {"terminated": [[False], [True]]})
    assert (buffer.n_episodes, buffer.position) == (1, (2, 0))
    buffer.add(rows([[2, 12]], terminated=1))
    assert unpadded(buffer.get_all_data()) == [[10, 11], [0, 1, 2], [12]]
