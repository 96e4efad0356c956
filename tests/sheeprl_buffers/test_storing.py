"""Declared fields, and the ways to store beside `add`."""

import numpy as np
import pytest
import torch

from sheeprl_buffers import EpisodeBuffer, Field, Prioritized, ReplayBuffer, load
from tests.sheeprl_buffers.builders import CLASSES, FIELDS, assert_same, episodes, make, rows, tags

DTYPES = ["bool", *(f"{k}int{n}" for k in ("", "u") for n in (8, 16, 32, 64)), "f2", "f4", "f8"]


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False, True])
    if "int" in dtype:
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    return np.array([np.finfo(dtype).smallest_subnormal, np.nan, np.finfo(dtype).max], dtype)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"shared": True}])
def test_every_dtype_round_trips_exactly_in_every_form(options, tmp_path):
    values = {dtype: extremes(dtype) for dtype in DTYPES}
    buffer = ReplayBuffer(12, fields={dtype: Field(dtype=dtype) for dtype in DTYPES}, **options)
    for form in (np.asarray, np.ndarray.tolist, torch.from_numpy):
        buffer.store(**{key: form(value) for key, value in values.items()})
    for step in range(3):
        buffer.store(**{key: value[step].item() for key, value in values.items()})
    buffer.save(tmp_path)
    assert_same(load(tmp_path).get_all_rows(), {k: np.tile(v, 4) for k, v in values.items()})


def test_store_takes_a_step_or_a_batch_and_moves_the_position():
    fields = {"obs": Field(3), "reward": Field(1)}
    buffer = ReplayBuffer(4, n_envs=3, fields=fields, default_dtype="float16")
    buffer.store(obs=torch.eye(3, requires_grad=True), reward=[1, 2, 3])
    assert buffer.position == 1
    buffer.store(obs=np.ones((2, 3, 3)), reward=np.ones((2, 3)))
    buffer.store(obs=[7, 8, 9], reward=5, _envs=[0])
    assert (buffer.position, buffer.n_stored) == (0, 10)
    assert_same(buffer.get([9]), {"obs": np.float16([[7, 8, 9]]), "reward": np.float16([[5]])})


def test_the_first_store_fixes_undeclared_columns():
    buffer = ReplayBuffer(4, sampler=Prioritized())
    buffer.store(obs=[0.5, 1], count=2, _priorities=0)
    buffer.store(obs=[[2, 3]], count=[4], _priorities=[1])
    assert_same(
        buffer.get_all_rows(), {"obs": np.float32([[0.5, 1], [2, 3]]), "count": np.array([2, 4])}
    )
    assert set(buffer.sample(20)["count"][0]) == {4}


@pytest.mark.parametrize(
    ("values", "error", "named"),
    [
        ({"obs": [1, 2]}, KeyError, "count"),
        ({"obs": [1, 2], "count": 1, "other": 1}, KeyError, "other"),
        ({"obs": [1, 2, 3], "count": 1}, ValueError, "obs"),
        ({"obs": [[1, 2], [3]], "count": [1, 1]}, ValueError, "obs"),
        ({"obs": 1, "count": 1}, ValueError, "obs"),
        ({"obs": [1, 2], "count": 300}, ValueError, "count"),
        ({"obs": [1, 2], "count": "one"}, ValueError, "count"),
        ({"obs": [1, 2], "count": [1, 2]}, RuntimeError, "count"),
    ],
)
def test_a_bad_store_names_the_field_and_stores_nothing(values, error, named):
    buffer = ReplayBuffer(4, fields={"obs": Field(2), "count": Field(dtype="uint8")})
    with pytest.raises(error, match=named):
        buffer.store(**values)
    assert buffer.empty and buffer.position == 0


@pytest.mark.parametrize("field", [(4,), Field(-1), Field(1.5), Field(dtype="U3")])
def test_a_bad_declaration_is_refused(field):
    with pytest.raises(ValueError, match="obs"):
        ReplayBuffer(4, fields={"obs": field})


def test_declared_fields_outlast_an_empty_snapshot_and_refuse_other_columns(tmp_path):
    buffer, other = make(ReplayBuffer, 4, fields={"x": Field(1)}), make(ReplayBuffer, 4)
    other.save(tmp_path)
    buffer.restore(tmp_path)
    other.add(rows([1]))
    other.save(tmp_path)
    with pytest.raises(ValueError, match="declared"):
        buffer.restore(tmp_path)
    with pytest.raises(KeyError, match="x"):
        buffer.store(y=1)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("declared", [None, FIELDS])
