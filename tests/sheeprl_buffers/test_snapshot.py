"""What a save costs, and what it survives."""

import errno
import itertools
import json
import os
import shutil
import tracemalloc
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from sheeprl_buffers import (
    EpisodeBuffer,
    Field,
    NewerFormatError,
    Prioritized,
    ReplayBuffer,
    SnapshotError,
    load,
    verify,
)
from sheeprl_buffers.snapshot import blocks, manifest
from tests.sheeprl_buffers.builders import CLASSES, assert_same, episodes, make, rows, slow, tags


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def add_frames(buffer, count, start=0):
    noise = np.random.default_rng(start).integers(256, size=(2, count, 1, 512), dtype=np.uint8)
    buffer.add(episodes(*[10] * (count // 10), start=start) | {"rgb": noise[0], "latent": noise[1]})


def filled(cls=ReplayBuffer, size=2000, folder=None):
    buffer = make(cls, size, folder=folder)
    add_frames(buffer, size)
    return buffer


def new_share(path):
    """The share of a snapshot's bytes that no other snapshot has."""
    files = [file.stat() for file in (path / "blocks").iterdir()]
    return sum(f.st_size for f in files if f.st_nlink == 1) / sum(f.st_size for f in files)


def assert_holds(path, buffer):
    assert_same(load(path).get_all_rows(), buffer.get_all_rows())


def largest_block(path):
    return max(sorted((path / "blocks").iterdir()), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_snapshot_keeps_rows_that_are_later_overwritten(cls, tmp_path):
    buffer = make(cls, 10, folder=tmp_path / "live")
    buffer.add(episodes(5, 5))
    buffer.save(tmp_path / "saved")
    buffer.add(episodes(5, start=10))
    assert tags(load(tmp_path / "saved")) == list(range(10))


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("resume", [False, True])
def test_a_save_writes_and_reads_only_what_is_new(cls, resume, tmp_path, monkeypatch):
    buffer = filled(cls, folder=tmp_path / "live")
    buffer.save(tmp_path / "temporary")
    first = (tmp_path / "temporary").rename(tmp_path / "first")
    if resume:
        buffer = load(first)
    add_frames(buffer, 20, start=5000)
    hashed, write = [], blocks.BlockWriter.write
    monkeypatch.setattr(
        blocks.BlockWriter, "write", lambda self, rows: hashed.append(1) or write(self, rows)
    )
    buffer.save(tmp_path / "second", link_from=None if resume else first)
    assert new_share(tmp_path / "second") < 0.03
    assert len(hashed) < 15  # of 135
    shutil.rmtree(first)
    assert_holds(tmp_path / "second", buffer)


@pytest.mark.parametrize("cls", CLASSES)
def test_single_steps_over_saved_rows_reach_the_next_snapshot(cls, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 4)  # so that blocks end in the middle of a step
    buffer = make(cls, 4, 3, tmp_path / "live")
    for step in range(10):
        buffer.add(rows([step + 1000 * np.arange(3)], terminated=step % 2))
        buffer.save(tmp_path / str(step))
        assert_holds(tmp_path / str(step), buffer)


@pytest.mark.parametrize("how", ["update", "view", "set"])
def test_edits_in_place_reach_the_next_snapshot_and_cost_only_their_column(how, tmp_path):
    buffer = filled()
    view = buffer["latent"] if how == "view" else None
    buffer.save(tmp_path / "first")
    flipped = ~buffer.get_all_rows()["latent"]
    if how == "update":
        buffer.update(np.arange(2000), {"latent": flipped})
    elif how == "view":
        view[:, 0] = flipped
    else:
        buffer["latent"] = flipped[:, None]
    buffer.save(tmp_path / "second")
    assert 0.45 < new_share(tmp_path / "second") < 0.55
    assert_holds(tmp_path / "second", buffer)


def test_flat_frames_shrink_to_a_tenth_and_noise_does_not_grow(tmp_path):
    rng = np.random.default_rng(0)
    frames = np.tile(rng.integers(256, size=(12, 12), dtype=np.uint8).repeat(7, 0), (200, 1, 1, 7))
    frames[np.arange(200), 0, rng.integers(84, size=200), :9] = 255
    for name, data, bound in [("flat", frames, 0.1), ("noise", rng.random((200, 1, 99)), 1.001)]:
        buffer = ReplayBuffer(200)
        buffer.add({"rgb": data})
        buffer.save(tmp_path / name)
        size = sum(file.stat().st_size for file in (tmp_path / name / "blocks").iterdir())
        assert size <= bound * data.nbytes
        assert_holds(tmp_path / name, buffer)


@pytest.mark.parametrize("size", [16_000, 17_000], ids=["same layout", "another"])
@pytest.mark.slow
def test_saving_and_restoring_stream_and_report_progress(size, tmp_path):
    buffer, reports = filled(size=16_000, folder=tmp_path / "live"), []
    other = make(ReplayBuffer, size, folder=tmp_path / "other")
    peaks = []
    for name in "ab":  # twice, as Python may resize its table of interned strings during one
        tracemalloc.start()
        buffer.save(
            tmp_path / name, link_from=tmp_path, progress=lambda *pair: reports.append(pair)
        )
        other.restore(tmp_path / name, progress=lambda *pair: reports.append(pair))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    total = sum(column.nbytes for column in buffer.get_all_rows().values())
    assert min(peaks) < total / 4
    assert reports == reports[: len(reports) // 4] * 4
    assert reports[0][0] < reports[-1][0] == reports[-1][1] == total


@pytest.mark.parametrize("previous", ["missing", "foreign", "damaged", "unlinkable"])
def test_a_useless_previous_snapshot_means_writing_afresh(previous, tmp_path, monkeypatch):
    buffer, first = filled(size=200), tmp_path / "first"
    buffer.save(first)
    if previous == "missing":
        shutil.rmtree(first)
    elif previous == "foreign":
        make(ReplayBuffer, 5).save(first)
    elif previous == "damaged":
        largest_block(first).write_bytes(b"rot")
    else:
        monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EXDEV, "another disk")))
    buffer.save(tmp_path / "second")
    assert_holds(tmp_path / "second", buffer)


def test_silent_rot_is_healed_within_a_round_of_saves(tmp_path):
    buffer = filled(size=100)
    buffer.save(tmp_path / "0")
    block = largest_block(tmp_path / "0")
    before = block.stat()
    block.write_bytes(bytes(before.st_size))
    os.utime(block, ns=(before.st_atime_ns, before.st_mtime_ns))
    for turn in range(1, blocks.RECHECK_EVERY + 1):
        buffer.save(tmp_path / str(turn))
    assert_holds(tmp_path / str(turn), buffer)
    with pytest.raises(SnapshotError, match=block.name):
        verify(tmp_path / "0")


def test_saving_again_to_one_path_leaves_no_old_blocks(tmp_path):
    buffer = filled(size=100)
    buffer.save(tmp_path / "again")
    add_frames(buffer, 100, start=100)
    buffer.save(tmp_path / "again")
    buffer.save(tmp_path / "once")
    assert new_share(tmp_path / "again") == 0


FILE_OPERATIONS = [(os, name) for name in ("fsync", "link", "replace", "mkdir", "unlink", "open")]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), Killed()], ids=["full", "killed"])
@pytest.mark.parametrize("target", ["old", *slow("new")])
def test_each_file_operation_of_a_save_may_fail(fault, target, tmp_path, monkeypatch):
    def failing(name, operation):
        def fail_in_turn(*arguments, **options):
            calls.append(name)
            if len(calls) == turn or (len(calls) > turn and isinstance(fault, Killed)):
                raise fault
            return operation(*arguments, **options)

        return fail_in_turn

    for turn in itertools.count(1):
        root, calls, buffer = tmp_path / str(turn), [], filled(size=50)
        buffer.save(root / "old")
        old = tags(buffer)
        add_frames(buffer, 10, start=100)
        with monkeypatch.context() as patch, suppress(OSError, Killed):
            for owner, name in [*FILE_OPERATIONS, (Path, "open")]:
                patch.setattr(owner, name, failing(name, getattr(owner, name)))
            buffer.save(root / target)
        assert tags(load(root / "old")) in (old, tags(buffer) if target == "old" else old)
        if (root / "new" / manifest.FILE).exists():
            assert_holds(root / "new", buffer)
        buffer.save(root / target)
        assert_holds(root / target, buffer)
        if len(calls) < turn:
            break
    assert {"open", "fsync", "replace", "link" if target == "new" else "unlink"} <= set(calls)


