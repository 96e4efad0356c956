"""What environments return: beneath the user's wrappers, out of range, or in an unusual form."""

import sys
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import framework
from framework import ConfigError, FrameworkError, Spaces
from framework.config.command import Command
from framework.envs.stream import Stream
from tests.runs import COUNTING, metrics, rows, steps
from tests.toys import AWKWARD_SPACES, Counting, Saveable

HERE = "tests.framework.envs.test_env_results"
ACTION = np.float32([0])


class Unusual(Counting):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.weight = kind, torch.ones(1, requires_grad=True)

    def reset(self, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        return self.show(observation), self.tell()

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        rewards = {"vector": np.float32([reward, 10]), "gradient": self.weight.sum() * reward}
        reward = rewards.get(self.kind, reward)
        return self.show(observation), reward, terminated, truncated, self.tell()

    def show(self, observation):
        return torch.tensor(observation) * self.weight if self.kind == "gradient" else observation

    def tell(self):
        lives = {"life_lost": self.t == 1, "lives": 3 - (self.t >= 1)}
        return {"none": None, "list": [self.t], "lives": lives}.get(self.kind, {})


class OldStep(Counting):
    def step(self, action):
        observation, reward, _, ended, info = super().step(action)
        return observation, reward, ended, info


class OldGym(OldStep):
    def reset(self):
        return super().reset()[0]


class Adapter(gym.Wrapper):
    def reset(self, seed=None, options=None):
        result = self.env.reset()
        return result if isinstance(result, tuple) else (result, {})

    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, reward, done, False, info


class Summed(gym.RewardWrapper):
    def reward(self, reward):
        return reward.sum()


class InfoFromList(gym.Wrapper):
    def step(self, action):
        *rest, (depth,) = self.env.step(action)
        return *rest, {"depth": depth}


class OneReward(Counting):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.float32([reward]), *rest


class OneObjective(OneReward):
    reward_space = spaces.Box(0, 9, (1,))


class AsFloat(gym.RewardWrapper):
    reward = float


class Forwarding:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


@pytest.fixture
def train(monkeypatch):
    def train(entry_point, *overrides, wrappers=()):
        spec = gym.envs.registration.EnvSpec("Mine-v0", entry_point)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        targets = [name if "." in name else f"{HERE}.{name}" for name in wrappers]
        listed = ",".join(f"{{_target_:{target}}}" for target in targets)
        words = "env.id=Mine-v0", "algo.total_steps=5", "eval.episodes=1", "run_dir=run"
        return framework.train([*COUNTING, *words, f"env.wrappers=[{listed}]", *overrides])

    return train


def returns(run):
    return [metrics(run)[-1][key] for key in ("episode/return", "eval/return")]


def env_config(*overrides):
    return Command([*COUNTING, *overrides]).config().env


def preprocess(space, value):
    return Spaces(space, spaces.Discrete(2), env_config()).preprocess(value)["state"]


def test_a_vector_reward_counts_as_its_wrapper_scalarizes_it(train):
    run = train(Unusual, "+env.kwargs.kind=vector", wrappers=["Summed"])
    assert rows(run)["rewards"][:, 0].tolist() == [0, 11, 12, 13, 14, 15]
    assert returns(run) == [65, 65]


@pytest.mark.parametrize(("env", "wrapper"), [(OneObjective, "Summed"), (OneReward, "AsFloat")])
def test_an_array_of_one_reward_is_a_vector_only_if_declared(train, env, wrapper):
    assert returns(train(env, wrappers=[wrapper])) == [15, 15]


def test_a_wrapper_need_not_be_one_of_gymnasiums_class(train):
    train(Counting, "algo.total_steps=3", wrappers=["Forwarding"])
    run = train(Counting, "checkpoint.resume_from=auto", wrappers=["Forwarding"])
    assert returns(run) == [15, 15]


def test_an_entry_point_is_found_in_the_current_folder(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (tmp_path / "only_here.py").write_text("from tests.toys import Counting")
    assert returns(train("only_here:Counting")) == [15, 15]


def test_a_vector_reward_that_no_wrapper_scalarizes_is_refused(train):
    with pytest.raises(FrameworkError, match="reward is not one number"):
        train(Unusual, "+env.kwargs.kind=vector", "env.action_repeat=2")


@pytest.mark.parametrize("env", [OldStep, OldGym])
@pytest.mark.parametrize(
    ("limit", "end", "score"), [(9, "terminated", 15), (3, "truncated", 6)], ids=["own", "limit"]
)
def test_an_old_gym_environment_trains_under_its_adapter(train, env, limit, end, score):
    run = train(env, f"env.max_episode_steps={limit}", wrappers=["Adapter"])
    stored = rows(run)
    assert np.flatnonzero(stored[end]).tolist() == [min(limit, 5)]
    assert (stored["terminated"] | stored["truncated"]).sum() == 1
    assert returns(run) == [score, score]


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [(OldGym, []), (OldStep, []), (OldStep, ["gymnasium.wrappers.FlattenObservation"])],
)
def test_an_old_gym_environment_is_told_to_get_an_adapter(train, env, wrappers):
    with pytest.raises(FrameworkError, match=r"must return .* needs its adapter"):
        train(env, wrappers=wrappers)


@pytest.mark.parametrize(
    ("kind", "wrappers"),
    [
        ("none", []),
        ("none", ["gymnasium.wrappers.RecordEpisodeStatistics"]),
        ("list", []),
        ("list", ["gymnasium.wrappers.RecordEpisodeStatistics"]),
        ("gradient", []),
    ],
)
def test_an_info_that_is_no_dict_and_tensors_with_gradients_are_taken(train, kind, wrappers):
    run = train(Unusual, f"+env.kwargs.kind={kind}", wrappers=wrappers)
    assert rows(run)["state"][:, 0].tolist() == [10, 11, 12, 13, 14, 15]
    assert returns(run) == [15, 15]


def test_a_wrapper_still_gets_an_info_that_is_a_list(train):
    overrides = "+env.kwargs.kind=list", "env.info_keys=[depth]"
    assert metrics(train(Unusual, *overrides, wrappers=["InfoFromList"]))[-1]["info/depth"] == 5


def test_an_environments_own_life_lost_ends_no_episode(train):
    assert not rows(train(Unusual, "+env.kwargs.kind=lives"))["terminated"].any()


@pytest.mark.parametrize("repeat", [1, 2])
def test_a_lost_life_ends_an_episode_also_within_a_repeated_action(train, repeat):
    overrides = "+env.kwargs.kind=lives", f"env.action_repeat={repeat}", "algo.total_steps=3"
    run = train(Unusual, *overrides, wrappers=["framework.envs.suites.atari.ReportLostLives"])
    assert np.flatnonzero(rows(run)["terminated"]).tolist() == [1]


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_one_object_cannot_serve_two_streams(train, wrap):
    env = Counting()
    with pytest.raises(ConfigError, match="Mine-v0 returned an environment that is already in use"):
        train(lambda: wrap(env), "env.num_envs=2")
    assert returns(train(lambda: wrap(env))) == [15, 15]  # one use after another is fine


def test_one_object_cannot_be_evaluated_while_it_trains(train, tmp_path):
    env = Saveable()
    with pytest.raises(ConfigError, match="already in use"):
        train(lambda: env, "eval.every=2")
    assert steps(tmp_path / "run") == [2]


def test_layers_keep_the_depths_under_which_released_checkpoints_hold_their_state():
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.NormalizeReward}]"
    config = env_config("env.id=tests.toys:Saveable-v0", "env.max_episode_steps=4", wrappers)
    released = {
        "0:Saveable": {"episode": 0, "t": 2},
        "1:OrderEnforcing": {"_has_reset": True},
        "2:CheckResults": None,
        "3:Score": {"episode_score": 100.0},
        "4:TimeLimit": {"_elapsed_steps": 3},
        "5:NormalizeReward": {"return_rms.count": 50.0},
    }
    now = {"layers": released, "generator": np.random.PCG64(0).state}
    state = {"method": "state_dict", "now": now, "ended": False, "length": 2, "digest": 0}
    with closing(Stream(config, 0, 100)) as stream:
        assert stream.load_state_dict(state | {"start": None, "actions": ACTION[:0]}).exact
        step = stream.step(ACTION)
        assert (step.truncated, step.metrics["episode/return"]) == (True, 103)
        assert stream.env.get_wrapper_attr("return_rms").count == 51


