"""The learning rate that adapts to the KL, and the padded rollouts of batched simulators."""

import math
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from torch import tensor
from torch.testing import assert_close

import framework
from framework.algos.nets import piecewise
from framework.algos.nets.distributions import ActionDistribution
from framework.algos.ppo import adapted_rate, shuffled
from framework.checkpoint.checkpoint_folder import find_checkpoint
from tests import recording
from tests.algos.batches import agent_of, batch_of
from tests.runs import ON_POLICY, TINY, changing, differences, halfway, metrics

ADAPTIVE = "algo.desired_kl=0.01", "algo.anneal_lr=False", "algo.lr=1e-3"
MIXED = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])


def test_the_kl_is_that_from_the_old_policy_to_the_new():
    def policy(mean, std, probs):
        return ActionDistribution(tensor([[mean]]), tensor([std]).log(), tensor([[probs]]).log())

    old, new = policy(0.0, 1.0, [0.5, 0.5]), policy(1.0, 2.0, [0.25, 0.75])
    gaussian, categorical = math.log(2) + (1 + 1) / 8 - 0.5, 0.5 * math.log(4 / 3)
    assert new.kl_from(old.as_columns()).item() == pytest.approx(gaussian + categorical)


@pytest.mark.parametrize(
    ("rate", "kl", "adapted"),
    [
        (3e-3, 0.021, 2e-3),
        (3e-3, 0.019, 3e-3),
        (3e-3, 0.0051, 3e-3),
        (3e-3, 0.0049, 4.5e-3),
        (3e-3, 0.0, 3e-3),
        (1.2e-5, 1.0, 1e-5),
        (9e-3, 1e-6, 1e-2),
    ],
)
def test_the_rate_moves_by_half_when_the_kl_is_off_by_a_factor_of_two(rate, kl, adapted):
    assert adapted_rate(tensor(rate), tensor(kl), 0.01).item() == pytest.approx(adapted)


@pytest.mark.parametrize("algo", ["ppo", "ppo_recurrent"])
@pytest.mark.parametrize(("desired", "factor"), [(100, 1.5), (1e-9, 1 / 1.5)])
def test_it_moves_before_each_step_but_an_updates_first_and_carries_over(algo, desired, factor):
    sizes = "algo.update_epochs=3", "algo.per_rank_batch_size=999", f"algo.desired_kl={desired}"
    sizes += ("algo.per_rank_sequence_length=16",) * (algo == "ppo_recurrent")  # a whole rollout
    agent = agent_of(*TINY[algo], *ADAPTIVE, *sizes, actions=MIXED)
    batch = batch_of(agent)
    rates = [agent.update(batch)[0]["policy/lr"].item() for _ in range(2)]
    assert rates == pytest.approx([1e-3 * factor**2, 1e-3 * factor**4])


def test_a_step_takes_the_rate_that_the_mean_kl_of_all_ranks_has_just_set():
    agent = agent_of(*TINY["ppo"], *ADAPTIVE, "algo.max_grad_norm=null")
    minibatch = next(agent.minibatches(agent.prepare(batch_of(agent))))
    agent.ranks = SimpleNamespace(
        join=lambda own: torch.cat([own, tensor([0.008])]), average=lambda gradients: None
    )
    before = agent.log_std.clone()
    agent.gradient_step(minibatch, tensor(0.2), tensor(0.0))
    # Adam's first step is as long as its rate. Neither rank's own KL would have raised that.
    assert_close((agent.log_std - before).abs(), torch.full((2,), 1.5e-3), rtol=0.01, atol=0)


@pytest.mark.parametrize("algo", ["ppo", pytest.param("ppo_recurrent", marks=pytest.mark.slow)])
def test_graphs_and_a_resume_keep_the_rate(algo, monkeypatch, capsys):
    recording.as_on_a_gpu(monkeypatch)
    command = [*changing(algo), *ADAPTIVE, "algo.desired_kl=1e-4"]
    eager, replayed = framework.train([*command, "algo.graphs=False"]), framework.train(command)
    assert recording.Recorder.replays > 0
    assert differences(eager, replayed) == []
    assert differences(eager, framework.train([halfway(replayed)])) == []
    assert "Warning" not in capsys.readouterr().err
    rates = [line["policy/lr"] for line in metrics(replayed) if "policy/lr" in line]
    assert len(set(rates)) > 1
    saved = find_checkpoint(replayed).state()["trainables"]["parts"]["optimizer"]
    assert saved["param_groups"][0]["lr"] != 1e-3


