import math

import pytest
import torch
from gymnasium import spaces
from torch import distributions, tensor
from torch.testing import assert_close

import framework
from framework.agent import make_agent
from framework.algos.sac import squashed_normal
from framework.config.command import Command
from tests.runs import TINY


def build(*overrides):
    torch.manual_seed(0)
    config = Command([*TINY["sac"], *overrides]).config()
    box = spaces.Box(-1, 1, (1,))
    return make_agent(config.algo, framework.Spaces(box, box, config.env))


def transitions():
    columns = {key: torch.ones(2, 1) for key in ("state", "next_state", "actions", "rewards")}
    return columns | {"_discounts": tensor([[0.5], [0.0]])}


def test_squashing_corrects_the_density_and_does_not_overflow():
    mean, log_std, noise = tensor([0.3, -1.0]), tensor([-0.5, 0.2]), tensor([1.0, 0.4])
    action, log_prob = squashed_normal(mean, log_std, noise)
    normal = distributions.Normal(mean, log_std.exp())
    reference = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    assert_close(log_prob, reference.log_prob(action).sum())
    assert squashed_normal(tensor([50.0]), tensor([0.0]), tensor([0.0]))[1].isfinite()


def test_the_target_takes_the_lower_target_critic_and_the_entropy():
    agent = build()
    agent.target.q.layers[-1].weight.zero_()
    agent.target.q.layers[-1].bias.copy_(tensor([10.0, 6.0]).view(2, 1, 1))
    agent.policy = lambda features: (torch.zeros(2, 1), tensor([-2.0, -2.0]))
    target = agent.q_target(transitions(), alpha=tensor(0.25))
    assert_close(target, tensor([1 + 0.5 * (6 + 0.25 * 2), 1]))


@pytest.mark.parametrize(("target_entropy", "direction"), [(50, 1), (-50, -1)])
def test_the_temperature_steers_the_entropy_and_the_targets_trail(target_entropy, direction):
    agent = build(f"algo.target_entropy={target_entropy}", "algo.tau=0.25", "algo.initial_alpha=2")
    before = agent.critic.q.layers[0].weight.detach().clone()
    agent.update(transitions())
    assert agent.log_alpha.item() == pytest.approx(math.log(2) + direction * 1e-3)
    assert_close(
        agent.target.q.layers[0].weight, 0.75 * before + 0.25 * agent.critic.q.layers[0].weight
    )
    assert not agent.critic.q.layers[0].weight.equal(before)


def test_weights_scale_the_critics_loss_and_priorities_are_the_errors():
    def update(weights):
        agent = build()
        torch.nn.init.zeros_(agent.critic.q.layers[-1].weight)
        torch.nn.init.zeros_(agent.critic.q.layers[-1].bias)
        ending = {"rewards": tensor([[2.0], [-4.0]]), "_discounts": torch.zeros(2, 1)}
        return agent.update(transitions() | ending | {"_weights": tensor(weights)})

    metrics, rows = update([1.0, 0.25])
    assert metrics["loss/critic"].item() == (4 + 0.25 * 16) / 2
    assert_close(rows["_priorities"], tensor([2.0, 4.0]))
