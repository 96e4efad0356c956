"""The batched presets whose simulators run on a CPU, each on its real package."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch

import framework
from framework import ConfigError
from framework.cli import main
from framework.config.command import Command
from framework.envs.batched.simulator import Simulator
from framework.envs.suites.point_mass import PointMass
from tests.runs import TINY, differences, halfway, metrics, rows

slow = pytest.mark.slow
SHORT = ["algo.total_steps=150", "checkpoint.every=70", "checkpoint.keep_last=null"]


def simulator(*words, seed=0):
    config = Command(["exp=ppo", "env.num_envs=2", *words]).config().env
    return closing(Simulator(config, seed, torch.device("cpu"), render=False))


@pytest.mark.parametrize(
    ("algo", "preset"), [("ppo", "cartpole_batched"), ("ppo", "point_mass"), ("sac", "point_mass")]
)
def test_a_preset_resumes_exactly(algo, preset, capsys):
    words = [*TINY[algo], f"env={preset}", "env.num_envs=3", "env.max_episode_steps=9", *SHORT]
    whole = framework.train(words)
    assert differences(whole, framework.train([halfway(whole)])) == []
    assert "not exact" not in capsys.readouterr().err


def test_a_point_mass_falls_or_runs_out_of_time_and_starts_again_in_that_step():
    env = PointMass(2, max_episode_steps=20)
    env.reset(seed=0)
    actions = torch.tensor([[1.0, 1.0], [0.0, 0.0]])
    steps = [env.step(actions) for _ in range(20)]
    observation, _, _, truncated, info = next(step for step in steps if step[2][0])
    assert info["final_obs"][0, :2].norm() > env.EDGE and not truncated.any()
    assert observation[0, :2].abs().max() <= 1 and not observation[0, 2:].any()
    assert observation[1].equal(info["final_obs"][1])
    assert [bool(step[3][1]) for step in steps] == [False] * 19 + [True]
    assert not steps[-1][0][1].equal(steps[-1][4]["final_obs"][1])


def test_a_point_mass_never_reads_a_tensor_on_the_host():
    env = PointMass(3)
    env._device = torch.device("meta")  # whose tensors have no values to read
    env.reset(seed=0)
    *results, info = env.step(torch.zeros(3, 2, device="meta"))
    assert all(tensor.is_meta for tensor in (*results, *info.values()))


def test_a_point_mass_is_drawn_where_it_is_and_loads_the_state_of_another_device():
    env = PointMass(1)
    state = {"state": torch.tensor([[-0.75, 0.75, 0, 0]]), "steps": torch.zeros(1)}
    env.load_state_dict(state | {"generators": {"cuda": torch.zeros(16, dtype=torch.uint8)}})
    (frame,) = env.render()
    np.testing.assert_allclose(np.argwhere(frame[..., 0]).mean(0), [15.75, 47.25], atol=0.5)


@slow
def test_ppo_learns_the_point_mass():
    words = "exp=ppo env=point_mass env.num_envs=256 algo.rollout_steps=16 algo.update_epochs=4"
    words += " algo.per_rank_batch_size=1024 algo.lr=3e-3 algo.total_steps=120_000 logger=none"
    assert metrics(framework.train(words.split()))[-1]["eval/return"] > 44  # at rest, about 25


@slow
@pytest.mark.parametrize(
    ("preset", "suite", "limit"),
    [
        ("atari_batched", "ALE", "env.kwargs.max_num_frames_per_episode=400"),
        ("envpool_atari", "envpool", "env.max_episode_steps=100"),
    ],
)
def test_atari_stores_each_frame_once_and_logs_unclipped_scores(preset, suite, limit):
    clip = "env.wrappers=[{_target_:gymnasium.wrappers.vector.ClipReward,max_reward:1}]"
    words = [f"env={preset}", f"env.id={suite}/Asterix-v5", limit, clip, "env.num_envs=2"]
    storing = "algo.learning_starts=500", "algo.total_steps=500", "buffer.size=600"
    run = framework.train([*TINY["dreamer_v3"], *words, *storing, "env.screen_size=32"])
    stored = rows(run)
    assert stored["rgb"].shape[1:] == (32, 32, 1) and stored["rewards"].max() == 1
    assert stored["truncated"].sum() == 4 and stored["is_first"].sum() == 6
    assert max(line.get("episode/return", 0) for line in metrics(run)) >= 25  # 50 for each catch


@slow
@pytest.mark.parametrize(
    ("preset", "key"), [("atari_batched", "rgb"), ("envpool_atari", "rgb"), ("envpool", "state")]
)
def test_a_reset_takes_its_seed(preset, key):
    def play(seed):
        built.reset(seed)
        pushes = [np.full((2, built.spaces.actions.size), i % 6, np.float32) for i in range(20)]
        return np.stack([built.step(push).observation[key] for push in pushes])

    with simulator(f"env={preset}", seed=1) as built:
        first, again, other = map(play, (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert key == "state" or first.shape[2:] == (84, 84, 1)


@slow
def test_envpool_trains_resumes_and_evaluates_alike_each_time(capsys):
    words = ["env=envpool", "env.id=envpool/CartPole-v1", "env.capture_video=True"]
    run = framework.train([*TINY["ppo"], *words, *SHORT, "eval.episodes=4"])
    assert len(list(run.glob("videos/*.gif"))) == 1
    assert (
        differences(run, framework.train([*TINY["ppo"], *words, *SHORT, "eval.episodes=4"])) == []
    )
    framework.train([halfway(run)])
    assert capsys.readouterr().err.count("EnvPool has no state_dict") == 1
    assert main(["eval", str(run), "json=True", "episodes=4"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == metrics(run)[-1]["eval/return"]


@slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("env=envpool env.id=envpool/Pog-v5", "no task 'Pog-v5'. Did you mean 'Pong-v5'"),
        ("env=envpool env.kwargs.colour=red", "'env.kwargs' does not suit.*colour"),
        ("env=atari_batched env.max_episode_steps=9", "keeps its own time limit"),
    ],
)
def test_a_wrong_setting_is_named(words, message):
    with pytest.raises(ConfigError, match=message):
        simulator(*words.split())
