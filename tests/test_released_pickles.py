"""Pickles, `torch.save` files and HDF5 exports that the first release wrote."""

import json
import pickle
import shutil

import numpy as np
import pytest

import sheeprl_buffers
from sheeprl_buffers import EpisodeBuffer, Field, Prioritized, WithoutReplacement
from tests.released.pickled_buffers import CASES, answers
from tests.sheeprl_buffers.builders import ROOT

PICKLES = ROOT / "tests" / "released" / "pickles"
EXPECTED = json.loads((PICKLES / "expected.json").read_text())
TORCH_FILES = [n for n in CASES if n.endswith(("-ram", "-mapped", "-prioritized", "-device"))]


def unpickle(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def differences(found, expected):
    """The questions with another answer. Powers may round differently on another CPU."""
    assert list(found) == list(expected)
    return [
        question
        for question, value in expected.items()
        if np.shape(found[question]) != np.shape(value)
        or not np.allclose(found[question], value, rtol=1e-6, atol=0)
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_pickled_buffer_goes_on_as_it_did_in_the_release(name):
    with unpickle(name) as buffer, pickle.loads(pickle.dumps(buffer)) as pickled_again:
        assert type(buffer) is type(pickled_again) is CASES[name][0]
        assert not differences(answers(name, buffer), EXPECTED[name])
        assert not differences(answers(name, pickled_again), EXPECTED[name])


@pytest.mark.parametrize("name", TORCH_FILES)
def test_a_buffer_from_torch_save_goes_on_as_it_did_in_the_release(name):
    import torch

    with torch.load(PICKLES / f"{name}.pt", weights_only=False) as buffer:
        assert not differences(answers(name, buffer), EXPECTED[name])


def test_a_subclass_keeps_its_own_attributes():
    buffer = pickle.loads(pickle.dumps(unpickle("ring-subclass")))
    assert (buffer.limit, buffer._adds) == (5.0, 1)


def test_the_other_public_names_unpickle():
    shutil.copy(PICKLES / "array.memmap", ".")  # the pickle refers to it by this relative path
    array, *settings, error, cls, load, get_tensor, describe, verify = unpickle("others")
    assert array.tolist() == [[0, 1, 2], [3, 4, 5]] and not array.has_ownership
    assert settings == [Field((2,), "uint8"), Prioritized(0.5), WithoutReplacement()]
    assert type(error) is sheeprl_buffers.NotEnoughData
    for value in (cls, load, get_tensor, describe, verify):
        assert value is getattr(sheeprl_buffers, value.__name__)


@pytest.mark.parametrize("name", ["ring-prioritized", "episodes-meta"])
def test_an_hdf5_export_imports_as_it_did_in_the_release(name):
    cls, options = CASES[name]
    sizes = (24, 2) if cls is EpisodeBuffer else (12,)
    buffer = cls(*sizes, n_envs=2, obs_keys=["tag"], seed=7, **options)
    buffer.import_hdf5(PICKLES.parent / "exports" / f"{name}.h5")
    assert not differences(answers(name, buffer), EXPECTED[f"{name}.h5"])


def test_an_attribute_with_the_name_of_a_core_stays_the_users():
    buffer = pickle.loads(unpickle("own-state")[0])
    assert (buffer._core, buffer.get_all_rows()["observations"].tolist()) == ("mine", [7])


@pytest.mark.parametrize("which", [1, 2])
def test_a_pickled_dict_opens_and_says_that_the_release_left_its_rows_out(which):
    with pytest.warns(UserWarning, match="holds no rows"):
        buffer = pickle.loads(unpickle("own-state")[which])
        assert (buffer._core, buffer.buffer_size, buffer.n_stored) == ("mine", 4, 0)
    buffer.store(observations=8, terminated=[True], truncated=[False])
    assert pickle.loads(pickle.dumps(buffer)).sample(1)["observations"].item() == 8
