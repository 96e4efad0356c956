"""Restoring into another class, size or number of environments."""

from contextlib import suppress

import numpy as np
import pytest

from sheeprl_buffers import EpisodeBuffer, Field, NotEnoughData, Prioritized, ReplayBuffer, load
from tests.pairwise import pairwise
from tests.sheeprl_buffers.builders import (
    CLASSES,
    DRAWS,
    assert_drawn_as,
    assert_same,
    episodes,
    make,
    rows,
    slow,
    streams,
    tags,
    windows,
)


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def two_streams(cls, path):
    """Saves 2 environments of 20 rows. No `is_first` or end flag marks their edges."""
    buffer = make(cls, 20, 2)
    data = streams(20, 2)
    data["terminated"][7], data["is_first"][8] = True, True
    buffer.add(data)
    buffer.save(path)
    return buffer


@pytest.mark.parametrize("n_envs", [1, 3, 4])
@pytest.mark.parametrize("target", CLASSES)
@pytest.mark.parametrize("source", [ReplayBuffer, EpisodeBuffer])
def test_all_rows_are_kept_and_no_window_joins_two_streams(source, target, n_envs, tmp_path):
    saved = two_streams(source, tmp_path / "saved")
    old_ids = saved.sample_sequences(50, 2)["_ids"]
    buffer = make(target, 60 // n_envs, n_envs, tmp_path / "live")
    buffer.restore(tmp_path / "saved")
    buffer.update(old_ids, {"tag": np.full((2, 50, 1), -1)})
    assert sorted(tags(buffer)) == tags(saved)

    buffer.add(streams(3, n_envs, start=500))
    buffer.save(tmp_path / "again")
    batch = buffer.sample_sequences(500, 3, online=True)
    assert_same(load(tmp_path / "again").sample_sequences(500, 3, online=True), batch)
    assert (batch["tag"][0, :n_envs] % 1000 == 500).all()  # restored rows are not new
    assert all((np.diff(window) == 1).all() for window in windows(batch))
    batch = buffer.sample_transitions(500, n_step=3)
    assert np.isin(batch["next_tag"] - batch["tag"], [1, 2, 3]).all()

    buffer.truncate_episodes()
    after = buffer.get_all_rows()
    jumps = np.diff(after["tag"][:, 0], append=-1) != 1
    assert (after["truncated"] | after["terminated"])[jumps].all()
    assert not after["actions"][after["truncated"]].any()


@pytest.mark.parametrize("target", CLASSES)
@pytest.mark.parametrize("source", [ReplayBuffer, EpisodeBuffer])
def test_open_episodes_go_on_if_the_environments_are_the_same(source, target, tmp_path):
    two_streams(source, tmp_path)
    buffer = make(target, 30, 2)
    buffer.restore(tmp_path)
    buffer.add(streams(1, 2, start=20))
    found = set(windows(buffer.sample_sequences(500, 2)))
    assert {(19, 20), (1019, 1020)} <= found
    assert ((7, 8) in found) == (target is not EpisodeBuffer)


@pytest.mark.parametrize(("size", "n_envs"), [(3, 2), (6, 1), (2, 3)])
def test_a_smaller_ring_keeps_the_newest_rows(size, n_envs, tmp_path):
    two_streams(ReplayBuffer, tmp_path)
    buffer = make(ReplayBuffer, size, n_envs)
    buffer.restore(tmp_path)
    assert tags(buffer) == [17, 18, 19, 1017, 1018, 1019]
    assert buffer.full


@pytest.mark.parametrize("target", [ReplayBuffer, EpisodeBuffer])
def test_a_smaller_buffer_keeps_the_episodes_that_ended_last(target, tmp_path):
    source = make(EpisodeBuffer, 200, 2)
    source.add(episodes(*[5] * 8), [1])
    source.add(episodes(100, start=100), [0])
    source.add(episodes(4, start=200), [1])
    source.save(tmp_path)
    buffer = make(target, 104)
    buffer.restore(tmp_path)
    assert sorted(tags(buffer)) == list(range(100, 204))


@pytest.mark.parametrize("cls", CLASSES)
def test_episodes_are_not_joined_across_a_restart(cls, tmp_path):
    before, after = make(cls, 20), make(cls, 20)
    before.add(rows([0, 1, 2], is_first=[1, 0, 0]))
    before.save(tmp_path)
    after.restore(tmp_path)
    after.truncate_episodes()
    after.add(episodes(7, start=3))
    after.truncate_episodes()
    assert after.n_episodes == 2
    assert np.flatnonzero(after.get_all_rows()["truncated"]).tolist() == [2]


@pytest.mark.parametrize("target", CLASSES)
@pytest.mark.parametrize("source", [ReplayBuffer, EpisodeBuffer])
def test_an_empty_snapshot_empties_the_buffer(source, target, tmp_path):
    make(source, 5).save(tmp_path)
    buffer = make(target, 9, 2)
    buffer.add(streams(2, 2))
    buffer.restore(tmp_path)
    buffer.add(streams(1, 2, start=7))
    assert tags(buffer) == [7, 1007]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("seed", [*range(6), *slow(*range(6, 20))])
def test_a_chain_of_restores_never_invents_a_transition(seed, tmp_path):
    rng, seen, heads = np.random.default_rng(seed), 0, []
    for hop in range(8):
        n_envs, size = int(rng.integers(1, 4)), int(rng.choice([3, 30, 200]))
        buffer = make(CLASSES[rng.integers(4)], size, n_envs, minimum=int(rng.integers(1, 3)))
        if hop:
            buffer.restore(tmp_path)
        if n_envs != len(heads):
            heads = 10_000 * hop + 1000 * np.arange(n_envs)  # other environments, other tags
        steps = int(rng.choice([1, 9, 90]))
        ended = rng.random((steps, n_envs)) < rng.choice([0, 0.2])
        buffer.add(rows(heads + np.arange(steps)[:, None], terminated=ended))
        heads = heads + steps
        assert len(set(tags(buffer))) == buffer.n_stored
        with suppress(NotEnoughData):
            batch = buffer.sample_transitions(300)
            assert (batch["next_tag"] == batch["tag"] + 1).all()
            seen += 1
        buffer.save(tmp_path)
        assert tags(load(tmp_path)) == tags(buffer)
    assert seen


@pytest.mark.parametrize("source", [ReplayBuffer, EpisodeBuffer])
@pytest.mark.parametrize("target", [ReplayBuffer, EpisodeBuffer])
@pytest.mark.parametrize("evictions", [("random", "oldest"), ("oldest", "random"), ("random",) * 2])
def test_rows_move_between_ways_of_evicting(source, target, evictions, tmp_path):
    saved = make(source, 12, 2, eviction=evictions[0])
    saved.add(streams(40, 2) | {"terminated": np.arange(80).reshape(40, 2, 1) % 8 > 5})
    saved.save(tmp_path)
    buffer = make(target, 10, 3, eviction=evictions[1])
    buffer.restore(tmp_path)
    assert sorted(tags(buffer)) == tags(saved)
    buffer.add(streams(9, 3, start=500) | {"terminated": np.ones((9, 3, 1), bool)})
    buffer.save(tmp_path)
    assert_same(load(tmp_path).sample(50), buffer.sample(50))


def saved_ranks(cls, n_ranks, folder):
    """Each has 2 environments of 18 rows, in episodes of 3. A row's priority follows its tag."""
    for rank in range(n_ranks):
        buffer, data = make(cls, 18, 2, sampler=Prioritized(alpha=1)), streams(18, 2, 5000 * rank)
        data["is_first"][::3], data["terminated"][2::3] = True, True
        buffer.add(data | {"_priorities": data["tag"][..., 0] % 7 + 1})
        buffer.save(folder / str(rank))
    return [folder / str(rank) for rank in range(n_ranks)]


@pytest.mark.parametrize(
    ("source", "target", "ranks"),
    pairwise([ReplayBuffer, EpisodeBuffer], CLASSES, [(2, 1), (1, 2), (2, 3), (2, 2)]),
)
def test_ranks_share_out_every_row_once(source, target, ranks, tmp_path):
    before, after = ranks
    paths, found, reports = saved_ranks(source, before, tmp_path), [], []
    for rank in range(after):
        buffer = make(target, 18 * before // after, 2, sampler=Prioritized(alpha=1))
        buffer.restore(paths, share=(rank, after), progress=lambda *done: reports.append(done))
        found += tags(buffer)
        assert reports[-1][0] == reports[-1][1]
        drawn = buffer.sample_sequences(DRAWS, 1)["tag"]
        assert_drawn_as(drawn, {tag: tag % 7 + 1 for tag in tags(buffer)})
        buffer.add(streams(2, 2, start=500))
        assert all((np.diff(w) == 1).all() for w in windows(buffer.sample_sequences(500, 2)))
    firsts = [5000 * rank + 1000 * env for rank in range(before) for env in range(2)]
    assert sorted(found) == [first + step for first in firsts for step in range(18)]


@pytest.mark.parametrize(
    ("cls", "size", "parts"),
    [(ReplayBuffer, 9, [5, 5]), (EpisodeBuffer, 9, [7, 3]), (EpisodeBuffer, 5, [5, 5])],
)
def test_shares_cut_only_an_episode_that_would_not_fit(cls, size, parts, tmp_path):
    source = make(cls, 10)
    source.add(episodes(7, 3))
    source.save(tmp_path)
    for rank, expected in enumerate(np.split(np.arange(10), parts[:1])):
        buffer = make(cls, size)
        buffer.restore(tmp_path, share=(rank, 2))
        assert tags(buffer) == expected.tolist()


def test_joined_snapshots_keep_their_meta_fields_and_may_be_empty(tmp_path):
    buffers = [make(EpisodeBuffer, 20, meta_fields={"goal": Field()}) for _ in range(4)]
    for rank, goals in enumerate([[], [1, 2], [3, 4]]):
        for goal in goals:
            buffers[rank].store_episode(tag=[goal, goal], goal=goal)
        buffers[rank].save(tmp_path / str(rank))
    buffers[3].restore(sorted(tmp_path.iterdir()))
    buffers[3].store_episode(tag=[5, 5], goal=5)
    data = buffers[3].get_all_data()
    assert sorted(data["goal"]) == [1, 2, 3, 4, 5] and (data["goal"] == data["tag"][:, 0]).all()


def test_snapshots_that_cannot_be_joined_or_shared_change_nothing(tmp_path):
    (path,), buffer = saved_ranks(ReplayBuffer, 1, tmp_path), make(ReplayBuffer, 5)
    buffer.store(tag=7)
    buffer.save(tmp_path / "other")
    for paths, cause in [([], "one"), ([path] * 2, "different"), (tmp_path.iterdir(), "columns")]:
        with pytest.raises(ValueError, match=cause):
            buffer.restore(paths)
    for share in [(2, 2), (-1, 2), (0, 0), (0.0, 1), 1]:
        with pytest.raises(ValueError, match="share must"):
            buffer.restore(path, share=share)
    assert tags(buffer) == [7]
