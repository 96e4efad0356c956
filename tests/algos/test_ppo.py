import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, tensor
from torch.testing import assert_close

import framework
from framework.algos.actor_critic import standardize
from framework.algos.nets.distributions import ActionDistribution, Choices
from framework.algos.nets.normalization import Normalizer, RewardScaler
from framework.algos.ppo import clipped_objective, value_error
from framework.checkpoint.checkpoint_folder import find_checkpoint
from framework.spaces.actions import Actions
from tests.algos.batches import agent_of, batch_of
from tests.runs import TINY, metrics
from tests.runs import rows as stored_rows


def test_the_objective_is_clipped_only_where_that_makes_it_worse():
    ratios, advantages = tensor([1.5, 1.5, 0.5, 0.5, 1.1]), tensor([2.0, -2, 2, -2, 1])
    assert_close(clipped_objective(ratios.log(), advantages, 0.2), tensor([2.4, -3, 1, -1.6, 1.1]))


def test_value_clipping_takes_the_larger_error():
    values, old, returns = tensor([2.0, -2.0]), torch.zeros(2), tensor([3.0, 3.0])
    assert_close(value_error(values, old, returns, None), tensor([1.0, 25]))
    assert_close(value_error(values, old, returns, 0.5), tensor([6.25, 25]))


def test_advantages_are_standardized_over_real_steps():
    assert_close(standardize(tensor([1.0, 5, 1e6]), tensor([0.5, 0.5, 0]))[:2], tensor([-1.0, 1]))


def test_each_epoch_has_every_step_once_in_minibatches_of_one_shape():
    agent = agent_of(*TINY["ppo"], "algo.per_rank_batch_size=4")
    steps = {key: torch.arange(10.0) for key in ("state", "_returns", "_values")}
    minibatches = list(agent.minibatches(steps | {"_mask": (steps["state"] != 3).float()}))
    assert [len(minibatch["state"]) for minibatch in minibatches] == [4] * 6
    for epoch in (minibatches[:3], minibatches[3:]):
        counted = torch.cat([each["state"][each["_weights"] > 0] for each in epoch])
        assert sorted(counted.tolist()) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    for each in minibatches:
        assert each["state"].equal(each["_returns"])
        assert each["_weights"].sum().item() == pytest.approx(1)


def test_lagging_rows_are_judged_against_the_policy_that_chose_them():
    agent = agent_of(*TINY["ppo"])
    agent.rows_lag = True
    rows = batch_of(agent)
    action, _, extras = agent.act({"state": rows["state"][0]}, {}, explore=True)
    assert_close(extras["log_probs"], agent.policy_and_values(rows["state"][0])[0].log_prob(action))
    rows["log_probs"] = torch.full(rows["state"].shape[:2], -7.0)
    assert agent.prepare(rows)["_log_probs"].unique().tolist() == [-7]


def test_a_mixed_action_distribution_agrees_with_torchs():
    torch.manual_seed(0)
    choices = Choices(Actions(spaces.MultiDiscrete([2, 3])))
    logits, mean, log_std = tensor([0.0, 1, 9, 2, 0, 1]), tensor([0.5]), tensor([-1.0])
    log_probs = choices.log_probs(logits.expand(20_000, -1))
    ours = ActionDistribution(mean.expand(20_000, -1), log_std, log_probs)
    theirs = [
        distributions.Normal(mean[0], log_std[0].exp()),
        distributions.Categorical(logits=logits[:2]),
        distributions.Categorical(logits=logits[3:]),
    ]
    actions = ours.sample()
    assert_close(
        ours.log_prob(actions), sum(d.log_prob(actions[:, i]) for i, d in enumerate(theirs))
    )
    assert_close(ours.entropy()[0], sum(d.entropy() for d in theirs))
    assert_close(actions[:, 2].long().bincount() / 20_000, theirs[2].probs, atol=0.01, rtol=0)
    assert actions[:, 0].std().item() == pytest.approx(math.exp(-1), rel=0.02)
    assert ours.sample(explore=False)[0].tolist() == [0.5, 1, 0]


@pytest.mark.parametrize("options", [[3, 3], [2, 3]])
def test_a_few_rows_are_sampled_from_the_policy_that_the_update_sees(options):
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete(options)])
    agent, state = agent_of(*TINY["ppo"], actions=actions), tensor([[0.5, -1.0]])
    np.random.seed(0)
    with torch.no_grad():
        for parameter in agent.parameters():
            parameter.normal_(std=0.5)
        rows = {"state": state.expand(1000, -1)}
        assert agent._numpy_actor.supports(rows["state"]) == (options == [3, 3])
        drawn = torch.cat([agent.act(rows, {}, explore=True)[0] for _ in range(20)])
        policy, _ = agent.policy_and_values(state)
    assert_close(drawn[:, :2].mean(0), policy.mean[0], atol=0.05, rtol=0)
    assert_close(drawn[:, :2].std(0), policy.log_std.exp(), atol=0, rtol=0.02)
    shares = torch.nn.functional.one_hot(drawn[:, 2:].long()).float().mean(0)
    assert_close(shares, policy.log_probs[0].exp(), atol=0.01, rtol=0)


def test_running_statistics_equal_those_of_all_the_data():
    values = tensor(np.random.default_rng(0).normal(100, 3, (50, 2))).float()
    normalizer = Normalizer(2)
    for piece in values.tensor_split([1, 1, 30]):
        normalizer.observe(piece)
    assert_close(
        normalizer(values),
        (values - values.mean(0)) / values.std(0, correction=0),
        atol=1e-4,
        rtol=0,
    )


def test_rewards_are_scaled_by_their_discounted_sums_within_episodes():
    scaler = RewardScaler()
    scaler.observe(
        tensor([0.0, 2, 2]).view(3, 1, 1), tensor([True, False, False]).view(3, 1, 1), 0.5
    )
    rewards, is_first = tensor([2.0, 2, 0, 8]), tensor([False, False, True, False])
    scaler.observe(rewards.view(4, 1, 1), is_first.view(4, 1, 1), 0.5)
    assert_close(scaler(rewards), rewards / tensor([2, 3, 3.5, 8]).std(correction=0))


def optimizer_after(*overrides):
    run = framework.train([*TINY["ppo"], "dry_run=True", *overrides])
    state = find_checkpoint(run).state()["trainables"]["parts"]["optimizer"]
    return (
        state["param_groups"][0]["steps"],
        state["param_groups"][0]["lr"],
        metrics(run)[-1]["step"],
    )


def test_the_kl_stop_ends_an_update_early():
    assert optimizer_after("algo.lr=0.1")[0] == 4
    assert optimizer_after("algo.lr=0.1", "algo.target_kl=1e-6")[0] == 1


def test_the_rate_falls_linearly():
    _, rate, step = optimizer_after("algo.lr=0.1", "algo.total_steps=100")
    assert rate == pytest.approx(0.1 * (1 - step / 100))


def test_the_last_update_still_has_a_rate():
    assert optimizer_after("algo.lr=0.1", "env=pendulum", "algo.total_steps=32")[1] == 0.1


def test_it_draws_the_same_actions_whether_or_not_the_environment_has_a_process():
    env = "env.id=tests.toys:Recall-v0", "env.kwargs.continuous=True", "env.num_envs=1"
    command = [*TINY["ppo"], *env, "algo.total_steps=20"]
    runs = (framework.train([*command, f"env.sync_env={sync}"]) for sync in (True, False))
    here, apart = map(stored_rows, runs)
    assert here["actions"].tolist() == apart["actions"].tolist()
