"""Modules that stand in for ManiSkill, Isaac Lab and mjlab, with the habits of each.

All three count as `tests.simulators.Many` does, and reuse their tensors.
"""

import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from framework.state import randomness
from tests.simulators import OBSERVATIONS, Many

UNBOUNDED = gym.spaces.Box(-np.inf, np.inf, (2,))
FRAME = np.zeros((8, 6, 3), np.uint8)


class Counting:
    """A batch of members whose pushes change nothing."""

    built: ClassVar = []
    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def start(self, num_envs, mode, render_mode):
        self.num_envs, self.many, self.render_mode = num_envs, Many(num_envs, mode), render_mode
        self.is_closed, self.largest_push = False, 0
        self.built.append(self)

    def count(self, actions):
        self.largest_push = max(self.largest_push, actions.abs().max())
        return self.many.step(torch.zeros(self.num_envs))

    def render(self):
        return FRAME if self.render_mode else None

    def close(self):
        self.is_closed = True


class ManiSkillTask(Counting, gym.Env):
    """It never resets a member by itself, and a success terminates."""

    observation_space = single_observation_space = OBSERVATIONS
    action_space = single_action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, obs_mode, render_mode=None, **backends):
        self.start(num_envs, "disabled", render_mode)
        self.backends = backends


class ManiSkillVectorEnv:
    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # in any mode

    def __init__(self, env, auto_reset=True, ignore_terminations=False):
        self.task, self.resets, self.plays_on = env.unwrapped, auto_reset, ignore_terminations
        self.single_observation_space = self.task.single_observation_space
        self.single_action_space = self.task.single_action_space
        self.reset, self.close = self.task.many.reset, self.task.close

    def step(self, actions):
        state, rewards, success, truncated, _ = self.task.count(actions)
        terminated, info = success & (not self.plays_on), {"success": success}
        truncated = truncated | (state[:, 2] == 9)
        if (ended := terminated | truncated).any() and self.resets:
            final = {"final_observation": state.clone(), "final_info": info}
            info = final | {"_final_observation": ended, "success": torch.zeros_like(success)}
            self.task.many.restart(ended)
        return state, rewards, terminated, truncated, info

    def render(self):
        return torch.from_numpy(np.stack([self.task.render()] * self.task.num_envs))


@dataclass
class Cfg:
    scene: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(num_envs=4096))
    rewards: dict = field(default_factory=lambda: {"alive": SimpleNamespace(weight=1.0)})
    seed: int | None = None
    auto_reset: bool = True
    compute_final_obs: bool = False


class Managed(Counting):
    """What Isaac Lab and mjlab share: observation groups, and seeds for the whole process."""

    def start(self, cfg, mode, render_mode):
        super().start(cfg.scene.num_envs, mode, render_mode)
        self.cfg, self.extras = cfg, {}
        self.seed(cfg.seed)

    def seed(self, seed):
        if seed is not None:
            randomness.seed(seed)

    def groups(self, state):
        return {self.group: state, "critic": torch.rand(self.num_envs, 5)}

    def reset(self, *, seed=None, options=None):
        self.seed(seed)
        return self.groups(self.many.reset()[0]), self.extras


class IsaacTask(Managed, gym.Env):
    group, action_space, single_action_space = "policy", UNBOUNDED, UNBOUNDED
    observation_space = single_observation_space = gym.spaces.Dict(
        policy=OBSERVATIONS, critic=gym.spaces.Box(0, 1, (5,))
    )

    def __init__(self, cfg, render_mode=None, env_cfg_entry_point=None):
        if not all(other.is_closed for other in self.built):
            raise RuntimeError("Simulation context already exists")
        self.start(cfg, "same_step", render_mode)

    def step(self, actions):
        state, rewards, terminated, truncated, info = self.count(actions)
        if self.cfg.compute_final_obs and (terminated | truncated).any():
            self.extras["final_obs"] = self.groups(info["final_obs"].clone())  # and there it stays
        return self.groups(state), rewards, terminated, truncated, self.extras


def launch_isaac(headless, device, enable_cameras):
    utils = sys.modules["isaaclab_tasks.utils"]
    assert headless and not hasattr(utils, "parse_env_cfg")
    utils.parse_env_cfg = lambda task, device, num_envs: Cfg(SimpleNamespace(num_envs=num_envs))
    name, kwargs = "Isaac-Cartpole-v0", {"env_cfg_entry_point": Cfg}
    gym.registry[name] = EnvSpec(name, IsaacTask, kwargs=kwargs, disable_env_checker=True)


def mjlab_box(size):
    return SimpleNamespace(shape=(size,), dtype="float32", low=-np.inf, high=np.inf)


class MjlabTask(Managed):
    group, single_action_space = "actor", mjlab_box(2)
    single_observation_space = SimpleNamespace(spaces={group: mjlab_box(3), "critic": mjlab_box(5)})

    def __init__(self, cfg, device, render_mode=None):
        self.start(cfg, "same_step" if cfg.auto_reset else "disabled", render_mode)
        self.device = device

    def reset(self, *, seed=None, env_ids=None, options=None):
        if env_ids is None:
            return super().reset(seed=seed)
        self.many.restart(torch.isin(self.many.members, env_ids))
        return self.groups(self.many.state), self.extras

    def step(self, actions):
        state, *results, _ = self.count(actions)
        return self.groups(state), *results, self.extras


_PICK_CUBE = EnvSpec("PickCube-v1", ManiSkillTask, disable_env_checker=True)
_MODULES = {
    "mani_skill": {},
    "mani_skill.utils.registration": {"REGISTERED_ENVS": {_PICK_CUBE.id: None}},
    "mani_skill.vector.wrappers.gymnasium": {"ManiSkillVectorEnv": ManiSkillVectorEnv},
    "isaaclab": {},
    "isaaclab.app": {"AppLauncher": launch_isaac},
    "isaaclab_tasks": {},
    "isaaclab_tasks.utils": {},  # until the app runs
    "mjlab": {},
    "mjlab.envs": {"ManagerBasedRlEnv": MjlabTask},
    "mjlab.tasks.registry": {
        "list_tasks": lambda: ["Mjlab-Velocity-Flat-Unitree-Go1"],
        "load_env_cfg": lambda task: Cfg(),
    },
}


def install(monkeypatch):
    """Until the test ends. The adapters are imported anew, so Isaac Lab's app is not running."""
    monkeypatch.setattr(Counting, "built", [])
    monkeypatch.setitem(gym.registry, _PICK_CUBE.id, _PICK_CUBE)
    monkeypatch.setitem(gym.registry, "Isaac-Cartpole-v0", EnvSpec("Isaac-Cartpole-v0"))
    for name, contents in _MODULES.items():
        monkeypatch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)))
        vars(sys.modules[name]).update(contents)
    for suite in ("maniskill", "isaaclab", "mjlab"):
        sys.modules.pop(f"framework.envs.suites.{suite}", None)
