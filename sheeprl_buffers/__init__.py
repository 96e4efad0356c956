"""Replay buffers on NumPy, with options that combine and incremental and exact snapshots.

>>> import numpy as np
>>> buffer = ReplayBuffer(100, n_envs=2, seed=0)
>>> buffer.add({"observations": np.zeros((10, 2, 4), np.float32)})
>>> buffer.sample(32, sample_next_obs=True)["next_observations"].shape
(1, 32, 4)
"""

from .buffer import Buffer
from .draws import WithoutReplacement
from .env_independent import EnvIndependentReplayBuffer
from .episode import EpisodeBuffer
from .errors import NewerFormatError, NotEnoughData, SnapshotError
from .loading import describe, load, verify
from .memmap import MemmapArray
from .options import Field
from .pending import PendingSave
from .priorities import Prioritized
from .replay import ReplayBuffer, SequentialReplayBuffer
from .tensors import get_tensor

__all__ = [
    "Buffer",
    "EnvIndependentReplayBuffer",
    "EpisodeBuffer",
    "Field",
    "MemmapArray",
    "NewerFormatError",
    "NotEnoughData",
    "PendingSave",
    "Prioritized",
    "ReplayBuffer",
    "SequentialReplayBuffer",
    "SnapshotError",
    "WithoutReplacement",
    "describe",
    "get_tensor",
    "load",
    "verify",
]