def test_add_transition_writes_the_row_format(cls, declared, tmp_path):
    buffer = make(cls, 20, fields=declared)
    for obs, next_obs, terminated in [(10, 11, 0), (11, 12, 0), (50, 51, 1), (51, 52, 0)]:
        buffer.add_transition([obs], [obs + 0.5], next_obs, [next_obs], terminated, False)
        buffer.save(tmp_path)
        buffer = load(tmp_path)  # what it must remember is in the rows
    expected = rows(
        [10, 11, 12, 50, 51, 51, 52],
        terminated=[0, 0, 0, 0, 1, 0, 0],
        truncated=[0, 0, 1, 0, 0, 0, 0],
        is_first=[1, 0, 0, 1, 0, 1, 0],
        rewards=[0, 11, 12, 0, 51, 0, 52],
    )
    expected["actions"][[2, 4, 6]] = 0
    assert_same(
        dict(sorted(buffer.get_all_rows().items())),
        {k: expected[k][:, 0] for k in sorted(expected)},
    )
    with pytest.raises(ValueError, match="tag"):
        buffer.add_transition([0.5], [1], 0, [7], False, False)
    assert buffer.n_stored == 7 and not buffer.get_all_rows()["truncated"][-1]


@pytest.mark.parametrize("cls", CLASSES)
def test_add_transition_serves_environments_that_end_at_different_times(cls):
    buffer, obs, expected = make(cls, 40, 2), np.array([0, 1000]), set()
    for step in range(1, 13):
        ended = step % np.array([3, 4]) == 0
        buffer.add_transition({"tag": obs}, obs % 7, obs / 2, {"tag": obs + 1}, ended, [0, 0])
        expected |= set(zip(obs, obs % 7, obs / 2, obs + 1, ~ended, strict=True))
        obs = obs + 1 + 10 * ended
    batch = buffer.sample_transitions(1000, gamma=1)
    keys = "tag", "actions", "rewards", "next_tag", "_discounts"
    assert set(zip(*(batch[key].ravel() for key in keys), strict=True)) == expected


@pytest.mark.parametrize("cls", CLASSES)
def test_storing_episodes_equals_storing_their_steps(cls):
    whole, stepwise = (make(cls, 9, fields=FIELDS) for _ in range(2))
    steps = {key: value[:, 0] for key, value in episodes(4, 1, 3, 5).items()}
    for step in range(13):
        stepwise.store(**{key: value[step] for key, value in steps.items()})
    given = "tag", "actions", "rewards", "terminated"
    ragged = [
        {k: steps[k][a:b, 0].tolist() for k in given} for a, b in [(0, 4), (4, 5), (5, 8), (8, 13)]
    ]
    whole.store_episode(ragged[:3])
    whole.store_episode(**ragged[3])
    assert_same(whole.get_all_rows(), stepwise.get_all_rows())
    assert_same(whole.sample_sequences(20, 2), stepwise.sample_sequences(20, 2))


def test_storing_episodes_equals_collecting_them_as_they_end():
    options = {"fields": {"tag": Field(1, int)}, "meta_fields": {"goal": Field(dtype=int)}}
    vector, whole = make(EpisodeBuffer, 10, 3, **options), make(EpisodeBuffer, 30, **options)
    lengths = np.array([2, 5, 3])
    for step in range(1, 31):
        now, ended = step + 100 * np.arange(3), step % lengths == 0
        vector.store(tag=now, goal=lengths, terminated=[0, 0, 0], truncated=ended)
        for tag, length in zip(now[ended], lengths[ended], strict=True):
            whole.store_episode(tag=range(tag + 1 - length, tag + 1), goal=length)
    found, expected = vector.get_all_data(), whole.get_all_data()
    assert_same(found | {"_ids": expected["_ids"]}, expected)
    assert (found["goal"] == found["_lengths"]).all()


@pytest.mark.parametrize(
    "bad", [{"tag": []}, {"tag": [5, 6], "terminated": [1, 0]}, {"tag": [0.5]}]
)
def test_one_bad_episode_keeps_the_whole_list_out(bad):
    buffer = make(EpisodeBuffer, 9, fields={"tag": Field(1, int)})
    buffer.store(tag=1, terminated=0, truncated=0)
    with pytest.raises(ValueError):
        buffer.store_episode([{"tag": [2, 3]}, bad])
    with pytest.raises(ValueError, match="list of dicts"):
        buffer.store_episode(bad)
    assert (tags(buffer), buffer.position) == ([1], (1,))
    buffer.store_episode(tag=[2, 3])
    assert buffer.get_all_data()["_lengths"].tolist() == [1, 2]
