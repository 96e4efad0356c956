"""What calls read and keep does not grow with the buffer. Rows and bytes are counted, not time."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    Prioritized,
    ReplayBuffer,
    SequentialReplayBuffer,
)
from sheeprl_buffers.storage import Storage, mapping
from tests.sheeprl_buffers.builders import episodes, make, rows, unpadded


def test_a_ring_counts_and_draws_episodes_without_reading_every_row(monkeypatch):
    buffer, flag, read = make(ReplayBuffer, 100_005), Storage.flag, []
    buffer.add(episodes(*[10] * 11_000))
    assert buffer.n_episodes == 10_001
    monkeypatch.setattr(Storage, "flag", lambda *a: read.append(a[1].size) or flag(*a))
    buffer.add(episodes(2, 2, 2))
    assert buffer.n_episodes == 10_003 and sum(read) == 6
    assert buffer.sample_episodes(4)["_lengths"].tolist() == [10] * 4 and sum(read) < 10_000


def test_the_count_of_episodes_follows_every_way_to_edit_a_flag():
    buffer = make(ReplayBuffer, 6)
    buffer.add(episodes(3, 3))
    assert buffer.n_episodes == 2
    buffer.update([0], {"truncated": [[True]]})
    assert buffer.n_episodes == 3
    buffer["terminated"] = np.zeros((6, 1, 1), bool)
    assert buffer.n_episodes == 1
    buffer["terminated"][1:] = True
    assert buffer.n_episodes == 6


def test_a_ring_finds_the_ends_of_long_episodes():
    buffer, lengths = make(ReplayBuffer, 1000), [64, 65, 66, 193, 194, 300]
    buffer.add(episodes(500, *lengths))
    buffer.add(rows(range(70), is_first=np.arange(70) == 0))
    assert buffer.get_all_data()["_lengths"].tolist() == lengths
    assert set(map(len, unpadded(buffer.sample_episodes(200)))) == set(lengths)


def test_recent_rows_of_an_idle_environment_are_found_behind_many_newer_episodes():
    buffer = make(EpisodeBuffer, 500, 2)
    buffer.add(episodes(2, 1, start=1000), [1])
    buffer.add(episodes(*[1] * 100), [0])
    assert buffer.sample_recent(2)["tag"][..., 0].T.tolist() == [[98, 99], [1001, 1002]]


@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_a_row_takes_at_most_32_bytes_beyond_its_data(cls):
    data = episodes(*[100] * 500)
    tracemalloc.start()
    buffer = make(cls, 50_000, sampler=Prioritized())
    buffer.add(data)
    buffer.sample_transitions(8)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 16 < (used - sum(column.nbytes for column in data.values())) / 50_000 <= 32


@pytest.mark.skipif(not mapping.CAN_ADVISE, reason="needs madvise")
def test_frames_are_prefetched_only_while_the_disk_is_being_read(monkeypatch, tmp_path):
    advised, usage = [], SimpleNamespace(ru_majflt=0, ru_inblock=1)
    monkeypatch.setattr(mapping._libc, "madvise", lambda *call: advised.append(call[:2]))
    monkeypatch.setattr("resource.getrusage", lambda who: usage)
    buffer = make(EnvIndependentReplayBuffer, 4, 2, tmp_path, buffer_cls=SequentialReplayBuffer)
    buffer.add({"tag": np.ones((3, 1, 1)), "rgb": np.ones((3, 1, 2**16), np.uint8)}, [1])
    start = np.asarray(buffer.buffer[1]["rgb"]).ctypes.data
    buffer.sample(2, sequence_length=3)
    assert advised == [(start, 3 * 2**16), (start + 2**17, 2**16)]
    for _ in range(20):
        advised.clear()
        buffer.sample(2, sequence_length=3)
    assert not advised
