"""What a user's subclass overrides or adds must work as it did in the first release."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

from sheeprl_buffers import EnvIndependentReplayBuffer, EpisodeBuffer, Field, ReplayBuffer, load

ROWS = {
    "x": np.arange(6),
    "actions": np.zeros(6),
    "rewards": np.zeros(6),
    "is_first": np.eye(6)[0],
    "terminated": np.zeros(6),
    "truncated": np.eye(6)[5],
}
CLONES = [lambda buffer: buffer, copy.copy, lambda buffer: pickle.loads(pickle.dumps(buffer))]


def filled(buffer):
    buffer.add({key: values.astype("float32").reshape(6, 1, 1) for key, values in ROWS.items()})
    return buffer


class SeesX(ReplayBuffer):
    @property
    def obs_keys(self):
        return ["x"]


class SeesXWithItsDict(SeesX):
    def __getstate__(self):
        return dict(self.__dict__)

    def __setstate__(self, state):
        self.__dict__.update(state)


class Annealed(EpisodeBuffer):
    is_late = False

    @EpisodeBuffer.prioritize_ends.getter
    def prioritize_ends(self):
        return self.is_late or super().prioritize_ends


class WithOwnNames(EpisodeBuffer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._core = self._attach = self._attributes = self._views = "mine"


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("cls", [SeesX, SeesXWithItsDict])
def test_overridden_obs_keys_reach_every_sampler(cls, clone):
    fields = dict.fromkeys(ROWS, Field((1,)))
    buffer = clone(filled(cls(8, frame_stack=2, fields=fields, seed=0)))
    assert buffer.sample_transitions(3)["next_x"].shape == (3, 2, 1)
    assert buffer.sample_sequences(3, 2)["x"].shape == (2, 3, 2, 1)
    buffer.save("snapshot")
    assert load("snapshot").obs_keys == ("x",)


def test_they_reach_add_transition_and_a_view():
    buffer = SeesX(8)
    buffer.add_transition([1.0], [0], 0.0, [2.0], False, False)
    assert buffer.get_all_rows()["x"].ravel().tolist() == [1, 2]
    whole = filled(EnvIndependentReplayBuffer(8, buffer_cls=SeesX))
    assert "next_x" in whole.buffer[0].sample_transitions(1)


def test_a_dataset_keeps_them_and_does_not_keep_the_buffer_alive():
    buffer = filled(SeesX(8, frame_stack=2))
    dataset, alive = buffer.dataset(by="timestep"), weakref.ref(buffer)
    gc.disable()
    try:
        del buffer
        assert alive() is None
    finally:
        gc.enable()
    assert dataset[3]["x"].tolist() == [[2], [3]]


@pytest.mark.parametrize("is_late", [False, True])
def test_an_overridden_prioritize_ends_is_read_at_each_draw(is_late):
    mine = filled(Annealed(8, 1, seed=0))
    plain = filled(EpisodeBuffer(8, 1, prioritize_ends=is_late, seed=0))
    mine.is_late = is_late
    for draw in (lambda b: b.sample(50, sequence_length=3), lambda b: b.sample_sequences(50, 3)):
        assert np.array_equal(draw(mine)["x"], draw(plain)["x"])


@pytest.mark.parametrize("clone", CLONES)
def test_a_subclass_may_use_likely_private_names(clone):
    buffer = clone(filled(WithOwnNames(8, 1)))
    assert (buffer._core, len(buffer.buffer[0]["x"])) == ("mine", 6)