def test_blocks_are_durable_before_the_manifest_names_them(tmp_path, monkeypatch):
    synced, committed = [], tmp_path / manifest.FILE
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, committed.exists()))
    )
    filled(size=50).save(tmp_path)
    for path in [committed, tmp_path / "blocks", *(tmp_path / "blocks").iterdir()]:
        assert (path.stat().st_ino, False) in synced
    assert (tmp_path.stat().st_ino, True) in synced


@pytest.mark.parametrize("n_rows", [0, 10])
def test_a_damaged_snapshot_leaves_the_buffer_as_it_was(n_rows, tmp_path):
    filled(size=100).save(tmp_path / "saved")
    largest_block(tmp_path / "saved").unlink()
    buffer = make(ReplayBuffer, 100, folder=tmp_path / "live")
    if n_rows:
        buffer.add(episodes(n_rows))
    with pytest.raises(SnapshotError, match="blocks"):
        buffer.restore(tmp_path / "saved")
    buffer.add(episodes(1, start=n_rows))
    assert tags(buffer) == list(range(n_rows + 1))


@pytest.mark.parametrize(
    ("text", "error", "reason"),
    [
        ('{"format": "sheeprl_buffers", "version": 3}', NewerFormatError, "version 3"),
        ('{"format": "sheeprl_buffers", "x": [[[[[[[[]]]]]]]]}', SnapshotError, "nests"),
        ("[" * 100_000, SnapshotError, "nests"),
        (" " * (manifest.MAX_BYTES + 1), SnapshotError, "at most"),
        ("[]", SnapshotError, "not the manifest"),
    ],
    ids=["newer", "deep", "very deep", "large", "foreign"],
)
def test_manifests_past_a_limit_are_refused_with_the_reason(text, error, reason, tmp_path):
    (tmp_path / manifest.FILE).write_text(text)
    with pytest.raises(error, match=f"manifest.json.*{reason}"):
        verify(tmp_path)


