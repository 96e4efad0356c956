import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def seen():
    """The `(step, batch)` of each update that a `CountingAgent` makes."""
    from tests.toys import Counting, CountingAgent

    Counting.started = 0
    CountingAgent.seen.clear()
    return CountingAgent.seen