PAIR = spaces.MultiDiscrete([3, 3])


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (PAIR, [3, 1]),
        (PAIR, [0.5, 1]),
        (PAIR, [np.nan, 1]),
        (spaces.MultiDiscrete([3, 3], start=[-1, 5]), [2, 5]),
        (spaces.MultiDiscrete([3, 3], start=[-1, 5]), [0, 4]),
        (spaces.Discrete(3, start=2), 1),
        (spaces.Discrete(3), 1.5),
        (spaces.Discrete(3), np.array([0, 1])),
        (spaces.Discrete(3), 3),
        (spaces.MultiBinary(2), [2, 0]),
        (spaces.MultiBinary(2), [1, -1]),
        (spaces.Tuple([spaces.MultiBinary(2)]), ([1],)),
        (spaces.Box(0, 1, ()), [0, 1]),
        (spaces.Tuple([PAIR]), (np.array([1]),)),
        (spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2,))]), ([0, 0], [1])),
        (spaces.Tuple([spaces.Dict(a=PAIR)]), ({"a": np.array([3, 1])},)),
        (spaces.OneOf([PAIR, spaces.Discrete(2)]), (0, np.array([3, 1]))),
        (spaces.OneOf([PAIR, spaces.Discrete(2)]), (-1, 1)),
    ],
)
def test_an_observation_outside_its_choices_is_refused(space, value):
    with pytest.raises(FrameworkError, match="'state' does not fit its space"):
        preprocess(space, value)


@pytest.mark.parametrize("name", AWKWARD_SPACES)
def test_members_are_flattened_as_gymnasium_does_it(name):
    space = spaces.Tuple([AWKWARD_SPACES[name], spaces.OneOf([PAIR, spaces.Discrete(2)])], seed=0)
    ours = Spaces(space, spaces.Discrete(2), env_config()).preprocess
    for value in (space.sample() for _ in range(20)):
        expected = np.float32(spaces.flatten(space, value))
        np.testing.assert_array_equal(ours(value)["state"], expected, strict=True)


def test_whole_floats_narrow_types_and_nested_tensors_are_read():
    assert preprocess(PAIR, [2.0, 0.0]).tolist() == [0, 0, 1, 1, 0, 0]
    narrow = spaces.MultiDiscrete([100] * 3, np.int8)
    assert np.flatnonzero(preprocess(narrow, np.int8([1, 2, 3]))).tolist() == [1, 102, 203]
    one = torch.ones((), requires_grad=True)
    nested = spaces.Tuple([spaces.Box(0, 2, (2,)), spaces.Discrete(2)])
    assert preprocess(nested, ([one, 2 * one], one.bfloat16())).tolist() == [1, 2, 0, 1]
