import pytest
import torch
from torch import tensor
from torch.nn import functional as F
from torch.testing import assert_close

from framework.algos.nets.layers import Ensemble
from tests.algos.batches import agent_of, batch_of
from tests.runs import TINY


def test_each_critic_drops_out_and_then_normalizes():
    torch.manual_seed(0)
    critics, x = Ensemble(2, [3, 5, 1], "relu", dropout=0.5, layer_norm=True), torch.randn(4, 3)
    first, dropout, norm, _, last = critics.layers
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    hidden = F.linear(x, first.weight[1], first.bias[1, :, 0])
    hidden = F.layer_norm(hidden, [5], norm.weight[1, :, 0], norm.bias[1, :, 0]).relu()
    assert_close(critics.eval()(x)[1], F.linear(hidden, last.weight[1], last.bias[1, :, 0]))
    assert dropout.p == 0.5
    assert not critics.train()(x).equal(critics(x))


def test_the_actor_climbs_the_mean_and_the_target_takes_the_minimum():
    agent = agent_of(*TINY["droq"])
    with torch.no_grad():
        for critic in (agent.critic, agent.target):
            critic.q.layers[-1].weight.zero_()
            critic.q.layers[-1].bias.copy_(tensor([10.0, 6.0]).view(2, 1, 1))
    agent.policy = lambda features: (torch.zeros(8, 2), torch.full((8,), -2.0))
    batch = batch_of(agent) | {"rewards": torch.ones(8, 1), "_discounts": torch.full((8, 1), 0.5)}
    assert agent.actor_loss(batch["state"], tensor(0.25))[0].item() == pytest.approx(-8.5)
    assert agent.q_target(batch, tensor(0.25)).unique().tolist() == [1 + 0.5 * 6.5]


def test_the_actor_learns_once_in_so_many_updates():
    agent, moved = agent_of(*TINY["droq"], "algo.actor_every=3"), []
    for _ in range(7):
        before = agent.actor.layers[0].weight.detach().clone()
        results, _ = agent.update(batch_of(agent))
        moved.append(not agent.actor.layers[0].weight.equal(before))
        assert ("loss/actor" in results) == moved[-1]
    assert moved == [True, False, False, True, False, False, True]
