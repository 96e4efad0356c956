"""The environment suites, all but one of which are optional extras."""

import importlib
import re
from typing import NamedTuple

import gymnasium as gym

from framework.envs.suites.opengl import choose_backend
from framework.errors import check_extra


class Suite(NamedTuple):
    pattern: str  # how its ids begin or, if Gymnasium registers them, their entry points
    needs: tuple[str, ...]  # the modules that its extra installs
    registers: str | None = None  # the module whose import registers its ids


SUITES = {
    "atari": Suite(r"ALE/|\w+NoFrameskip-v[04]$", ("ale_py", "cv2"), "ale_py"),
    "box2d": Suite(r"gymnasium\.envs\.box2d", ("Box2D", "pygame")),
    "crafter": Suite(r"Crafter(No)?Reward-", ("crafter",), f"{__name__}.crafter"),
    "dmc": Suite(r"dmc/", ("dm_control",), f"{__name__}.dmc"),
    "minigrid": Suite(r"MiniGrid-|BabyAI-", ("minigrid",), "minigrid"),
    "mujoco": Suite(r"gymnasium\.envs\.mujoco", ("mujoco", "imageio")),
    "small": Suite(r"small/", (), f"{__name__}.small"),
}


def load_suite(name: str) -> None:
    """Get the suite of the environment `name` ready, if it belongs to one."""
    entry_point = str(gym.registry[name].entry_point) if name in gym.registry else ""
    for extra, suite in SUITES.items():
        if not (re.match(suite.pattern, name) or re.match(suite.pattern, entry_point)):
            continue
        check_extra(extra, name, *suite.needs)
        if extra == "dmc":
            choose_backend(required=False)  # dm_control takes it on import
        if suite.registers:
            importlib.import_module(suite.registers)
