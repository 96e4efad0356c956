"""An HDF5 file that cannot be imported whole adds nothing."""

from pathlib import Path

import numpy as np
import pytest

from sheeprl_buffers import ReplayBuffer
from tests.sheeprl_buffers.builders import assert_same, make, rows, streams, tags

h5py = pytest.importorskip("h5py")


@pytest.fixture
def giver():
    buffer = make(ReplayBuffer, 9, 2)
    buffer.add(streams(4, 2))
    buffer.export_hdf5("rows.h5")
    return buffer


@pytest.mark.parametrize(
    ("name", "dataset", "message"),
    [
        ("runs/length", {"data": [9, -1]}, "the runs' rows"),
        ("runs/env", {"data": [0]}, "one number for each run"),
        ("runs/age", {"shape": (10**13,), "dtype": int}, "'runs/age' declares"),
        ("rows", {"data": [1]}, "'rows' must be a group"),
        ("rows/tag", {"data": 1}, "'rows/tag' must be an array"),
        ("rows/tag", {"data": [b"text"] * 8}, "'rows/tag' must be an array"),
        ("rows/more/tag", {"data": [1]}, "'rows/more' must be an array"),
        ("rows/tag", {"shape": (8, 10**12), "dtype": int, "chunks": (1, 9)}, "'rows/tag' declares"),
        ("rows/tag", {"shape": (10**13, 0), "dtype": int}, "'rows/tag' declares"),
        ("rows/tag", {"data": np.c_[[0] * 7 + [0.5]]}, "cannot hold 0.5"),
        ("meta/goal", {"data": [1]}, "a value for each run"),
    ],
)
def test_a_wrong_dataset_is_named(giver, name, dataset, message):
    with h5py.File("rows.h5", "r+") as file:
        file.pop(name, None)
        file.create_dataset(name, **dataset)
    taker = make(ReplayBuffer, 20)
    taker.add(rows([77]))
    with pytest.raises(ValueError, match=message):
        taker.import_hdf5("rows.h5")
    assert tags(taker) == [77]


def test_a_changed_byte_is_refused_or_changes_no_row(giver):
    whole, refused = Path("rows.h5").read_bytes(), 0
    for place in np.random.default_rng(0).choice(np.flatnonzero(list(whole)), 100):
        damaged, taker = bytearray(whole), make(ReplayBuffer, 9, 2)
        damaged[place] ^= 0x11
        Path(f"{place}.h5").write_bytes(damaged)
        try:
            taker.import_hdf5(f"{place}.h5")
        except (OSError, ValueError):
            refused += 1
            assert not taker.n_stored
        else:
            assert_same(taker.get_all_rows(), giver.get_all_rows())
    assert refused > 50


def test_unwritten_flags_and_rows_in_other_files_are_no_damage():
    with h5py.File("part.h5", "w") as file:
        file["tag"] = np.arange(5000)
    layout = h5py.VirtualLayout((5000,), int)
    layout[:] = h5py.VirtualSource("part.h5", "tag", (5000,))
    with h5py.File("rows.h5", "w") as file:
        file.create_virtual_dataset("rows/tag", layout)
        file.create_dataset("rows/terminated", (5000,), bool)
    buffer = make(ReplayBuffer, 5000)
    buffer.import_hdf5("rows.h5")
    assert tags(buffer) == list(range(5000))
