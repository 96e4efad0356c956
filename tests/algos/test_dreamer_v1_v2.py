"""DreamerV1 and DreamerV2. What they share with DreamerV3 is tested with that."""

import math

import pytest
import torch
from gymnasium import spaces
from torch import distributions, tensor
from torch.testing import assert_close

from framework.algos.dreamer.behaviour import Dream
from framework.algos.dreamer.heads import UnitGaussianDistribution
from framework.algos.dreamer.latents import Gaussian
from tests.algos.batches import agent_of, batch_of, trained_by
from tests.runs import TINY


def test_gaussian_latents():
    torch.manual_seed(0)
    latents = Gaussian(2, min_std=0.1)
    p = latents(tensor([1.0, 0, math.log(math.expm1(1.9)), math.log(math.expm1(0.9))]))
    assert_close(p, tensor([[1.0, 0], [2, 1]]))
    # KL(N(1, 2²) || N(0, 1)) = (4 + 1 - 1) / 2 - ln 2, and the second latents are the same.
    assert latents.divergence(p, tensor([[0.0, 0], [1, 1]])).item() == pytest.approx(
        2 - math.log(2)
    )
    z = latents.sample(p.expand(20_000, 2, 2))
    assert_close(torch.cat([z.mean(0), z.std(0)]), p, atol=0.04, rtol=0)
    assert_close(latents.unpack(latents.pack(latents.mode(p))), p[:1])


def test_a_number_is_predicted_as_a_gaussian_of_variance_one():
    value, target = tensor([1.0, -2.0]), tensor([4.0, -2.0])
    assert UnitGaussianDistribution(value).loss(target).tolist() == [4.5, 0]
    likelihood = distributions.Normal(value, 1).log_prob
    assert_close(
        UnitGaussianDistribution(value).loss(target), likelihood(value) - likelihood(target)
    )


def one_step():
    """From a state of value 3, by an action with a log-probability of -2 and an entropy of 0.5."""
    states, zeros = tensor([[3.0], [0.0]]), torch.zeros(2, 1)
    return Dream(
        zeros,
        zeros,
        states,
        tensor([[-2.0]]),
        tensor([[0.5]]),
        [UnitGaussianDistribution(tensor([1.0]))],
    )


@pytest.mark.parametrize(
    ("algo", "options", "policy"),
    [
        ("dreamer_v1", [], -7),
        ("dreamer_v2", ["algo.reinforce_share=0"], -7 - 0.05),
        ("dreamer_v2", ["algo.reinforce_share=1"], 2 * 4 - 0.05),
        ("dreamer_v2", ["algo.reinforce_share=0.25"], 0.25 * 8 - 0.75 * 7 - 0.05),
    ],
)
def test_the_behaviours_losses_for_a_return_of_seven(algo, options, policy):
    agent = agent_of(*TINY[algo], *options, *["algo.ent_coef=0.1"] * bool(options))
    losses, _ = agent.behaviour.losses(one_step(), tensor([[7.0]]), tensor([True]), agent.ranks)
    assert losses["policy"].item() == pytest.approx(policy)
    assert losses["value"].item() == 0.5 * 6**2


def test_reinforce_passes_no_gradient_to_the_returns():
    agent = agent_of(*TINY["dreamer_v2"], "algo.reinforce_share=0.25")
    returns = tensor([[7.0]], requires_grad=True)
    losses, _ = agent.behaviour.losses(one_step(), returns, tensor([True]), agent.ranks)
    assert torch.autograd.grad(losses["policy"], returns)[0].item() == -0.75


def test_a_dreams_steps_count_as_far_as_it_is_likely_to_last():
    agent = agent_of(*TINY["dreamer_v1"], "algo.lmbda=1")
    rewards, continues, values = tensor([[0, 1, 2], [0.8, 0.5, 0.25], [9, 9, 8]]).unsqueeze(-1)
    zeros = torch.zeros(2, 1)
    agent.imagine = lambda *_: Dream(
        rewards, continues, values, zeros, zeros, [*map(UnitGaussianDistribution, zeros)]
    )
    starts, trained = torch.zeros(1, 1, 1), tensor([[True]])
    losses, _, first = agent.imagination_losses(agent.behaviour, None, starts, trained)
    # The returns are 2 + 8 / 4 = 4 and, before that, 1 + 4 / 2 = 3. Their weights: 0.4 and 0.8.
    assert first.item() == 3
    assert losses["policy"].item() == pytest.approx(-(0.8 * 3 + 0.4 * 4) / 2)
    assert losses["value"].item() == pytest.approx((0.8 * 4.5 + 0.4 * 8) / 2)


def test_an_imagined_reward_is_that_of_the_state_that_the_step_leads_to():
    agent = agent_of(*TINY["dreamer_v1"])
    states, actions = list(torch.randn(3, 4, agent.feature_size)), list(torch.zeros(2, 4, 2))
    rewards, *_ = agent.predict_heads(agent.behaviour, agent.task_reward, states, actions)
    assert_close(rewards, agent.reward(torch.cat(states[1:])).mean())


