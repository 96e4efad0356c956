import math

import pytest
import torch
from gymnasium import spaces
from torch import tensor

import framework
from framework.checkpoint.checkpoint_folder import find_checkpoint
from tests.algos.batches import agent_of
from tests.runs import TINY, metrics


def test_the_loss_is_unclipped_and_leaves_out_masked_rows():
    agent = agent_of(*TINY["a2c"], "algo.ent_coef=0.1", actions=spaces.Discrete(2))
    last = agent.networks.layers[-1]
    with torch.no_grad():  # the policy is (1/4, 3/4), and every value is 2
        last.weight.zero_()
        last.bias.copy_(tensor([[0, math.log(3)], [2, 0]])[..., None])
    steps = {
        "state": torch.zeros(3, 2),
        "actions": tensor([[0.0], [1], [1]]),
        "_values": tensor([2.0, 2, 2]),
        "_returns": tensor([5.0, 1, 1000]),
        "_mask": tensor([1.0, 1, 0]),
    }
    loss, terms = agent.loss(agent.with_advantages(steps))
    policy = (3 * math.log(4) - 1 * math.log(4 / 3)) / 2
    entropy = math.log(4) / 4 + 3 * math.log(4 / 3) / 4
    assert [term.item() for term in terms.values()] == pytest.approx([policy, 5, entropy])
    assert loss.item() == pytest.approx(policy + 0.5 * 5 - 0.1 * entropy)


def test_a_rollout_makes_one_step():
    run = framework.train([*TINY["a2c"], "algo.total_steps=100"])
    optimizer = find_checkpoint(run).state()["trainables"]["parts"]["optimizer"]
    assert optimizer["param_groups"][0]["steps"] == metrics(run)[-1]["updates"] > 5
