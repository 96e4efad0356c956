"""A save that has begun holds the buffer as it was then, whatever happens before it is written."""

import errno
import multiprocessing
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    Prioritized,
    ReplayBuffer,
    WithoutReplacement,
    load,
)
from sheeprl_buffers.snapshot import blocks, manifest
from tests.sheeprl_buffers.builders import FIELDS, assert_same, episodes, make, rows, slow, tags

KINDS = {
    "ring": (ReplayBuffer, {"sampler": WithoutReplacement()}),
    "split files": (EnvIndependentReplayBuffer, {"folder": "live", "sampler": Prioritized()}),
    "episodes": (EpisodeBuffer, {"sampler": Prioritized()}),
    "random episodes": (EpisodeBuffer, {"folder": "live", "eviction": "random"}),
    "shared": (ReplayBuffer, {"shared": True, "fields": FIELDS}),
    "device": (ReplayBuffer, {"device": "cpu"}),
    "hdf5": (EpisodeBuffer, {"hdf5_dir": "live"}),
}
COPIED_AT_ONCE = ["shared", "device", "hdf5"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 32)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def build(kind, size=100):
    cls, options = KINDS[kind]
    if kind == "hdf5":
        pytest.importorskip("h5py")
    return make(cls, size, n_envs=2, **options)


def use(buffer, rng, steps):
    """Add steps, edit rows here and there, and sample."""
    for _ in range(steps):
        buffer.add(rows(rng.integers(10**6, size=(1, 2)), terminated=rng.random((1, 2)) < 0.1))
    ids = rng.choice(buffer._buffer_core.index.live_ids(), 8)
    buffer.update(ids, {"tag": rng.integers(10**6, size=(8, 1))})
    if isinstance(buffer.sampler, Prioritized):
        buffer.update_priorities(ids, rng.random(8) + 0.1)
    buffer.sample_transitions(2)


def assert_saved(path, expected):
    """With the same rows, and the same samples to come."""
    loaded = load(path)
    assert_same(loaded.get_all_rows(), expected.get_all_rows())
    drawn = expected.sample_transitions(20)
    assert_same(loaded.sample_transitions(20), {key: np.asarray(drawn[key]) for key in drawn})


def is_written(path):
    return (path / manifest.FILE).exists()


@pytest.mark.parametrize("kind", [*list(KINDS)[:2], *slow(*list(KINDS)[2:])])
@pytest.mark.parametrize("max_bytes", [2**30, 600])
def test_changes_before_and_during_the_write_reach_only_the_next_save(kind, max_bytes, tmp_path):
    buffer, rng = build(kind), np.random.default_rng(0)
    use(buffer, rng, 40)
    for turn in range(12):
        path, expected = tmp_path / str(turn), pickle.loads(pickle.dumps(buffer))
        pending = buffer.begin_save(path, max_bytes=max_bytes)
        use(buffer, rng, 3)
        if turn == 8:  # so that every row is needed after all
            shutil.rmtree(tmp_path / "7")
        with ThreadPoolExecutor() as threads:
            writing = threads.submit(pending.write)
            use(buffer, rng, 9)
            writing.result()
        assert_saved(path, expected)


def test_a_row_may_change_while_its_block_is_being_read(tmp_path, monkeypatch):
    buffer = make(ReplayBuffer, 10)
    buffer.add(episodes(10))
    pending, read = buffer.begin_save(tmp_path), buffer._buffer_core.storage.read

    def change_then_read(slots, keys):
        monkeypatch.setattr(buffer._buffer_core.storage, "read", read)
        buffer.add(episodes(2, start=50))
        return read(slots, keys)

    monkeypatch.setattr(buffer._buffer_core.storage, "read", change_then_read)
    pending.write()
    assert tags(load(tmp_path)) == list(range(10))


