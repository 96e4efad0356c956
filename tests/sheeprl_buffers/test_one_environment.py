"""The first step of a single environment fixes the columns, with or without that axis."""

import gymnasium as gym
import numpy as np
import pytest

from sheeprl_buffers import EpisodeBuffer, Field, Prioritized, ReplayBuffer
from tests.sheeprl_buffers.builders import CLASSES, make


def shapes(buffer):
    return {key: column.shape[1:] for key, column in buffer.get_all_rows().items()}


def collect(cls, env_id, n_envs, n_streams):
    envs = gym.make_vec(env_id, n_envs, "sync")
    buffer, (obs, _) = make(cls, 9, n_streams), envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(2):
        action = envs.action_space.sample()
        next_obs, reward, *ends, _ = envs.step(action)
        buffer.add_transition(obs, action, reward, next_obs, *ends, _envs=range(n_envs))
        obs = next_obs
    return buffer


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("n_streams", [1, 2])
def test_a_vector_of_one_environment_gives_the_columns_of_a_vector_of_two(cls, env_id, n_streams):
    one = collect(cls, env_id, 1, n_streams)
    assert (shapes(one), one.n_stored) == (shapes(collect(cls, env_id, 2, 2)), 3)


def test_meta_fields_and_priorities_need_no_axis():
    buffer = make(EpisodeBuffer, 9, meta_fields={"goal": Field()}, sampler=Prioritized())
    obs = {"tag": np.zeros((1, 3)), "rgb": np.zeros((1, 1, 5, 5))}
    buffer.add_transition(obs, [0], [1], obs, [True], [False], _priorities=2, goal=7)
    assert [shapes(buffer)[key] for key in ("tag", "rgb", "actions")] == [(3,), (1, 5, 5), ()]


@pytest.mark.parametrize("reward", [0.5, [0.5]])
def test_an_observation_keeps_its_own_axis_of_one(reward):
    buffer, image = make(ReplayBuffer, 9), np.zeros((1, 5, 5))
    buffer.add_transition(image, [0.0], reward, image, False, False)
    assert (shapes(buffer)["tag"], shapes(buffer)["actions"]) == ((1, 5, 5), (1,))


@pytest.mark.parametrize(
    ("n_envs", "given", "stored"),
    [
        (1, [(1, 3), (1,)], [(3,), ()]),
        (1, [(1, 3), (1, 1)], [(3,), (1,)]),
        (1, [(1, 3), ()], [(1, 3), ()]),
        (1, [(3,), (1,)], [(3,), (1,)]),
        (1, [(1,), (1,)], [(1,), (1,)]),
        (1, [(1, 5, 5), (1,)], [(1, 5, 5), (1,)]),
        (1, [(1, 5, 5), (1, 1)], [(5, 5), (1,)]),
        (1, [(1, 5, 5, 3), (1,)], [(5, 5, 3), ()]),
        (4, [(1, 3)], [(3,)]),
        (4, [(3,), ()], [(3,), ()]),
    ],
)
def test_store_tells_the_environments_axis_from_a_rows(n_envs, given, stored):
    buffer = ReplayBuffer(9, n_envs)
    for _ in range(2):
        buffer.store([0], **{f"x{i}": np.zeros(shape) for i, shape in enumerate(given)})
    assert (list(shapes(buffer).values()), buffer.n_stored) == (stored, 2)
