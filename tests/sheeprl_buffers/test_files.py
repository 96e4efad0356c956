"""Mapped files: who owns them, and when they go."""

import copy
import errno
import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    MemmapArray,
    ReplayBuffer,
    load,
)
from tests.sheeprl_buffers.builders import (
    CLASSES,
    ROOT,
    assert_same,
    episodes,
    make,
    rows,
    streams,
    tags,
)

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@posix
@pytest.mark.parametrize("cls", CLASSES)
def test_a_folder_serves_one_live_buffer_and_is_left_clean(cls, tmp_path):
    (tmp_path / "mine.memmap").touch()
    with make(cls, 4, 2, tmp_path) as buffer:
        buffer.add(streams(2, 2))
        with pytest.raises(ValueError, match="in use"):
            make(cls, 4, 2, tmp_path)
        assert len(list(tmp_path.rglob("tag.memmap"))) in (1, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.memmap"]
    with pytest.raises(RuntimeError, match="closed"):
        buffer.add(streams(1, 2))
    with pytest.raises(RuntimeError, match="closed"):
        buffer.save(tmp_path / "saved")


@posix
def test_files_of_a_killed_process_are_reclaimed_though_its_worker_lives(tmp_path):
    program = """
import os, sys, numpy, sheeprl_buffers
buffer = sheeprl_buffers.EnvIndependentReplayBuffer(4, 3, memmap=True, memmap_dir=sys.argv[1])
buffer.add({"old": numpy.ones((1, 3))})
if os.fork():
    os.kill(os.getpid(), 9)
print(flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", program, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        assert process.wait() == -9
        assert len(list(tmp_path.rglob("old.memmap"))) == 3
        with make(ReplayBuffer, 4, folder=tmp_path):
            assert not list(tmp_path.glob("env_*"))


def test_any_key_stays_inside_the_folder_and_survives_a_save(tmp_path):
    keys = ["../up", "/root", "a/b", "a-b", "..", "", "é\n\0\ud800", "k" * 300, "k" * 301]
    buffer = ReplayBuffer(1, memmap=True, memmap_dir=tmp_path / "live")
    buffer.add({key: np.full((1, 1), value) for value, key in enumerate(keys)})
    assert {buffer[key].filename.parent for key in keys} == {tmp_path / "live"}
    buffer.save(tmp_path / "saved")
    loaded = load(tmp_path / "saved").get_all_rows()
    assert [loaded[key].item() for key in keys] == list(range(len(keys)))


@linux
def test_files_are_reserved_and_keep_their_type(tmp_path):
    buffer = ReplayBuffer(1000, memmap=True, memmap_dir=tmp_path)
    buffer.add({"rgb": np.zeros((1, 1, 64, 64, 3), np.uint8)})
    status = (tmp_path / "rgb.memmap").stat()
    assert status.st_blocks * 512 >= status.st_size == 12_288_000


@pytest.mark.parametrize("cls", CLASSES)
def test_a_full_disk_is_an_error_and_the_add_can_be_repeated(cls, tmp_path, monkeypatch):
    buffer, usage = make(cls, 100, folder=tmp_path), shutil.disk_usage(tmp_path)
    data = episodes(3) | {"rgb": np.zeros((3, 1, 1000), np.uint8)}
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"rgb\.memmap") as caught:
        patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10_000))
        buffer.add(data)
    assert caught.value.errno == errno.ENOSPC
    assert not list(tmp_path.rglob("*.memmap"))
    buffer.add(data)
    assert tags(buffer) == [0, 1, 2]


def test_a_full_disk_while_open_episodes_grow_stores_nothing(tmp_path, monkeypatch):
    buffer, usage = make(EpisodeBuffer, 500, folder=tmp_path), shutil.disk_usage(tmp_path)
    buffer.add(rows([0, 1]))
    before = buffer.get_all_rows()
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
        buffer.add(episodes(3, 200, start=2))
    assert_same(buffer.get_all_rows(), before)


@pytest.mark.parametrize("mode", [None, "r+", "c"])
def test_long_episodes_survive_growth_while_views_are_held(mode, tmp_path):
    buffer = make(EpisodeBuffer, 400, 2, mode and tmp_path, memmap_mode=mode)
    buffer.add(episodes(3, start=-3), [0])
    held = buffer.buffer[0]["tag"]
    for step in range(300):
        buffer.add(streams(1, 2, start=step))
    assert tags(buffer) == [*range(-3, 300), *range(1000, 1300)]
    assert held[:, 0].tolist() == [-3, -2, -1]


@linux
@pytest.mark.parametrize("cls", CLASSES)
def test_open_files_do_not_grow_with_the_data(cls, tmp_path):
    gc.collect()
    before = len(list(Path("/proc/self/fd").iterdir()))
    buffer = make(cls, 200, 20, tmp_path)
    buffer.add(rows(np.ones((200, 20)), terminated=np.arange(200)[:, None] % 4 == 3))
    views = buffer.buffer
    assert len(list(Path("/proc/self/fd").iterdir())) - before <= 7 and views


def test_a_view_outlives_its_buffer(tmp_path):
    with make(EnvIndependentReplayBuffer, 2, 2, tmp_path) as buffer:
        buffer.add(streams(2, 2))
        view = buffer.buffer[1]["tag"]
    del buffer
    gc.collect()
    assert view[:, 0, 0].tolist() == [1000, 1001]


def test_an_unnamed_array_s_file_goes_with_its_owner_only():
    owner = MemmapArray.from_array(np.arange(3))
    reference, filename = pickle.loads(pickle.dumps(owner)), owner.filename
    reference += 1
    assert owner.has_ownership and not reference.has_ownership
    del reference
    assert np.fromfile(filename, owner.dtype).tolist() == owner.tolist() == [1, 2, 3]
    del owner
    assert not filename.exists()


def test_a_named_array_keeps_its_file_and_warns_of_reuse(tmp_path):
    path = tmp_path / "kept"
    MemmapArray(2, "uint8", filename=path).array = np.array([4, 5])
    with pytest.warns(UserWarning, match="exists"):
        again = MemmapArray(2, "uint8", filename=path)
    assert again.tolist() == [4, 5]
    assert not MemmapArray.from_array(again, filename=path).has_ownership
    with pytest.warns(UserWarning, match="exists"):
        MemmapArray(2, "uint8", reset=True, filename=path)
    assert again.tolist() == [0, 0]


def test_setting_an_array_copies_or_refers():
    array, other = MemmapArray((2, 2)), MemmapArray(3, "int8")
    for wrong in (np.ones(3), [1, 2, 3, 4]):
        with pytest.raises(ValueError):
            array.array = wrong
    array.array = other
    other[1] = 7
    assert (array.tolist(), array.has_ownership) == ([0, 7, 0], False)
    assert os.path.samestat(array.filename.stat(), other.filename.stat())
    with pytest.raises(ValueError, match="mode"):
        MemmapArray(2, mode="r")


def test_a_foreign_file_with_a_columns_name_is_not_replaced(tmp_path):
    (tmp_path / "x.memmap").write_text("someone's data")
    with ReplayBuffer(4, memmap=True, memmap_dir=tmp_path) as buffer:
        with pytest.raises(ValueError, match=r"x\.memmap exists"):
            buffer.add({"x": np.zeros((1, 1, 1))})
        assert buffer.n_stored == 0
    assert (tmp_path / "x.memmap").read_text() == "someone's data"


@pytest.mark.parametrize("mode", ["r", "readonly"])
def test_a_read_only_array_opens_a_file_and_never_changes_it(tmp_path, mode):
    path = tmp_path / "array"
    path.write_bytes(b"\1\2\3\4")
    path.chmod(0o444)
    array = MemmapArray(4, "uint8", mode, filename=path)
    writable = MemmapArray.from_array(np.arange(1, 5))
    same_file = MemmapArray.from_array(writable, mode, writable.filename)
    for each in array, copy.copy(array), same_file:
        assert (each.mode, each.tolist()) == (mode, [1, 2, 3, 4])
        with pytest.raises(ValueError, match="read-only"):
            each[0] = 9
    writable[0] = 9
    for message, options in [("has 4 bytes", {"dtype": "int32"}), ("reset", {"reset": True})]:
        with pytest.raises(ValueError, match=message):
            MemmapArray(4, mode=mode, filename=path, **options)
    with pytest.raises(FileNotFoundError):
        MemmapArray(4, mode=mode, filename=tmp_path / "none")
    with pytest.raises(ValueError, match="writable"):
        ReplayBuffer(4, memmap=True, memmap_dir=tmp_path, memmap_mode=mode)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"\1\2\3\4")
