"""The library on file systems that lack calls."""

import errno
import fcntl
import os
import warnings
from unittest.mock import Mock

import pytest

from sheeprl_buffers import EpisodeBuffer, load
from sheeprl_buffers.system import reserve
from tests.sheeprl_buffers.builders import CLASSES, make, streams, tags


def test_space_is_reserved_where_glibc_emulates_fallocate(tmp_path, monkeypatch):
    def emulated(descriptor, offset, length):
        assert not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND  # or glibc gives EBADF
        os.pwrite(descriptor, os.pread(descriptor, 1, offset) or b"\0", offset)
        os.pwrite(descriptor, b"\0", offset + length - 1)

    path = tmp_path / "file"
    path.write_bytes(b"kept")
    monkeypatch.setattr(os, "posix_fallocate", emulated)
    reserve(path, 10_000)
    monkeypatch.setattr(os, "posix_fallocate", Mock(side_effect=OSError(errno.EOPNOTSUPP, "no")))
    reserve(path, 20_000)
    assert path.read_bytes() == b"kept".ljust(20_000, b"\0")


def test_no_hdf5_file_is_locked_for_writing(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    monkeypatch.setattr(h5py, "File", opened := Mock(wraps=h5py.File))
    with EpisodeBuffer(100, 1, 2, hdf5_dir=tmp_path / "live") as buffer:
        buffer.add(streams(50, 2))
        buffer.export_hdf5(tmp_path / "rows.h5")
    assert [call.kwargs.get("locking") for call in opened.call_args_list] == [False, False]


def test_buffers_work_without_locks_and_syncs_and_warn_once_of_each(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "no")))
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.EINVAL, "no")))
    with warnings.catch_warnings(record=True, action="default") as said:
        for cls in CLASSES:
            with make(cls, 200, 2, tmp_path / "live") as buffer:
                buffer.add(streams(50, 2))
                buffer.save(tmp_path / cls.__name__)
                assert tags(load(tmp_path / cls.__name__)) == tags(buffer)
    assert [str(each.message).partition(",")[0] for each in said] == [
        "The file system has no locks",
        "The file system cannot sync files",
        "The file system cannot sync folders",
    ]