def test_the_actor_climbs_the_critics_values_where_there_is_no_reward():
    agent = agent_of(*TINY["dreamer_v1"])
    for last in (agent.reward[-2], agent.continuation[-1]):
        torch.nn.init.zeros_(last.weight)
    starts, trained = torch.randn(2, 3, agent.feature_size), torch.ones(2, 3, dtype=bool)
    losses, _, _ = agent.imagination_losses(agent.behaviour, agent.task_reward, starts, trained)
    assert trained_by(losses["policy"], agent) == {"behaviour.actor"}


def test_rewards_are_scaled_before_they_are_learnt():
    agent = agent_of(*TINY["dreamer_v1"], "algo.reward_scale=0.5")
    torch.nn.init.zeros_(agent.reward[-2].weight)
    results, _ = agent.update(batch_of(agent) | {"rewards": torch.full((5, 3, 1), 6.0)})
    assert results["loss/reward"] == 0.5 * 3**2


@pytest.mark.parametrize(("actions", "share"), [(spaces.Discrete(2), 1), (None, 0)])
def test_reinforce_is_for_discrete_actions_by_default(actions, share):
    assert agent_of(*TINY["dreamer_v2"], actions=actions).behaviour.reinforce_share == share


@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize(
    "options",
    [TINY["dreamer_v1"], [*TINY["dreamer_v2"], "algo.reinforce_share=0", "algo.ent_coef=0"]],
)
def test_the_returns_gradient_passes_through_the_dynamics_and_trains_the_actor_alone(
    options, actions
):
    agent = agent_of(*options, actions=actions)
    starts, trained = torch.randn(2, 3, agent.feature_size), torch.ones(2, 3, dtype=bool)
    losses, _, _ = agent.imagination_losses(agent.behaviour, agent.task_reward, starts, trained)
    assert trained_by(losses["policy"], agent) == {"behaviour.actor"}
    assert trained_by(losses["value"], agent) == {"behaviour.critic"}
    assert all(parameter.requires_grad for parameter in agent.rssm.parameters())


def test_kl_balancing_moves_the_prior_four_times_as_fast_as_the_posterior():
    agent = agent_of(*TINY["dreamer_v2"])
    batch = batch_of(agent)
    h, z, posterior = (x.detach() for x in agent.observe(batch, agent.encoder(batch)))
    sides = agent.rssm.prior_logits[-1].bias, posterior.requires_grad_()
    losses = agent.world_model_losses(batch, h, z, posterior)
    balanced = agent.settings.loss_scales.total(
        {key: losses[key].sum() for key in ("dynamics", "representation")}
    )
    plain = agent.rssm.latents.divergence(posterior, agent.rssm.prior(h)).sum()
    to_prior, to_posterior = torch.autograd.grad(plain, sides)
    assert_close(torch.autograd.grad(balanced, sides), (0.08 * to_prior, 0.02 * to_posterior))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (TINY["dreamer_v1"], [True] * 4),
        ([*TINY["dreamer_v2"], "algo.slow_critic_every=3"], [False, False, True, False]),
    ],
)
def test_when_the_slow_critic_is_a_copy(options, expected):
    agent = agent_of(*options)
    fast, slow = agent.behaviour.critic[0].weight, agent.behaviour.slow_critic[0].weight
    assert [agent.update(batch_of(agent)) and fast.equal(slow) for _ in expected] == expected


def test_each_part_learns_at_its_own_rate():
    rates = "algo.lr=0.1", "algo.actor_lr=0.01", "algo.critic_lr=0.001"
    agent = agent_of(*TINY["dreamer_v2"], *rates)
    weights = [part[-1].bias for part in (agent.continuation, agent.behaviour.actor)]
    weights.append(agent.behaviour.critic[-2].bias)
    agent.update(batch_of(agent))  # Adam's first step is the rate itself, and these start at 0
    steps = [weight.abs().max().item() for weight in weights]
    assert steps == pytest.approx([0.1, 0.01, 0.001], rel=0.02)


def test_the_first_dreamer_explores_by_noise():
    actions = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])])
    agent = agent_of(*TINY["dreamer_v1"], "algo.random_action_prob=0.4", actions=actions)
    last, features = agent.behaviour.actor[-1], torch.zeros(20_000, agent.feature_size)
    with torch.no_grad():  # an actor that is sure of everything
        last.bias.copy_(tensor([0.2, -50, 50, 0, 0, 0, 0, 50]))
        drawn, (best, *_) = (agent.behaviour.act(features, explore) for explore in (True, False))
    assert best.tolist() == pytest.approx([math.tanh(5 * math.tanh(0.04)), 0, 2])
    assert drawn[:, 0].std().item() == pytest.approx(0.3, rel=0.03)
    assert drawn[:, 1].max() == 1
    others = (drawn[:, 1:] != best[1:]).float().mean(0)
    assert_close(others, tensor([0.4 / 2, 0.4 * 2 / 3]), atol=0.01, rtol=0)
