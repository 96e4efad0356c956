"""A run is refused, or warned, before it starts if its checkpoints will not fit."""

from pathlib import Path

import numpy as np
import psutil
import pytest

import framework
from framework import ConfigError
from framework.system import capacity
from framework.training import capacity_checks
from tests.runs import COUNTING, TINY

PIXELS = [*COUNTING, "env.id=tests.toys:Recall-v0", "env.kwargs={observe:image,size:64}"]
# Rows with 512 bytes of latents, 2.1 MB in all. It stops at once, as only the check matters.
LATENTS = [*TINY["dreamer_v3"], "algo.recurrent_size=256", "buffer.size=4000"]
LATENTS += ["algo.total_steps=1e5", "max_time=0.001"]


@pytest.fixture
def free(monkeypatch):
    return lambda n_bytes: monkeypatch.setattr(capacity_checks, "free_disk", lambda path: n_bytes)


def test_a_disk_that_holds_only_the_mapped_buffer_is_refused(free, tmp_path):
    free(3_000_000)
    message = r"need at least 2\.\d MB.*beside the mapped buffer's 2\.2 MB.*buffer.checkpoint=False"
    with pytest.raises(ConfigError, match=message):
        framework.train([*LATENTS, "buffer.memmap=True"])
    assert list(tmp_path.iterdir()) == []
    framework.train([*LATENTS, "buffer.memmap=True", "buffer.checkpoint=False"])


@pytest.mark.parametrize(("keep_last", "is_warned"), [(1, False), (4, True), ("null", True)])
def test_each_kept_checkpoint_counts(free, capsys, keep_last, is_warned):
    free(14_000_000)
    framework.train([*LATENTS, f"checkpoint.keep_last={keep_last}"])
    assert ("checkpoints need up to" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize(("n_bytes", "is_warned"), [(400_000, True), (600_000, False)])
def test_images_may_compress_and_count_only_as_far_as_the_run_goes(
    free, capsys, n_bytes, is_warned
):
    free(n_bytes)
    framework.train(PIXELS)  # 40 rows of 12 KB, with room for 2,000
    assert ("checkpoints need up to" in capsys.readouterr().err) == is_warned


def test_a_resume_counts_the_checkpoints_that_it_has(free):
    framework.train([*COUNTING, "run_dir=a"])
    free(100)
    with pytest.raises(ConfigError, match="need at least"):
        framework.train([*COUNTING, "algo.total_steps=50"])
    assert framework.train(["checkpoint.resume_from=a", "algo.total_steps=50"]) == Path("a")


@pytest.mark.slow
def test_the_upper_estimate_covers_what_a_run_leaves(monkeypatch):
    estimates = []
    monkeypatch.setattr(
        capacity_checks, "_check_checkpoints", lambda *sizes: estimates.extend(sizes)
    )
    longer = "max_time=null", "algo.total_steps=600", "buffer.size=400", "checkpoint.every=100"
    used = capacity.disk_use(framework.train([*LATENTS, *longer]) / "checkpoints")
    assert estimates[0] < used < estimates[1]


def test_a_mapped_file_takes_nothing_from_a_jobs_limit_on_memory(monkeypatch, tmp_path):
    limit = psutil.Process().memory_info().rss + 2**27
    (tmp_path / "memory.max").write_text(str(limit))
    monkeypatch.setattr(capacity, "CONTROL_GROUPS", tmp_path)
    before = capacity.free_memory()
    rows = np.memmap(tmp_path / "rows", "uint8", "w+", shape=2**26)
    rows[:] = 1
    assert before - 2**24 < capacity.free_memory() < limit
