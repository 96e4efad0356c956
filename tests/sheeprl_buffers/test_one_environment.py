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
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("n_streams", [1, 2])
def test_a_vector_of_one_environment_gives_the_columns_of_a_vector_of_two(cls, env_id, n_streams):
    one = collect(cls, env_id, 1, n_streams)
    assert (shapes(one), one.n_stored) == (shapes(collect(cls, env_id, 2, 2)), 3)


def test_meta_fields_and_priorities_need_no_axis():
    buffer = make(EpisodeBuffer, 9, meta_fields={"goal": Field()}, sampler=Prioritized())
    obs = {"tag": np.zeros((1, 3)), "rgb": np.zeros((1, 1, 5, 5))}
    buffer.add_transition(obs, [0], [1], obs, [True], [False], _priorities=2, goal=7)
    assert [shapes(buffer)[key] for key in ("tag", "rgb", "actions")] == [(3,), (1, 5, 5), ()]


@pytest.mark.parametrize(
    ("obs", "action", "outcome", "stored"),
    [
        ((1, 3), (1, 2), (), [(3,), (2,)]),
        ((1, 3), (), (), [(3,), ()]),
        ((1, 3), (1,), (), [(3,), (1,)]),
        ((1, 3), (2,), (1,), [(3,), (2,)]),
        ((1, 5, 5, 3), (1,), (1,), [(5, 5, 3), ()]),
        ((1, 5, 5), (1,), (), [(1, 5, 5), (1,)]),
        ((1, 5, 5), (1,), (1,), [(1, 5, 5), (1,)]),
        ((1,), (1,), (1,), [(1,), (1,)]),
        ((3,), (1, 2), (), [(3,), (1, 2)]),
    ],
)
def test_add_transition_drops_only_what_is_plainly_the_axis(obs, action, outcome, stored):
    buffer, seen, zero = make(ReplayBuffer, 9), np.zeros(obs), np.zeros(outcome)
    for _ in range(2):
        buffer.add_transition(seen, np.zeros(action), zero, seen, zero, zero)
    assert ([shapes(buffer)[key] for key in ("tag", "actions")], buffer.n_stored) == (stored, 3)


@pytest.mark.parametrize(("given", "declared"), [((1, 3), (1, 3)), ((1, 5, 5), (5, 5))])
def test_fields_settle_the_doubt(given, declared):
    fields = dict.fromkeys(["actions", "rewards", "is_first", "terminated", "truncated"], Field())
    buffer = make(ReplayBuffer, 9, fields=fields | {"tag": Field(shape=declared)})
    buffer.add_transition(np.zeros(given), 0, 0, np.ones(given), False, False)
    assert shapes(buffer)["tag"] == declared


def test_store_takes_a_first_step_as_rows():
    buffer = ReplayBuffer(9)
    buffer.store(x=np.zeros((1, 3)), r=np.zeros(1))
    assert shapes(buffer) == {"x": (1, 3), "r": (1,)}
