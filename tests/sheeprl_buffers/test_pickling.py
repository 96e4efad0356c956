"""The versioned state. `tests/test_released_pickles.py` has the first release's pickles."""

import copy
import io
import pickle

import pytest

from sheeprl_buffers import (
    EnvIndependentReplayBuffer,
    EpisodeBuffer,
    Field,
    NewerFormatError,
    Prioritized,
    ReplayBuffer,
    WithoutReplacement,
    load,
)
from tests.sheeprl_buffers.builders import FIELDS, episodes, make, tags


class Logged(ReplayBuffer):
    """A user's subclass with an attribute that cannot be pickled."""

    def __getstate__(self):
        return super().__getstate__() | {"_writer": None}


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (ReplayBuffer, {"sampler": Prioritized(), "fields": FIELDS, "eviction": "random"}),
        (EpisodeBuffer, {"sampler": WithoutReplacement(), "meta_fields": {"goal": Field()}}),
    ],
)
def test_a_pickle_names_nothing_of_the_library_but_the_buffers_class(cls, options):
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(make(cls, 8, **options)))).load()
    assert {name for module, name in named if "sheeprl_buffers" in module} == {cls.__name__}


def test_a_later_version_is_refused():
    state = make(ReplayBuffer, 8).__getstate__()
    state["_buffer_core"]["version"] += 1
    with pytest.raises(NewerFormatError, match=r"version 3.*up to 2"):
        ReplayBuffer.__new__(ReplayBuffer).__setstate__(state)


def test_a_subclass_can_edit_its_state():
    buffer = make(Logged, 8)
    buffer._writer = lambda: None
    buffer.add(episodes(2))
    other = copy.copy(buffer)
    other.add(episodes(1, start=2))
    assert (tags(buffer), tags(other), other._writer) == ([0, 1], [0, 1, 2], None)


def test_one_environments_view_cannot_begin_a_save():
    with pytest.raises(TypeError, match="whole buffer"):
        make(EnvIndependentReplayBuffer, 8, 2).buffer[0].begin_save("snapshot")


class WithItsDict(ReplayBuffer):
    """Pickles in the way that Python's manual shows."""

    def __getstate__(self):
        return dict(self.__dict__)

    def __setstate__(self, state):
        self.__dict__.update(state)


@pytest.mark.parametrize("memmap", [False, True])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_a_subclass_that_pickles_its_dict_keeps_its_rows_and_priorities(tmp_path, memmap, clone):
    buffer = WithItsDict(8, memmap=memmap, memmap_dir=tmp_path, sampler=Prioritized(), seed=0)
    for value in range(1, 9):
        buffer.store(observations=value)
    buffer.update_priorities([5], [1e12])
    other = clone(buffer)
    assert set(other.sample(20)["observations"].ravel()) == {6}
    other.store(observations=9)
    assert buffer.get_all_rows()["observations"].tolist() == list(range(1, 9))


def test_a_snapshot_with_a_users_own_sampler_settings_loads(tmp_path):
    class Mine(Prioritized):
        pass

    buffer = ReplayBuffer(8, sampler=Mine(alpha=0.3))
    buffer.store(observations=1)
    buffer.save(tmp_path / "saved")
    assert load(tmp_path / "saved").sampler == Prioritized(alpha=0.3)
