"""Every algorithm with discrete actions keeps to a mask: in acting, in its losses and exported."""

import math
import runpy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import framework
from framework.algos.nets.distributions import ActionDistribution, Choices
from framework.spaces.actions import Actions
from tests import recording
from tests.algos.batches import agent_of
from tests.how_tos import run_in_full
from tests.masked import Game, masked
from tests.runs import TINY, changing, differences, halfway, metrics

slow = pytest.mark.slow
OTHERS = "a2c", "ppo_recurrent", "p2e_dv1"  # which runs all of the Dreamers' code for masks
DISCRETE = ["ppo", *(pytest.param(algo, marks=slow) for algo in OTHERS)]


def test_legal_options_share_all_the_probability_in_their_old_proportions():
    choices = Choices(Actions(spaces.MultiDiscrete([2, 3])))
    logits = torch.tensor([[1.0, 3, 9, 1, 2, 5]]).log().requires_grad_()
    legal = torch.tensor([[True, True, True, False, True]])
    policy = ActionDistribution(None, None, choices.log_probs(logits))
    log_probs = choices.restrict(policy, legal).log_probs
    assert_close(log_probs.exp(), torch.tensor([[[1 / 4, 3 / 4, 0], [1 / 6, 0, 5 / 6]]]))
    log_probs[0, 1, 0].backward()
    assert_close(logits.grad, torch.tensor([[0, 0, 0, 5 / 6, 0, -5 / 6]]))


@pytest.mark.parametrize("algo", ["ppo", "a2c", "ppo_recurrent"])
def test_the_losses_are_those_of_the_masked_policy(algo):
    agent = agent_of(*TINY[algo], "env.action_mask=legal", actions=spaces.Discrete(5))
    shape = agent.learns_from.steps + 1, 2
    flags = dict.fromkeys(["is_first", "terminated", "truncated"], torch.zeros(*shape, 1).bool())
    rollout = flags | {"state": torch.randn(*shape, 2), "rewards": torch.randn(*shape, 1)}
    rollout |= {"actions": torch.ones(*shape, 1), "memory": torch.zeros(*shape, 4)}
    rollout["action_mask"] = (torch.arange(5) < 2).expand(*shape, 5)
    assert agent.prepare(rollout)["_log_probs"].mean() == pytest.approx(-math.log(2), abs=0.02)
    assert agent.update(rollout)[0]["policy/entropy"].item() == pytest.approx(math.log(2), abs=0.01)


def test_dreamer_imagines_only_the_actions_that_it_predicts_to_be_legal():
    agent = agent_of(*TINY["dreamer_v3"], "env.action_mask=legal", actions=spaces.Discrete(3))
    features, last = torch.randn(50, agent.feature_size), agent.mask_head.network[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor([30, -30, 30]))
    layers = agent.rssm.imagination_layers()
    _, actions, _, entropy = agent.imagine_transition(agent.behaviour, features, layers)
    assert actions.any(0).tolist() == [True, False, True]
    assert entropy.mean().item() == pytest.approx(math.log(2), abs=0.01)

    batch = {"action_mask": torch.tensor([[True, True, False]] * 2)}
    batch |= {"terminated": torch.tensor([[False], [True]]), "truncated": torch.zeros(2, 1).bool()}
    assert agent.mask_head.losses(features[:2], batch)["action_mask"].tolist() == [60, 0]


@pytest.mark.parametrize("algo", DISCRETE)
def test_no_action_is_illegal_with_graphs_or_without_and_a_resume_is_exact(algo, monkeypatch):
    recording.as_on_a_gpu(monkeypatch)
    words = [word for word in changing(algo) if word != "env=pendulum"]
    words += ["env=cartpole", *masked(actions="several"), "eval.episodes=2"]
    eager, replayed = framework.train([*words, "algo.graphs=False"]), framework.train(words)
    assert recording.Recorder.replays > metrics(replayed)[-1]["updates"] > 4
    assert differences(eager, replayed) == []
    assert differences(eager, framework.train([halfway(replayed)])) == []


@pytest.mark.parametrize(
    "words",
    [
        masked(),  # PPO acts in NumPy
        [
            *masked(where="observation", actions="mixed"),
            "algo.desired_kl=0.01",
            "algo.anneal_lr=False",
        ],
        [*masked("games", mode="same_step"), "env.frame_stack=2"],
        [*masked("TensorGames"), "env.num_envs=512", "algo.per_rank_batch_size=4096"],
        pytest.param([*masked(), "actors.count=1"], marks=slow),
        pytest.param([*masked(), "fabric.precision=bf16-mixed"], marks=slow),
    ],
)
def test_each_of_ppos_ways_to_act_keeps_to_the_mask(words):
    run = framework.train([*TINY["ppo"], *words, "dry_run=True", "eval.episodes=2"])
    losses = [value for line in metrics(run) for key, value in line.items() if "loss/" in key]
    assert losses and np.isfinite(losses).all()


@pytest.mark.parametrize(
    ("algo", "where", "actions", "file"),
    [
        ("ppo", "observation", "several", "policy.pt2"),
        pytest.param("dreamer_v3", "info", "several", "policy.onnx", marks=slow),
    ],
)
def test_an_exported_policy_takes_the_mask(algo, where, actions, file):
    game = masked(where=where, actions=actions)
    run = framework.train([*TINY[algo], "env=cartpole", *game, "dry_run=True"])
    description = framework.export_policy(run, file)  # which compares it with load_policy
    assert ("\naction_mask " if where == "info" else "\nobservation/legal/1 ") in description
    if file.endswith(".pt2"):
        module, env = torch.export.load(file).module(), Game(where, actions)
        for seed in range(20):
            observation, _ = env.reset(seed=seed)
            arrays = {f"observation/legal/{i}": x for i, x in enumerate(observation["legal"])}
            arrays = {"observation/time": observation["time"], **arrays, "is_first": True}
            inputs = {name: torch.as_tensor(array)[None] for name, array in arrays.items()}
            assert env.allows(module(inputs)["action"][0])


@slow
def test_the_manuals_game_is_learnt_and_its_onnx_file_takes_no_card_twice(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    run_in_full("action-masks.md")
    import onnxruntime

    session, env = onnxruntime.InferenceSession("cards.onnx"), runpy.run_path("cards.py")["Cards"]()
    total = 0
    for seed in range(300):
        values, info = env.reset(seed=seed)
        for turn in range(3):
            inputs = {
                "observation": [values],
                "action_mask": [info["legal"]],
                "is_first": [not turn],
            }
            values, reward, _, _, info = env.step(session.run(["action"], inputs)[0][0])
            total += reward
    assert total / 300 > 1.85  # 1.5 at random, and 2.14 at best
