"""HDF5 files. Live HDF5 storage is also in the matrix of test_model.py."""

import numpy as np
import pytest

from sheeprl_buffers import EpisodeBuffer, Field, Prioritized, ReplayBuffer
from tests.sheeprl_buffers.builders import (
    CLASSES,
    DRAWS,
    assert_drawn_as,
    assert_same,
    episodes,
    make,
    rows,
    streams,
    tags,
    windows,
)

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", CLASSES)
@pytest.mark.parametrize("target", CLASSES)
@pytest.mark.parametrize("n_envs", [2, 1])
def test_an_export_is_plain_and_imports_into_any_class(source, target, n_envs):
    giver, taker = make(source, 6, 2), make(target, 20, n_envs)
    giver.add(streams(10, 2) | {"terminated": np.arange(20).reshape(10, 2, 1) // 2 % 4 == 3})
    giver.export_hdf5("rows.h5", compression="gzip")
    with h5py.File("rows.h5") as file:
        assert_same({key: rows[:] for key, rows in file["rows"].items()}, giver.get_all_rows())
        assert file["runs/length"][:].sum() == giver.n_stored
    taker.import_hdf5("rows.h5")
    assert sorted(tags(taker)) == tags(giver)
    assert all((np.diff(window) == 1).all() for window in windows(taker.sample_sequences(200, 2)))
    if n_envs == 2:
        assert_same(taker.get_all_rows(), giver.get_all_rows())


def test_meta_fields_priorities_and_any_key_go_through_a_file(monkeypatch):
    monkeypatch.setattr("sheeprl_buffers.snapshot.blocks.BLOCK_ROWS", 2)
    options = {"meta_fields": {"goal": Field(2)}, "sampler": Prioritized(alpha=1)}
    giver = make(EpisodeBuffer, 9, hdf5_dir="live", **options)
    taker = make(EpisodeBuffer, 9, **options)
    for start, length in [(1, 5), (6, 2)]:
        own = np.arange(start, start + length)
        odd = dict.fromkeys(["", ".", "a/b", "%", "é\0"], own) | {"none": np.ones((length, 0))}
        giver.store_episode(tag=own, goal=[start, 0], _priorities=own, **odd)
    giver.export_hdf5("rows.h5")
    taker.import_hdf5("rows.h5")
    assert_same(taker.get_all_data(), giver.get_all_data())
    assert_drawn_as(taker.sample(DRAWS)["tag"], {tag: tag for tag in range(1, 8)})


def test_a_file_of_rows_alone_is_one_stream_that_continues_nothing():
    buffer = make(ReplayBuffer, 9)
    buffer.add(rows([1, 2]))
    with h5py.File("rows.h5", "w") as file:
        file.update({f"rows/{key}": value[:, 0] for key, value in rows([7, 8]).items()})
    buffer.import_hdf5("rows.h5")
    assert set(windows(buffer.sample_sequences(50, 2))) == {(1, 2), (7, 8)}
    with h5py.File("rows.h5", "a") as file:
        file["rows/short"] = [1]
    with pytest.raises(ValueError, match=r"rows\.h5"):
        buffer.import_hdf5("rows.h5")


@pytest.mark.parametrize(("compression", "share"), [(None, 1), ("gzip", 0), ("lzf", 0)])
def test_live_storage_compresses_owns_its_folder_and_leaves_it_clean(compression, share, tmp_path):
    frames = np.ones((2000, 1, 64, 64, 3), np.uint8)
    with make(EpisodeBuffer, 2000, hdf5_dir=tmp_path, compression=compression) as buffer:
        buffer.add(episodes(*[100] * 20) | {"rgb": frames})
        buffer._buffer_core.storage._file.flush()
        assert round((tmp_path / "columns.h5").stat().st_size / frames.nbytes) == share
        assert buffer.buffer[1]["tag"][:, 0].tolist() == list(range(100, 200))
        with pytest.raises(ValueError, match="in use"):
            make(EpisodeBuffer, 4, hdf5_dir=tmp_path)
        with pytest.raises(ValueError, match=r"hdf5_dir.*num_workers"):
            buffer.dataloader(2, num_workers=1)
    assert not list(tmp_path.iterdir())
