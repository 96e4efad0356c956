"""Subclasses whose pickles are in `pickles/own-state.pickle`, which names this module.

The first release ran `write`. It left out the rows of a class that pickles its `__dict__`.
"""

import pickle

from sheeprl_buffers import EpisodeBuffer, Prioritized, ReplayBuffer


class WithItsDict(ReplayBuffer):
    def __getstate__(self):
        return dict(self.__dict__)

    def __setstate__(self, state):
        self.__dict__.update(state)


class EpisodesWithTheirDict(EpisodeBuffer):
    def __getstate__(self):
        return dict(self.__dict__)


def write(path):
    buffers = [ReplayBuffer(4), WithItsDict(4, sampler=Prioritized()), EpisodesWithTheirDict(4, 1)]
    for buffer in buffers:
        buffer._core = "mine"
        buffer.store(observations=7, terminated=[True], truncated=[False])
    path.write_bytes(pickle.dumps([pickle.dumps(buffer) for buffer in buffers]))