def test_a_first_save_copies_only_what_is_overwritten_and_waits_at_its_limit(tmp_path):
    buffer, frame = ReplayBuffer(2000), np.ones((1, 1, 1000), np.uint8)
    buffer.add({"rgb": np.zeros((2000, 1, 1000), np.uint8)})
    tracemalloc.start()
    pending = buffer.begin_save(tmp_path, max_bytes=100 * frame.nbytes)
    for _ in range(100):
        buffer.add({"rgb": frame})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * frame.nbytes
    assert not is_written(tmp_path)
    buffer.add({"rgb": frame})
    assert is_written(tmp_path)
    pending.write()
    assert not load(tmp_path).get_all_rows()["rgb"].any()


@pytest.mark.parametrize("kind", COPIED_AT_ONCE)
@pytest.mark.parametrize("max_bytes", [2**30, 100])
def test_rows_that_cannot_be_read_later_are_copied_or_written_at_once(kind, max_bytes, tmp_path):
    buffer = build(kind)
    use(buffer, np.random.default_rng(0), 40)
    expected, pending = tags(buffer), buffer.begin_save(tmp_path / "a", max_bytes=max_bytes)
    assert is_written(tmp_path / "a") == (max_bytes == 100)
    buffer._buffer_core.storage.read = Mock(
        side_effect=AssertionError("the writing thread read the storage")
    )
    pending.write()
    assert tags(load(tmp_path / "a")) == expected


@pytest.mark.parametrize("is_early", [True, False])
def test_an_edit_through_a_view_comes_too_late(is_early, tmp_path):
    buffer = make(ReplayBuffer, 10)
    buffer.add(episodes(10))
    view = buffer["tag"] if is_early else None
    pending = buffer.begin_save(tmp_path)
    (view if is_early else buffer["tag"])[:] = -1
    pending.write()
    assert tags(load(tmp_path)) == list(range(10))


@pytest.mark.parametrize("then", ["close", "clear", "restore", "save", "grow"])
def test_nothing_takes_the_rows_from_under_a_save(then, tmp_path):
    buffer = make(EpisodeBuffer, 200, folder=tmp_path / "live")
    buffer.save(tmp_path / "empty")
    buffer.add(episodes(10))
    pending = buffer.begin_save(tmp_path / "a")
    {
        "close": buffer.close,
        "clear": lambda: (buffer.clear(), buffer.add(episodes(10, start=50))),
        "restore": lambda: buffer.restore(tmp_path / "empty"),
        "save": lambda: (buffer.add(episodes(3)), buffer.save(tmp_path / "b")),
        "grow": lambda: buffer.add(episodes(200, start=50)),
    }[then]()
    pending.write()
    assert tags(load(tmp_path / "a")) == list(range(10))


@pytest.mark.parametrize("kind", ["ring", "shared"])
@pytest.mark.parametrize("error", [OSError, CancelledError])
def test_a_failure_is_raised_by_write_and_forgets_no_change(kind, error, tmp_path, monkeypatch):
    buffer, rng = build(kind), np.random.default_rng(0)
    use(buffer, rng, 120)
    buffer.save(tmp_path / "a")
    use(buffer, rng, 3)
    with monkeypatch.context() as patch:
        if error is OSError:
            patch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "full")))
        pending = buffer.begin_save(tmp_path / "b", max_bytes=0 if error is OSError else 2**30)
        if error is CancelledError:
            pending.cancel()
        use(buffer, rng, 3)
        with pytest.raises(error):
            pending.write()
    assert not is_written(tmp_path / "b")
    buffer.save(tmp_path / "c")
    assert_saved(tmp_path / "c", buffer)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_the_save_to_its_parent(tmp_path):
    buffer = make(ReplayBuffer, 10)
    buffer.add(episodes(10))
    pending = buffer.begin_save(tmp_path, max_bytes=0)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: (buffer.add(episodes(5)), buffer.close()))
    child.start()
    child.join()
    assert (child.exitcode, is_written(tmp_path)) == (0, False)
    pending.write()
    assert tags(load(tmp_path)) == list(range(10))


def test_a_wrong_limit_is_refused(tmp_path):
    with pytest.raises(ValueError, match="max_bytes"):
        make(ReplayBuffer, 10).begin_save(tmp_path, max_bytes=-1)