@pytest.mark.parametrize("cls", [ReplayBuffer, *slow(EpisodeBuffer)])
def test_mutated_bytes_give_the_right_rows_or_a_snapshot_error(cls, tmp_path):
    buffer, rng, refused = filled(cls, 50), np.random.default_rng(0), 0
    buffer.save(tmp_path)
    files = [tmp_path / manifest.FILE] * 10 + sorted((tmp_path / "blocks").iterdir())
    for _ in range(400):
        file = files[rng.integers(len(files))]
        whole = file.read_bytes()
        at, junk = rng.integers(len(whole)), rng.bytes(1)
        head, tail = whole[:at], whole[at + 1 :]
        file.write_bytes([head + junk + tail, head + tail, head, whole + junk][rng.integers(4)])
        try:
            assert_holds(tmp_path, buffer)
        except SnapshotError as error:
            assert file.name in str(error)
            refused += 1
        file.write_bytes(whole)
    assert refused > 380


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_a_wrong_manifest_with_a_right_checksum_is_refused_or_loads_whole(cls, tmp_path):
    meta = {"meta_fields": {"goal": Field()}} if cls is EpisodeBuffer else {}
    buffer = make(cls, 20, sampler=Prioritized(), frame_stack=2, **meta)
    buffer.add(episodes(3, 4) | ({"goal": np.ones((7, 1))} if meta else {}))
    buffer.save(tmp_path)
    content = json.loads((tmp_path / manifest.FILE).read_text())
    for node, key in list(places(content)):
        right = node[key]
        for node[key] in (None, -1, 0, 3, 2**39, 10**30, 1.5, "../x", "|O8", [], [[]], {}):
            signed = content | {"checksum": manifest.checksum(content)}
            (tmp_path / manifest.FILE).write_text(json.dumps(signed))
            with suppress(SnapshotError):
                loaded = load(tmp_path).get_all_rows()
                assert {len(column) for column in loaded.values()} == {7}
        node[key] = right


@pytest.mark.parametrize("cls", [ReplayBuffer, EpisodeBuffer])
def test_the_keys_and_tables_of_options_may_be_absent(cls, tmp_path, monkeypatch):
    buffer = filled(cls, 50)
    state = {
        k: v for k, v in buffer._buffer_core.index.state().items() if k not in ("names", "tangled")
    }
    with monkeypatch.context() as patch:
        patch.setattr(buffer._buffer_core.index, "state", lambda: state)
        buffer.save(tmp_path)
    content = json.loads((tmp_path / manifest.FILE).read_text())
    del content["arrays"], content["layout"]["eviction"]
    del content["buffer"]["frame_stack"], content["buffer"]["validation"]
    manifest.write_manifest(tmp_path, content)
    assert_same(load(tmp_path).sample_transitions(9), buffer.sample_transitions(9))


def test_frames_keep_their_size_and_type_through_a_reload(tmp_path):
    buffer = ReplayBuffer(1000, fields={"rgb": Field((64, 64, 3), "uint8")})
    buffer.store(rgb=np.ones((64, 64, 3), np.int64))
    buffer.save(tmp_path)
    for column in (buffer["rgb"], load(tmp_path)["rgb"]):
        assert (column.nbytes, column.dtype) == (12_288_000, np.uint8)
