"""Scattered edits cost about their rows, over any number of saves."""

import json
import os
import shutil

import numpy as np
import pytest

from sheeprl_buffers import (
    EpisodeBuffer,
    Field,
    ReplayBuffer,
    SnapshotError,
    describe,
    load,
    verify,
)
from sheeprl_buffers.snapshot import blocks, manifest
from tests.sheeprl_buffers.builders import CLASSES, assert_same, episodes, make, slow

# A 32nd of DreamerV3's row at size 200m, in blocks of as many rows as there.
ROW = {"rgb": Field(384, "uint8"), "latent": Field(512, "uint8")}
N_ENVS, STEPS, WINDOW = 4, 1600, 4


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise(rng, *shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def filled(rng, **options):
    buffer = ReplayBuffer(STEPS, N_ENVS, fields=ROW, **options)
    buffer.add({"rgb": noise(rng, STEPS, N_ENVS, 384), "latent": noise(rng, STEPS, N_ENVS, 512)})
    return buffer


def write_back(buffer, rng, share=0.01):
    """New latents for windows of single environments, as Dreamer stores them."""
    starts = rng.integers((STEPS - WINDOW) * N_ENVS, size=int(share * STEPS * N_ENVS / WINDOW))
    ids = starts + N_ENVS * np.arange(WINDOW)[:, None]
    buffer.update(ids, {"latent": noise(rng, *ids.shape, 512)})


def sizes(path):
    """A snapshot's bytes: in all, and those that no other snapshot has."""
    files = [file.stat() for file in path.rglob("*") if file.is_file()]
    return sum(f.st_size for f in files), sum(f.st_size for f in files if f.st_nlink == 1)


def patches(path):
    columns = json.loads((path / manifest.FILE).read_text())["columns"]
    return [path / "blocks" / name for each in columns for name, *_ in each.get("patches", [])]


@pytest.mark.parametrize(
    ("share", "saves", "bound"),
    [pytest.param(0.01, 120, 0.02, marks=pytest.mark.slow), (0.2, 20, 0.22)],
)
@pytest.mark.parametrize("how", ["resumed", *slow("running", "shared")])
def test_every_save_is_cheap_and_the_snapshot_stays_small(how, share, saves, bound, rng, tmp_path):
    buffer = filled(rng, shared=how == "shared")
    buffer.save(tmp_path / "0")
    whole, _ = sizes(tmp_path / "0")
    for turn in range(1, saves):
        last, path = tmp_path / str(turn - 1), tmp_path / str(turn)
        if how == "resumed" and turn % 7 == 0:
            buffer = load(last)
        write_back(buffer, rng, share)
        buffer.save(path)
        total, written = sizes(path)
        assert written < bound * whole
        assert total < 1.6 * whole  # the latents twice
        shutil.rmtree(last)
    assert 0 < len(patches(path)) <= 50  # the blocks of latents
    assert_same(load(path).get_all_rows(), buffer.get_all_rows())


def test_new_rows_of_one_environment_cost_the_others_nothing(rng, tmp_path):
    buffer = filled(rng)
    buffer.save(tmp_path / "a")
    buffer.store(_envs=[2], rgb=noise(rng, 400, 1, 384), latent=noise(rng, 400, 1, 512))
    buffer.save(tmp_path / "b")
    assert sizes(tmp_path / "b")[1] < 2 * 400 * (384 + 512)
    assert_same(load(tmp_path / "b").get_all_rows(), buffer.get_all_rows())


def test_a_save_without_changes_writes_no_rows(rng, tmp_path):
    buffer = filled(rng)
    for name in "abc":
        write_back(buffer, rng, 0.05 * (name != "c"))
        buffer.save(tmp_path / name)
    assert patches(tmp_path / "c")
    assert sizes(tmp_path / "c")[1] == (tmp_path / "c" / manifest.FILE).stat().st_size


@pytest.mark.parametrize("fault", ["deleted", "flipped"])
def test_a_bad_patch_is_reported_and_the_next_save_mends_it_cheaply(fault, rng, tmp_path):
    buffer = filled(rng)
    for name in "ab":
        write_back(buffer, rng)
        buffer.save(tmp_path / name)
    [patch] = patches(tmp_path / "b")
    flipped = patch.read_bytes()[::-1]
    patch.unlink()
    if fault == "flipped":
        patch.write_bytes(flipped + b"?")
    for read in (verify, load):
        with pytest.raises(SnapshotError, match=patch.name):
            read(tmp_path / "b")
    buffer.save(tmp_path / "c")
    total, written = sizes(tmp_path / "c")
    assert written < 0.02 * total
    assert_same(load(tmp_path / "c").get_all_rows(), buffer.get_all_rows())


@pytest.mark.parametrize("cls", CLASSES)
def test_patches_reach_another_layout_and_the_count_of_episodes(cls, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 100)
    buffer, reports = make(cls, 400), []
    buffer.add(episodes(*[10] * 40))
    buffer.save(tmp_path / "a")
    ids = buffer._buffer_core.index.live_ids()[[9, 209, 309]]
    buffer.update(ids, {"terminated": np.zeros((3, 1), bool), "tag": -np.ones((3, 1), int)})
    buffer.save(tmp_path / "b")
    assert len(patches(tmp_path / "b")) == 2
    assert describe(tmp_path / "b")["episodes"] == 37
    other = make(ReplayBuffer, 500)
    other.restore(tmp_path / "b", progress=lambda *pair: reports.append(pair))
    assert_same(other.get_all_rows(), buffer.get_all_rows())
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]


@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_a_patch_does_not_outlive_its_rows(cls, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 10)
    buffer = make(cls, 100)
    buffer.add(episodes(*[10] * 10))
    buffer.save(tmp_path)
    buffer.update(buffer._buffer_core.index.live_ids()[5::10], {"tag": -np.ones((10, 1), int)})
    buffer.save(tmp_path)
    buffer.clear()
    for start in (1000, 2000):
        buffer.add(episodes(45, start=start))
        buffer.save(tmp_path)
        assert_same(load(tmp_path).get_all_rows(), buffer.get_all_rows())


@pytest.mark.parametrize(
    "wrong",
    [
        {"block_saves": [1]},
        {"block_saves": None},
        {"patches": [["../x", 2, 1]]},
        {"patches": [["0" * 32, 3, 1]]},
        {"patches": [["0" * 32, 2, 10**6]]},
    ],
)
def test_a_manifest_with_wrong_patches_is_refused(wrong, rng, tmp_path):
    buffer = filled(rng)
    for _ in range(2):
        write_back(buffer, rng)
        buffer.save(tmp_path)
    content = json.loads((tmp_path / manifest.FILE).read_text())
    content["columns"][1] |= wrong
    manifest.write_manifest(tmp_path, content)
    with pytest.raises(SnapshotError, match="describes no valid buffer"):
        verify(tmp_path)
