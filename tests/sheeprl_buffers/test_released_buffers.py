"""Snapshots of format 1 and pickles that the first release wrote, of the buffers built here."""

import pickle

import numpy as np
import pytest

from sheeprl_buffers import Prioritized, load
from tests.sheeprl_buffers.builders import CLASSES, ROOT, assert_same, make, rows

STORED = ROOT / "tests" / "released" / "buffers"


def build(cls):
    """It has wrapped around, and has open episodes, edited rows and priorities."""
    buffer = make(cls, 12, n_envs=2, sampler=Prioritized())
    tags = np.arange(17)[:, None] + 1000 * np.arange(2)
    buffer.add(rows(tags, terminated=tags % 5 == 4, is_first=tags % 5 == 0))
    edit(buffer, -1)
    return buffer


def edit(buffer, reward):
    ids = buffer._buffer_core.index.live_ids()[[1, 4]]
    buffer.update(ids, {"rewards": np.full((2, 1), reward, np.float32)})
    buffer.update_priorities(ids, [3.0, 7.0])


def open_snapshot(cls):
    return load(STORED / cls.__name__)


def open_pickle(cls):
    return pickle.loads((STORED / f"{cls.__name__}.pickle").read_bytes())


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("open_stored", [open_snapshot, open_pickle])
def test_stored_buffers_open_whole_and_go_on(cls, open_stored, tmp_path):
    stored, expected = open_stored(cls), build(cls)
    assert type(stored) is cls
    assert stored.n_stored == 24
    assert_same(stored.get_all_rows(), expected.get_all_rows())
    assert_same(stored.sample_transitions(20), expected.sample_transitions(20))
    for buffer in (stored, expected):
        edit(buffer, -2)
        buffer.add(rows([[17, 1017]]))
    stored.save(tmp_path / "again", link_from=tmp_path)
    assert_same(load(tmp_path / "again").get_all_rows(), expected.get_all_rows())
