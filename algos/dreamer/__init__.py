"""The Dreamers and Plan2Explore, which learn a world model and learn to act inside it.

Start at `Dreamer.learn` in `agent.py`. This folder may import `nets` and `framework`.
"""

from .agent import Dreamer
from .plan2explore import Plan2Explore, Plan2ExploreV1, Plan2ExploreV2, Plan2ExploreV3
from .v1 import DreamerV1
from .v2 import DreamerV2
from .v3 import DreamerV3

__all__ = [
    "Dreamer",
    "DreamerV1",
    "DreamerV2",
    "DreamerV3",
    "Plan2Explore",
    "Plan2ExploreV1",
    "Plan2ExploreV2",
    "Plan2ExploreV3",
]