@pytest.mark.parametrize("algo", ["ppo", "ppo_recurrent"])
def test_annealing_the_rate_as_well_is_refused(algo):
    with pytest.raises(framework.ConfigError, match=r"desired_kl' and algo\.anneal_lr"):
        agent_of(*TINY[algo], *ADAPTIVE, "algo.anneal_lr=True")


def test_so_is_an_optimizer_whose_rate_is_on_the_host():
    agent = agent_of(*TINY["ppo"], *ADAPTIVE)
    agent.optimizer = torch.optim.Adam(agent.parameters())
    with pytest.raises(framework.ConfigError, match=r"Use framework\.algos\.nets\.adam\.Adam"):
        agent.update(batch_of(agent))


@pytest.mark.parametrize("actions", [MIXED, spaces.Box(-1, 1, (1,))])
def test_a_large_batch_acts_as_the_policy_does_without_running_the_critic(actions):
    agent, state = agent_of(*TINY["ppo"], actions=actions), torch.randn(512, 2)
    expected, copies = agent.policy_and_values(state)[0].sample(explore=False), []
    agent.networks.layers.register_forward_hook(lambda _, x, y: copies.append(len(y)))
    assert_close(agent.act({"state": state}, {}, explore=False)[0], expected)
    assert copies == [1]


@torch.no_grad()
def test_a_huge_rollout_passes_through_the_networks_in_pieces():
    agent, sizes = agent_of(*TINY["ppo"], "algo.activation=relu"), []
    state = torch.randn(33_000, 2)
    actor, critic = agent.networks(state)
    agent.networks.register_forward_hook(lambda _, x, y: sizes.append(y.shape[1]))
    policy, values = agent.policy_and_values(state)
    assert_close((policy.mean, values), (actor, critic[:, 0]))
    assert sizes == [4096] * 7 + [4328]


@pytest.mark.parametrize("hidden", ["[]", "[8]", "[8,5]"])
@pytest.mark.parametrize("actions", [MIXED, spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])
def test_a_large_batch_has_the_outputs_and_gradients_of_its_two_small_halves(actions, hidden):
    agent = agent_of(*TINY["ppo"], f"algo.hidden_sizes={hidden}", actions=actions)
    state = torch.randn(4500, 2)
    taken = agent.policy_and_values(state)[0].sample().detach()

    def outputs_and_gradients(*parts):
        outputs = []
        for part in parts:
            policy, values = agent.policy_and_values(state[part])
            outputs.append(torch.stack([policy.log_prob(taken[part]), policy.entropy(), values]))
        loss = (outputs := torch.cat(outputs, 1)).sin().mean()
        return outputs, torch.autograd.grad(loss, list(agent.networks.parameters()))

    assert piecewise.is_worthwhile(state) and not piecewise.is_worthwhile(state[:3000])
    halves = outputs_and_gradients(slice(3000), slice(3000, None))
    assert_close(outputs_and_gradients(slice(None)), halves)


@pytest.mark.parametrize("n_steps", [101, 20_001])
def test_each_epoch_takes_every_step_once_in_an_order_of_its_own(n_steps):
    epochs = shuffled(n_steps, n_steps // 2 + 1, 2, torch.device("cpu")).view(2, -1)
    assert epochs.sort().values.tolist() == [list(range(n_steps + 1))] * 2
    assert not torch.equal(*epochs)


def padded(rollout, count):
    """As `RaggedRollout` does it: with copies of the newest row, as episodes of one row."""
    n_rows = len(rollout["rewards"])
    chosen = torch.arange(n_rows + count).clamp(max=n_rows - 1)
    rows = {key: column[chosen] for key, column in rollout.items()}
    rows["truncated"][n_rows - 1 :] = rows["is_first"][n_rows:] = True
    rows["rewards"][n_rows:], rows["_mask"][n_rows:] = 0, False
    return rows


@pytest.mark.parametrize("algo", ON_POLICY)
def test_padding_changes_neither_returns_nor_statistics_nor_weights(algo):
    words = [*TINY[algo], "algo.normalize_observations=True", "algo.normalize_rewards=True"]
    words += ["algo.per_rank_batch_size=999", *ADAPTIVE] * (algo != "a2c")
    plain, other = agent_of(*words), agent_of(*words)
    for _ in range(2):  # the second needs the sums of rewards that the first has left
        rollout = batch_of(plain)
        rollout["terminated"][2, 0] = rollout["is_first"][3, 0] = True
        longer = padded(rollout, 4)
        del rollout["_mask"]
        steps, more = plain.prepare(rollout), other.prepare(longer)
        assert_close(more["_returns"][more["_mask"] > 0], steps["_returns"][steps["_mask"] > 0])
        assert_close(other.update(longer), plain.update(rollout))
        assert_close(other.state_dict(), plain.state_dict())
