"""Every class, storage and sampler, against Python lists and a twin in RAM that is never saved."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import (
    run_state_machine_as_test,
)

from sheeprl_buffers import (
    EpisodeBuffer,
)
from sheeprl_buffers.snapshot import blocks
from tests.pairwise import pairwise
from tests.sheeprl_buffers.builders import (
    CLASSES,
)
from tests.sheeprl_buffers.machine import SAMPLERS, Machine

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

STORAGES = ["ram", "mapped", "device", "shared", "shared-mapped", "hdf5"]


def conflicts(cls, storage, sampler, eviction, frame_stack):
    """The pairs in a cell of the matrix that docs/buffers.md lists as refused."""
    shared, ring = "shared" in storage, cls is not EpisodeBuffer
    pairs = {
        "shared.*EpisodeBuffer": shared and not ring,
        "shared.*eviction='random'": shared and ring and eviction == "random",
        "shared.*WithoutReplacement": shared and sampler == "epochs",
        "hdf5_dir.*ring": storage == "hdf5" and ring,
        "frame_stack.*eviction='random'": frame_stack and ring and eviction == "random",
    }
    return "|".join(pair for pair, applies in pairs.items() if applies)


def name(cell):
    return "-".join(str(getattr(part, "__name__", part)) for part in cell)


OPTIONS = CLASSES, STORAGES, list(SAMPLERS), ["oldest", "random"], [None, 2]
MATRIX = list(itertools.product(*OPTIONS))
PAIRS = pairwise(*OPTIONS, allowed=lambda *cell: not conflicts(*cell))
QUICK = [
    (CLASSES[0], "ram", "uniform", "oldest", None),
    (CLASSES[0], "mapped", "prioritized", "random", None),
    (CLASSES[1], "device", "epochs", "oldest", 2),
    (CLASSES[2], "shared-mapped", "prioritized", "oldest", None),
    (EpisodeBuffer, "mapped", "uniform", "oldest", None),
    (EpisodeBuffer, "ram", "prioritized", "random", 2),
]


@pytest.mark.parametrize(
    ("cell", "examples"),
    [
        *(pytest.param(cell, 5, id=f"quick-{name(cell)}") for cell in QUICK),
        *(pytest.param(cell, 6, id=name(cell), marks=pytest.mark.slow) for cell in PAIRS),
    ],
)
def test_buffer_behaves_as_lists_do(cell, examples, monkeypatch):
    if "hdf5" in cell:
        pytest.importorskip("h5py")
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 16)  # so that saves link some blocks and write others
    monkeypatch.setattr("sheeprl_buffers.sampling.sum_tree.TOP", 2)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    options = settings(
        max_examples=examples,
        stateful_step_count=50,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(MATRIX.index(cell))(lambda: Machine(*cell)), settings=options)


def test_every_cell_is_built_or_refused_by_name():
    for cell in MATRIX:
        if pattern := conflicts(*cell):
            with pytest.raises(ValueError, match=pattern):
                Machine(*cell).new_buffer()
        elif "hdf5" not in cell:  # which needs an extra
            assert Machine(*cell).new_buffer().n_stored == 0
