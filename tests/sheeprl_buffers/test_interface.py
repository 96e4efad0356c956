"""SheepRL's buffer interface, and the checks on what is added."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import sheeprl_buffers
from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    MemmapArray,
    ReplayBuffer,
    SequentialReplayBuffer,
    get_tensor,
    load,
)
from tests.sheeprl_buffers.builders import (
    CLASSES,
    RINGS,
    ROOT,
    assert_same,
    episodes,
    make,
    rows,
    streams,
    tags,
    windows,
)


@pytest.fixture(params=["ram", "mapped"])
def folder(request, tmp_path):
    return tmp_path / "live" if request.param == "mapped" else None


def test_all_lists_exactly_the_public_names():
    members = inspect.getmembers(sheeprl_buffers, lambda member: not inspect.ismodule(member))
    assert sheeprl_buffers.__all__ == [name for name, _ in members if not name.startswith("_")]


def test_importing_loads_neither_torch_nor_h5py():
    program = (
        "import sys, sheeprl_buffers; sys.exit('torch' in sys.modules or 'h5py' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ReplayBuffer(0),
        lambda: ReplayBuffer(4, n_envs=-1),
        lambda: ReplayBuffer(4, memmap=True),
        lambda: ReplayBuffer(4, memmap=True, memmap_dir="unused", memmap_mode="r"),
        lambda: EnvIndependentReplayBuffer(4, buffer_cls=EpisodeBuffer),
        lambda: EnvIndependentReplayBuffer(4, buffer_cls=type("Own", (ReplayBuffer,), {"add": id})),
        lambda: EpisodeBuffer(4, 0),
        lambda: EpisodeBuffer(4, 5),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError):
        build()


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"pixel": None}, KeyError, "pixel"),
        ({"extra": np.zeros((1, 1))}, KeyError, "extra"),
        ({"pixel": np.zeros((1, 1, 2), np.uint8)}, ValueError, "pixel"),
        ({"pixel": np.full((1, 1, 1), 300)}, ValueError, "pixel"),
        ({"pixel": np.full((1, 1, 1), -1, np.int8)}, ValueError, "pixel"),
        ({"pixel": np.full((1, 1, 1), 0.5)}, ValueError, "pixel"),
        ({"pixel": np.full((1, 1, 1), np.nan)}, ValueError, "pixel"),
        ({"rewards": np.full((1, 1, 1), 1e300)}, ValueError, "rewards"),
        ({"pixel": [[[1]]]}, ValueError, "pixel"),
        ({"pixel": np.zeros((1, 1, 1), object)}, ValueError, "pixel"),
        ({"pixel": np.zeros(1)}, RuntimeError, "pixel"),
        ({"pixel": np.zeros((2, 1, 1))}, RuntimeError, "pixel"),
        ({"_own": np.zeros((1, 1))}, ValueError, "_own"),
        ({7: np.zeros((1, 1))}, TypeError, "7"),
    ],
)
def test_a_bad_add_names_the_key_and_stores_nothing(cls, change, error, named):
    buffer, pixel = make(cls, 1), {"pixel": np.zeros((1, 1, 1), np.uint8)}
    buffer.add(episodes(1) | pixel)
    before = buffer.get_all_rows()
    data = episodes(1, start=9) | pixel | change
    with pytest.raises(error, match=named):
        buffer.add({key: value for key, value in data.items() if value is not None})
    assert_same(buffer.get_all_rows(), before)


def test_casts_that_lose_only_rounding_are_accepted():
    buffer = ReplayBuffer(2)
    buffer.add({"x": np.zeros((1, 1), np.float32), "n": np.zeros((1, 1), np.uint8)})
    buffer.add({"x": np.full((1, 1), 0.1), "n": np.full((1, 1), 255.0)})
    assert_same(buffer.get_all_rows(), {"x": np.float32([0, 0.1]), "n": np.uint8([0, 255])})


@pytest.mark.parametrize("envs", [[0, 0], [0, 2], [0, -1], [0]])
@pytest.mark.parametrize("cls", [EnvIndependentReplayBuffer, EpisodeBuffer])
def test_environments_must_match_the_data(cls, envs):
    with pytest.raises(ValueError):
        make(cls, 4, 2).add(streams(1, 2), envs)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_bad_update_changes_nothing_and_a_stale_get_is_refused(cls):
    buffer = make(cls, 2)
    buffer.add(episodes(2))
    ids = buffer.sample_sequences(1, 2)["_ids"][:, 0]
    with pytest.raises(ValueError, match="rewards"):
        buffer.update(ids, {"tag": [[5], [6]], "rewards": [1, 2]})
    assert tags(buffer) == [0, 1]
    assert buffer.get(ids[1])["tag"].tolist() == [1]
    buffer.add(episodes(2))
    with pytest.raises(KeyError, match="overwritten"):
        buffer.get(ids)


def test_columns_are_read_set_and_created(folder):
    buffer = make(ReplayBuffer, 3, 2, folder)
    with pytest.raises(RuntimeError):
        buffer["tag"]
    assert (len(buffer), buffer.empty, buffer.full) == (3, True, False)
    buffer.add(streams(8, 2))
    assert (len(buffer), buffer.empty, buffer.full) == (3, False, True)
    assert buffer["tag"][:, 1, 0].tolist() == [1006, 1007, 1005]
    assert isinstance(buffer.buffer["tag"], MemmapArray if folder else np.ndarray)
    buffer["tag"] += 1
    buffer["returns"] = np.ones((3, 2, 4), np.float16)
    buffer["actions"] = np.ones((3, 2), np.int8)
    batch = buffer.get_all_rows()
    assert tags(buffer)[:3] == [6, 7, 8]
    assert (batch["returns"].sum(), batch["actions"].dtype) == (24, np.int8)
    with pytest.raises(RuntimeError, match="returns"):
        buffer["returns"] = np.ones((2, 2, 4))
    with pytest.raises(TypeError):
        buffer[0]
    buffer.clear()
    buffer.add({key: value[:2].reshape(1, 2, *value.shape[1:]) for key, value in batch.items()})
    assert buffer["tag"][0, :, 0].tolist() == [6, 7]


def test_environment_views_read_and_write_their_parent(folder):
    buffer = make(EnvIndependentReplayBuffer, 4, 2, folder, buffer_cls=SequentialReplayBuffer)
    first, second = buffer.buffer
    buffer.add(streams(2, 2))
    second.add(rows([1002, 1003]))
    second["tag"][0] = 999
    first["rewards"] = np.full((4, 1, 1), 7)
    assert isinstance(second, SequentialReplayBuffer)
    assert (buffer.full, first.full, second.full) == ((False, True), False, True)
    assert buffer.is_memmap == (bool(folder),) * 2
    assert tags(buffer) == [0, 1, *tags(second)] == [0, 1, 999, 1001, 1002, 1003]
    assert buffer.get_all_rows()["rewards"].ravel().tolist()[:3] == [7, 7, 1000]
    assert set(first.sample(20)["tag"].ravel()) == {0, 1}
    with pytest.raises(TypeError, match="whole buffer"):
        first.clear()
    if folder:
        assert np.fromfile(folder / "env_1/tag.memmap", np.int64).tolist() == tags(second)


def test_episodes_are_listed_oldest_first_even_where_they_wrap(folder):
    buffer = make(EpisodeBuffer, 10, folder=folder, minimum=2)
    with pytest.warns(UserWarning, match="Skipped 2"):
        buffer.add(episodes(4, 4, 1, 11, 5))
    listed = [pickle.loads(pickle.dumps(episode["tag"])) for episode in buffer.buffer]
    assert [tag[:, 0].tolist() for tag in listed] == [[4, 5, 6, 7], [20, 21, 22, 23, 24]]
    assert isinstance(listed[0], MemmapArray if folder else np.ndarray)
    assert (len(buffer), buffer.n_episodes, buffer.full) == (9, 2, True)


def test_episode_buffer_needs_end_flags():
    with pytest.raises(KeyError, match="truncated"):
        EpisodeBuffer(4, 1).add({"terminated": np.ones((1, 1, 1))})


@pytest.mark.parametrize("source", CLASSES)
@pytest.mark.parametrize("target", CLASSES)
def test_adding_a_buffer_adds_its_live_rows(source, target):
    giver, taker = make(source, 4, 2), make(target, 8, 2)
    for start in (0, 2, 4):
        giver.add(streams(2, 2, start) | {"terminated": np.arange(4).reshape(2, 2, 1) > 1})
    taker.add(giver)
    assert tags(taker) == [2, 3, 4, 5, 1002, 1003, 1004, 1005]


def test_adding_a_buffer_keeps_its_breaks(tmp_path):
    two, joined, taker = make(ReplayBuffer, 2, 2), make(ReplayBuffer, 4), make(ReplayBuffer, 9)
    two.add(streams(2, 2))
    two.save(tmp_path)
    joined.restore(tmp_path)
    taker.add(joined)
    assert set(windows(taker.sample_sequences(50, 2))) == {(0, 1), (1000, 1001)}


@pytest.mark.parametrize(
    ("cls", "positional", "options", "shape"),
    [
        (ReplayBuffer, (False, True), {"n_samples": 2}, (2, 5, 1)),
        (SequentialReplayBuffer, (False, True), {"sequence_length": 3}, (1, 3, 5, 1)),
        (EnvIndependentReplayBuffer, (True, False, 2), {}, (2, 5, 1)),
        (EpisodeBuffer, (True, 2, False, 3), {}, (2, 3, 5, 1)),
    ],
)
def test_sample_tensors_keeps_each_class_s_argument_order(cls, positional, options, shape):
    buffer = make(cls, 8)
    buffer.add(episodes(6))
    batch = buffer.sample_tensors(5, *positional, dtype=torch.float64, **options)
    assert batch["tag"].shape == shape and shape[buffer.batch_axis] == 5
    assert batch["tag"].dtype == torch.float64
    assert torch.equal(batch["next_tag"], batch["tag"] + 1)
    assert ("next_actions" in batch) == (cls is SequentialReplayBuffer)


def test_tensors_share_memory_unless_cloned(folder):
    buffer = make(ReplayBuffer, 2, folder=folder)
    buffer.add(rows([1, 2]))
    buffer.to_tensor(clone=True)["tag"].zero_()
    assert tags(buffer) == [1, 2]
    get_tensor(buffer["tag"]).zero_()
    assert tags(buffer) == [0, 0]


@pytest.mark.parametrize("cls", RINGS)
def test_sampling_refuses_what_it_cannot_give(cls):
    buffer = make(cls, 4)
    with pytest.raises(ValueError):
        buffer.sample(1)
    buffer.add({"tag": np.ones((1, 1))})
    with pytest.raises(RuntimeError):
        buffer.sample(1, sample_next_obs=True)
    with pytest.raises(ValueError, match="batch_size"):
        buffer.sample(0)
    with pytest.raises(KeyError, match="is_first"):
        buffer.sample_sequences(1, 1)
    hiding = make(cls, 4)
    hiding.add(rows([1, 2]) | {"next_tag": np.ones((2, 1))})
    with pytest.raises(ValueError, match="next_tag"):
        hiding.sample(1, sample_next_obs=True)


def through_torch(buffer):
    torch.save(buffer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_torch])
def test_copies_are_independent(cls, duplicate, folder):
    buffer = make(cls, 10, folder=folder)
    buffer.add(episodes(5, 5))
    other = duplicate(buffer)
    buffer.add(episodes(5, start=10))
    assert other.is_memmap == buffer.is_memmap
    buffer.close()
    assert tags(other) == list(range(10))


def test_a_pickle_carries_only_filled_rows():
    buffer = make(ReplayBuffer, 1_000_000)
    buffer.add(episodes(5))
    assert len(pickle.dumps(buffer)) < 5000


class Scaled(ReplayBuffer):
    def __init__(self, scale, **options):
        super().__init__(**options)
        self.scale = scale

    def add(self, data):
        super().add(data | {"tag": data["tag"] * self.scale})


def test_a_subclass_saves_restores_and_pickles(tmp_path):
    buffer, other = Scaled(10, buffer_size=4), Scaled(10, buffer_size=8)
    buffer.add(rows([1, 2]))
    buffer.save(tmp_path)
    other.restore(tmp_path)
    other = pickle.loads(pickle.dumps(other))
    other.add(rows([3]))
    assert tags(other) == [10, 20, 30]
    assert type(load(tmp_path)) is ReplayBuffer


def test_assigning_to_the_dict_of_columns_reaches_the_buffer():
    buffer = ReplayBuffer(2)
    buffer.add({"x": np.zeros((2, 1, 1))})
    buffer.buffer["y"] = np.ones((2, 1, 1))
    assert buffer.sample(1)["y"].item() == 1


def test_next_observations_of_no_column_are_an_error():
    buffer = ReplayBuffer(2, obs_keys=["state"])
    buffer.add({"x": np.zeros((2, 1, 1))})
    with pytest.raises(KeyError, match=r"obs_keys=.*state.*columns are .*x"):
        buffer.sample(1, sample_next_obs=True)


def test_a_reversed_array_becomes_a_tensor():
    assert get_tensor(np.arange(3)[::-1]).tolist() == [2, 1, 0]


@pytest.mark.parametrize("caught", [KeyError, RuntimeError])
def test_a_missing_column_is_caught_as_sheeprl_or_the_first_release_raised_it(caught):
    ends = dict.fromkeys(("terminated", "truncated"), np.ones((2, 1, 1)))
    for buffer in ReplayBuffer(4), EnvIndependentReplayBuffer(4), EpisodeBuffer(4, 1):
        buffer.add(ends)
        with pytest.raises(caught, match="obs_keys"):
            buffer.sample(1, sample_next_obs=True)
    for each in buffer, EpisodeBuffer(4, 1):  # with columns, and without
        for key in ends:
            with pytest.raises(caught, match="ated"):
                each.add({key: ends[key]})
