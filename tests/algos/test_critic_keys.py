"""Observations that only a critic sees: `env.critic_keys`."""

import runpy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import framework
from framework import ConfigError
from framework.checkpoint.checkpoint_folder import find_checkpoint
from framework.cli import main
from tests import recording, stand_in_simulators
from tests.how_tos import run_in_full
from tests.masked import Luck, lucky
from tests.runs import TINY, changing, differences, halfway, metrics, rows

slow = pytest.mark.slow
CUE = np.float32([0.5])
OTHERS = [pytest.param(algo, marks=slow) for algo in ("ppo", "ppo_recurrent", "sac_ae")]


def pixels_if_needed(algo):
    return ["env.pixels=True"] * (algo == "sac_ae")


@pytest.mark.parametrize("algo", ["sac", *OTHERS])
def test_graphs_change_nothing_and_a_resume_is_exact(algo, monkeypatch):
    recording.as_on_a_gpu(monkeypatch)
    words = [*changing(algo), *lucky(), *pixels_if_needed(algo), "env.frame_stack=2"]
    eager, replayed = framework.train([*words, "algo.graphs=False"]), framework.train(words)
    assert recording.Recorder.replays > metrics(replayed)[-1]["updates"] > 4
    assert differences(eager, replayed) == []
    assert differences(eager, framework.train([halfway(replayed)])) == []


@pytest.mark.parametrize(
    ("algo", "factory"), [("ppo", "lucks"), pytest.param("sac", "Luck", marks=slow)]
)
def test_the_policy_is_evaluated_loaded_and_exported_without_them(algo, factory):
    words = "env.frame_stack=2", "dry_run=True", "eval.episodes=2"
    run = framework.train([*TINY[algo], *lucky(factory), *words])
    assert main(["eval", str(run), "episodes=2", lucky(factory)[1]]) == 0
    policy = framework.load_policy(run)
    assert policy.observation_space == spaces.Dict(cue=Luck.observation_space["cue"])
    alone = policy.act_batch({"cue": CUE[None]}, [True])
    assert alone == policy.act_batch([{"cue": CUE, "hidden": {"luck": CUE}}], [True])
    assert "hidden" not in framework.export_policy(run, "policy.pt2")


def test_the_critics_own_vectors_are_normalized():
    run = framework.train(
        [*TINY["ppo"], *lucky(), "algo.normalize_observations=True", "dry_run=True"]
    )
    weights = find_checkpoint(run).state()["agent"]
    assert (
        weights["privileged_critic.encoder.vectors.count"] == weights["encoder.vectors.count"] > 0
    )
    assert weights["privileged_critic.encoder.vectors.mean"] != weights["encoder.vectors.mean"]


def test_a_policy_on_pixels_may_have_a_critic_on_the_state():
    run = framework.train([*TINY["ppo"], *lucky(), "env.pixels=True", "dry_run=True"])
    own = framework.load_policy(run).agent.spaces
    assert (list(own.observations), own.critic_observations) == (["rgb"], {"hidden/luck": (1,)})


@slow
@pytest.mark.parametrize("words", ["env.sync_env=False", "actors.count=2", "fabric.devices=2"])
def test_they_reach_the_learner_from_other_processes(words):
    run = framework.train([*TINY["sac"], *lucky(), words, "algo.total_steps=60"])
    assert rows(run)["hidden/luck"].std() > 0.2 and metrics(run)[-1]["updates"] > 0


@pytest.mark.parametrize("suite", ["isaaclab", "mjlab"])
def test_a_robots_critic_group_is_one_key_away(suite, monkeypatch):
    stand_in_simulators.install(monkeypatch)
    words = f"env={suite}", "env.critic_keys=[critic]", "dry_run=True", "eval.episodes=2"
    policy = framework.load_policy(framework.train([*TINY["ppo"], *words]))
    assert policy.agent.spaces.critic_observations == {"critic": (5,)}
    assert "critic" not in policy.observation_space.spaces


@pytest.mark.parametrize(
    ("algo", "keys", "message"),
    [
        ("dreamer_v3", "[hidden]", "DreamerV3 has no critic that could see more"),
        ("ppo", "[hiden/luck]", "'env.critic_keys': no observation .* mean 'hidden/luck'"),
        ("ppo", "[cue,hidden]", "leave the policy none"),
    ],
)
def test_keys_that_cannot_work_are_refused(algo, keys, message):
    with pytest.raises(ConfigError, match=message):
        framework.train([*TINY[algo], *lucky()[:-1], f"env.critic_keys={keys}"])


@slow
@pytest.mark.parametrize(
    ("words", "loss"),
    [
        ("exp=ppo algo.total_steps=4000", "loss/value"),
        ("exp=sac algo.total_steps=1200 algo.learning_starts=200 algo.lr=3e-3", "loss/critic"),
    ],
)
def test_the_critic_explains_the_hidden_luck_and_the_policy_learns_without_it(words, loss):
    small = "algo.hidden_sizes=[32,32]", "logger=none", "logger.every=200", "eval.episodes=0"
    run = framework.train([*words.split(), *lucky(), *small])
    assert [line[loss] for line in metrics(run) if loss in line][-1] < 1  # luck's variance is 3
    cues = torch.linspace(-1, 1, 9)[:, None].numpy()
    actions = framework.load_policy(run).act_batch({"cue": cues}, [True] * 9)
    assert (actions * cues).mean() > 0.1  # 0.21 for a match, and 0 if the cue is ignored


@slow
def test_the_manuals_boat_learns_to_stay_near_0_without_its_wind():
    run_in_full("critic-observations.md")
    policy, env = framework.load_policy("runs/boat"), runpy.run_path("boat.py")["Boat"]()
    rewards = []
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        for _ in range(20):
            observation, reward, *_ = env.step(policy({"position": observation["position"]}))
            rewards.append(reward)
    assert np.mean(rewards) > -0.3  # adrift, about -0.6
