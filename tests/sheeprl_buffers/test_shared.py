"""Several processes at one buffer."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    Field,
    NotEnoughData,
    Prioritized,
    ReplayBuffer,
    load,
)
from sheeprl_buffers.sampling import sum_tree
from sheeprl_buffers.storage import arrays
from tests.sheeprl_buffers.builders import (
    DRAWS,
    FIELDS,
    RINGS,
    ROOT,
    assert_drawn_as,
    assert_same,
    episodes,
    make,
    rows,
    tags,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
WIDE = {"tag": Field(1, "int64"), "echo": Field(16, "int64")}


@pytest.fixture
def start(monkeypatch):
    """Starts a process, and sees that it does not outlive the test."""
    monkeypatch.syspath_prepend(ROOT)
    processes = []

    def start(method, target, *arguments):
        processes.append(multiprocessing.get_context(method).Process(target=target, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()
        process.close()


def finish(process):
    process.join(120)
    return process.exitcode


def shared(cls=ReplayBuffer, size=10, n_envs=1, fields=FIELDS, **options):
    return make(cls, size, n_envs, shared=True, fields=fields, **options)


def write(buffer, first, count, envs):
    for tag in range(first, first + count):
        buffer.store(tag=tag, echo=np.full(16, tag), _envs=envs)


def assert_whole(batch):
    assert (batch["echo"] == batch["tag"]).all()


@pytest.mark.parametrize(
    ("method", "count", "cls", "size", "options"),
    [
        ("fork", 2000, ReplayBuffer, 8000, {}),
        ("spawn", 1000, ReplayBuffer, 4000, {"sampler": Prioritized()}),
        ("spawn", 1000, EnvIndependentReplayBuffer, 300, {"folder": "live", "n_envs": 4}),
    ],
    ids=["forked", "priorities", "mapped and wrapping"],
)
def test_four_writers_lose_and_tear_nothing(method, count, cls, size, options, start, tmp_path):
    buffer, saves = shared(cls, size, fields=WIDE, **options), 0
    writers = [
        start(method, write, buffer, n * count, count, [n % buffer.n_envs]) for n in range(4)
    ]
    while any(writer.is_alive() for writer in writers):
        for _ in range(50):
            with suppress(NotEnoughData):
                assert_whole(batch := buffer.sample(64))
                if buffer.sampler:
                    buffer.update_priorities(batch["_ids"], batch["tag"][..., 0] % 5 + 1)
        before = buffer.n_stored
        buffer.save(tmp_path / "saved")
        saved = load(tmp_path / "saved")
        assert_whole(saved.get_all_rows())
        assert len(np.unique(saved.get_all_rows()["tag"])) == saved.n_stored >= before
        saves += saved.n_stored > 0
        writers[0].join(0.1)
    assert [finish(writer) for writer in writers] == [0] * 4 and saves
    assert sorted(tags(buffer)) == [tag for tag in range(4 * count) if tag % count >= count - size]
    assert_whole(buffer.get_all_rows())


def write_own_streams(buffer, envs, n_steps):
    for step in range(n_steps):
        buffer.store(_envs=envs, **rows([1000 * np.array(envs) + step], is_first=step == 0))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("cls", RINGS)
def test_writers_of_their_own_environments_keep_every_stream_whole(cls, mapped, start, tmp_path):
    options = {"sampler": Prioritized(), "frame_stack": 2, "folder": tmp_path if mapped else None}
    buffer, lengths = shared(cls, 50, 3, **options), {0: 120, 1: 30, 2: 120}
    writers = [
        start("fork", write_own_streams, buffer, envs, lengths[envs[0]]) for envs in ([0, 2], [1])
    ]
    assert [finish(writer) for writer in writers] == [0, 0]
    kept = [1000 * env + np.arange(length)[-50:] for env, length in lengths.items()]
    assert tags(buffer) == np.concatenate(kept).tolist()
    batch = buffer.sample_transitions(DRAWS)
    assert set(batch["tag"][:, -1, 0]) == {*kept[0][1:-1], *kept[1][:-1], *kept[2][1:-1]}
    assert (batch["next_tag"][:, 1] == batch["tag"][:, 1] + 1).all()
    assert (batch["next_tag"][:, 0] == batch["tag"][:, 1]).all()


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_one_column(buffer):
    fill = arrays.Storage.fill
    arrays.Storage.fill = lambda self, slots, data: die(fill(self, slots, {"tag": data["tag"]}))
    buffer.store(tag=[98, 99], echo=np.full((2, 16), 99))


def die_inside_the_tree(buffer):
    sum_tree.SumTree.set = die
    buffer.update_priorities([4, 5], [0, 3])


def test_a_process_killed_at_its_turn_blocks_nobody_and_leaves_no_torn_row(start):
    buffer = shared(size=4, fields=WIDE, sampler=Prioritized(alpha=1))
    write(buffer, 0, 4, None)
    assert finish(start("fork", die_after_one_column, buffer)) == -signal.SIGKILL
    assert tags(buffer) == [2, 3]
    assert_whole(buffer.sample(100))
    assert finish(start("fork", write, buffer, 4, 2, None)) == 0
    assert finish(start("fork", die_inside_the_tree, buffer)) == -signal.SIGKILL
    assert_drawn_as(buffer.sample(DRAWS)["tag"], {2: 1, 3: 1, 5: 3})


def test_no_memory_or_file_is_left_behind(start):
    def traces():
        gc.collect()
        links = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
        maps = Path("/proc/self/maps").read_text()
        return ("".join(links) + maps).count("memfd:sheeprl_buffers")

    before = traces()
    with shared(fields=WIDE, sampler=Prioritized()) as buffer:
        assert finish(start("fork", ReplayBuffer.close, buffer)) == 0
        write(buffer, 0, 2, None)
        assert traces() > before and tags(buffer) == [0, 1]
    assert traces() == before


def test_saves_restores_and_draws_of_any_process_count_for_all(start, tmp_path):
    buffer, twin = shared(), make(ReplayBuffer, 10)
    for each in (buffer, twin):
        each.add(episodes(5))
    buffer.save(tmp_path / "first")
    assert finish(start("fork", buffer.update, [0], {"tag": [[7]]})) == 0
    buffer.save(tmp_path / "edited")
    assert finish(start("fork", buffer.update, [1], {"tag": [[8]]})) == 0
    assert finish(start("fork", buffer.save, tmp_path / "theirs")) == 0
    buffer.save(tmp_path / "ours")
    assert [tags(load(tmp_path / name))[:2] for name in ("edited", "ours")] == [[7, 1], [7, 8]]
    assert finish(start("spawn", buffer.restore, tmp_path / "first")) == 0
    assert finish(start("fork", buffer.sample, 9)) == 0
    twin.sample(9)
    assert_same(buffer.sample(9), twin.sample(9))


def test_an_ordinary_pickle_is_independent_and_views_are_refused():
    buffer = shared()
    buffer.add(rows([1]))
    other = pickle.loads(pickle.dumps(buffer))
    other.add(rows([2]))
    assert (tags(buffer), tags(other)) == ([1], [1, 2])
    with pytest.raises(ValueError, match="shared"):
        buffer["tag"]


def test_a_restore_is_no_other_writer(tmp_path):
    longer, buffer = shared(), shared()
    longer.add(rows(range(5)))
    longer.save(tmp_path)
    buffer.add(rows([0]))
    buffer.restore(tmp_path)
    buffer.add(rows([5]))
    assert set(buffer.sample_transitions(99)["tag"].ravel()) == set(range(5))


def test_writers_inside_one_episode_rule_out_transitions_but_whole_episodes_do_not(start):
    buffer = shared(size=20)
    buffer.add(episodes(2))
    assert finish(start("fork", buffer.add, episodes(2, start=10))) == 0
    buffer.add(rows([2], is_first=1))
    assert set(buffer.sample_transitions(50)["tag"].ravel()) == {0, 10}
    assert finish(start("fork", buffer.add, rows([12], is_first=1))) == 0
    buffer.add(rows([3]))
    with pytest.raises(ValueError, match="own environment"):
        buffer.sample_transitions(1)
