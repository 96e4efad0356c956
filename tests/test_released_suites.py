"""A run of the first release whose config names a wrapper in `framework.envs.suites`."""

import numpy as np
import pytest

import framework
from tests.runs import ROOT, metrics, rows

STORED = ROOT / "tests" / "released" / "minigrid"


@pytest.mark.slow
def test_a_stored_minigrid_run_resumes():
    pytest.importorskip("minigrid")
    assert "framework.envs.suites.minigrid.Symbols" in (STORED / "checkpoint.json").read_text()
    run = framework.train([f"checkpoint.resume_from={STORED}", "algo.total_steps=32"])
    assert metrics(run)[-1]["step"] == 32
    before, after = rows(STORED), rows(run)
    assert after["image"].shape[1:] == before["image"].shape[1:]
    assert not np.any(after["is_first"]), "the stored episode should have gone on"
