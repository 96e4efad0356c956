"""A sampler that is added as `sampling.Sampler` describes serves every class, and is saved."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from sheeprl_buffers import load
from sheeprl_buffers.sampling import Sampler, registry, rejection
from tests.sheeprl_buffers.builders import CLASSES, episodes, make


@dataclass(frozen=True)
class InOrder:
    step: int = 1


class InOrderSampler(Sampler):
    served = 0

    def draw(self, index, rng, request, filters):
        ids = rejection.passing(index.live_ids(), filters)
        places = self.served + np.arange(request.count)
        self.served += request.count
        return ids[places * self.settings.step % len(ids)]

    def state(self, index):
        return {"served": self.served}

    def load_state(self, index, state):
        self.served = state.get("served", 0)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_listed_sampler_draws_and_resumes(cls, monkeypatch):
    monkeypatch.setitem(registry.SAMPLERS, InOrder, InOrderSampler)
    buffer = make(cls, 16, sampler=InOrder(step=2))
    buffer.add(episodes(9))
    assert buffer.sample(2)["tag"].ravel().tolist() == [0, 2]
    buffer.save("snapshot")
    for each in (load("snapshot"), pickle.loads(pickle.dumps(buffer)), buffer):
        assert each.sampler == InOrder(step=2)
        assert each.sample_transitions(3)["tag"].ravel().tolist() == [4, 6, 0]
