import math

import gymnasium as gym
import pytest
import torch
from torch.testing import assert_close

import framework
from framework.algos.dreamer.heads import TwoHot, symexp, symlog
from framework.algos.dreamer.laprop import LaProp
from framework.algos.dreamer.layers import BlockLinear, NormAct
from framework.algos.dreamer.v3 import ReturnNormalizer
from tests.algos.batches import agent_of, trained_by
from tests.runs import TINY, rows


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def build(*overrides, observation=None):
    observation = observation or gym.spaces.Box(-1, 1, (3,))
    return agent_of(*overrides, actions=gym.spaces.Discrete(2), observation=observation)


def observe(agent, batch):
    return agent.observe(batch, agent.encoder(batch))


@pytest.fixture
def agent():
    return build(*TINY["dreamer_v3"])


@pytest.fixture
def batch():
    flags = {
        key: torch.zeros(5, 3, 1, dtype=bool) for key in ("is_first", "terminated", "truncated")
    }
    return flags | {
        "state": torch.randn(5, 3, 3),
        "actions": torch.ones(5, 3, 1),
        "rewards": torch.ones(5, 3, 1),
        "latent_h": torch.randn(5, 3, 8).half(),
        "latent_z": torch.randint(4, (5, 3, 2), dtype=torch.uint8),
        "_mask": torch.ones(5, 3, dtype=bool),
    }


def test_symlog_and_its_inverse():
    x = torch.tensor([-(math.e**2) + 1, 0.0, math.e - 1])
    assert_close(symlog(x), torch.tensor([-2.0, 0.0, 1.0]))
    assert_close(symexp(symlog(x)), x)


def test_two_hot_weighs_its_bins_in_raw_space():
    two_hot, logits = TwoHot(41), torch.zeros(41, requires_grad=True)  # bins at ±(e^k - 1)
    two_hot(logits).loss(torch.tensor(3.0)).backward()
    weights = 1 / 41 - logits.grad
    upper = (3 - (math.e - 1)) / (math.e**2 - math.e)  # 0.274, and 0.386 in symlog space
    expected = torch.zeros(41)
    expected[21:23] = torch.tensor([1 - upper, upper])
    assert_close(weights, expected)
    assert_close(two_hot(expected.log().clamp(min=-40)).mean(), torch.tensor(3.0))


@pytest.mark.parametrize(("target", "index"), [(0.0, 20), (1e30, 40), (-1e30, 0)])
def test_two_hot_on_a_bin_or_beyond_the_last(target, index):
    logits = torch.randn(41)
    assert_close(TwoHot(41)(logits).loss(torch.tensor(target)), -logits.log_softmax(0)[index])


def test_an_untrained_head_predicts_exactly_zero():
    assert TwoHot(255)(torch.zeros(7, 255)).mean().tolist() == [0] * 7


@pytest.mark.parametrize("latents", [2, 10])
def test_free_bits_floor_the_sum_over_latents(batch, latents):
    agent = build(*TINY["dreamer_v3"], "algo.free_nats=1")
    h, z, _ = observe(agent, batch)
    agent.rssm.prior = lambda h: torch.tensor([[0.25], [0.75]])
    p = torch.full((2, latents), 0.5, requires_grad=True)
    kl = agent.world_model_losses(batch, h, z, p)["representation"]
    kl.backward()
    each = 0.5 * math.log(2) + 0.5 * math.log(2 / 3)  # 0.144
    assert kl.item() == pytest.approx(max(latents * each, 1))
    assert p.grad.any() == (latents == 10)


def test_return_scale_is_a_moving_range_of_at_least_one():
    scale, returns = (
        ReturnNormalizer(rate=0.01),
        torch.cat([torch.arange(101.0), torch.tensor([1e9])]),
    )
    counted = returns < 1e9
    assert scale(returns, counted) == 1  # 0.01 * (95 - 5), with no bias correction
    assert scale(returns, counted).item() == pytest.approx(90 * (1 - 0.99**2))


def test_laprop_normalizes_before_momentum_and_warms_up():
    weight = torch.nn.Parameter(torch.tensor([100.0], dtype=torch.float64))
    optimizer = LaProp([weight], lr=0.1, warmup=2)
    for gradient in (2.0, -1.0):
        weight.grad = torch.tensor([gradient], dtype=torch.float64)
        optimizer.step()
    rms = math.sqrt((0.999 * 0.001 * 4 + 0.001 * 1) / (1 - 0.999**2))
    momentum = (0.9 * 0.1 * 1 + 0.1 * -1 / rms) / (1 - 0.9**2)
    assert weight.item() == pytest.approx(100 - 0.05 * 1 - 0.1 * momentum, abs=1e-12)


def test_laprop_clips_each_tensor_by_its_own_norm():
    weights = [torch.nn.Parameter(torch.tensor(w)) for w in ([3.0, 4.0], [0.0], [100.0])]
    optimizer = LaProp(weights, lr=0.1, betas=(0.9, 0.0))
    for weight, gradient in zip(weights, ([6.0, 8.0], [1.0], [2.0]), strict=True):
        weight.grad = torch.tensor(gradient)
    optimizer.step()
    clipped = torch.cat([optimizer.state[weight]["square"].sqrt() for weight in weights])
    assert_close(clipped, torch.tensor([0.9, 1.2, 3e-4, 2.0]))


def test_a_block_layer_is_block_diagonal_with_the_whole_fan_in():
    layer, x = BlockLinear(8, 50, 100), torch.randn(3, 8, 50)
    assert_close(layer(x).flatten(1), x.flatten(1) @ torch.block_diag(*layer.weight))
    assert layer.weight.std().item() == pytest.approx(1 / math.sqrt(400), rel=0.02)


def test_the_norm_and_its_gradients_equal_torchs():
    norm, x, grad = NormAct(5), torch.randn(2, 3, 5).add_(1).requires_grad_(), torch.randn(2, 3, 5)
    torch.nn.init.normal_(norm.scale)
    expected = torch.nn.functional.silu(torch.rms_norm(x, [5], norm.scale, 1e-4))
    assert_close(norm(x), expected)
    assert_close(*(torch.autograd.grad(y, [x, norm.scale], grad) for y in (norm(x), expected)))
    with torch.no_grad():
        assert_close(norm(x), expected)


def test_latents_are_drawn_with_their_probabilities(agent):
    probs = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0.7, 0.0, 0.25, 0.05]]).T
    z = agent.rssm.latents.sample(probs.expand(20_000, -1, -1))
    assert z.sum(-2).unique().tolist() == [1]
    assert_close(z.mean(0), probs, atol=0.01, rtol=0)


def test_a_window_starts_from_its_stored_state_unless_an_episode_does(agent, batch):
    batch["is_first"][0, 0] = batch["is_first"][3, 1] = True
    h, z, _ = observe(agent, batch)
    assert_close(h[0, 1:], batch["latent_h"][0, 1:].float())
    assert_close(z[0, 1:].argmax(-2), batch["latent_z"][0, 1:].long())
    assert not h[1, 2].equal(h[0, 0])
    assert_close(h[0, 0], h[3, 1])
    observation = {"state": batch["state"][0, :1]}
    assert_close(h[0, :1], agent.act(observation, agent.initial_state(1), True)[1]["h"])


def test_padding_and_the_context_row_do_not_count(batch):
    batch["_mask"][3:, 0] = False

    def losses(junk):
        torch.manual_seed(0)
        batch["state"][3:, 0] = batch["rewards"][3:, 0] = batch["rewards"][0] = junk
        batch["state"][0] = junk
        agent = build(*TINY["dreamer_v3"])
        return [agent.update(batch)[0] for _ in range(2)]

    assert_close(losses(0.0), losses(50.0))


def test_the_continue_target_holds_the_discount_and_only_termination_ends_it(agent, batch):
    batch["terminated"][1, 0] = batch["truncated"][1, 1] = True
    torch.nn.init.zeros_(agent.continuation[-1].weight)
    torch.nn.init.ones_(agent.continuation[-1].bias)
    loss = agent.world_model_losses(batch, *observe(agent, batch))["continuation"][1]
    stop = math.log(1 + math.e)
    assert_close(loss, torch.tensor([stop, stop - (1 - 1 / 333), stop - (1 - 1 / 333)]))


def test_a_windows_priority_is_its_model_loss_and_its_weight_scales_every_loss(batch):
    batch["state"][:, 1] = 1e6

    def update(weight):
        torch.manual_seed(0)
        return build(*TINY["dreamer_v3"]).update(batch | {"_weights": torch.full((3,), weight)})

    (full, rows), (half, _) = update(1.0), update(0.5)
    losses = [key for key in full if key.startswith("loss/")]
    assert_close([half[key] for key in losses], [full[key] / 2 for key in losses])
    model = {
        "reconstruction": 10,
        "reward": 1,
        "continuation": 1,
        "dynamics": 1,
        "representation": 0.1,
    }
    expected = sum(scale * full[f"loss/{key}"] for key, scale in model.items())
    assert_close(rows["_priorities"].mean(), expected)
    assert rows["_priorities"].argmax() == 1


def test_which_losses_train_which_networks(agent, batch):
    for head in (agent.behaviour.critic, agent.reward):
        torch.nn.init.normal_(head[-2].weight)
    h, z, posterior = observe(agent, batch)
    features = torch.cat([h, z.flatten(-2)], -1)
    losses, _ = agent.behaviour_losses(batch, None, features, batch["_mask"])
    assert trained_by(losses["policy"], agent) == {"behaviour.actor"}
    assert trained_by(losses["value"], agent) == {"behaviour.critic"}
    assert trained_by(losses["replay_value"], agent) == {"behaviour.critic", "rssm", "encoder"}
    reward = agent.world_model_losses(batch, h, z, posterior)["reward"]
    assert trained_by(reward, agent) == {"reward", "rssm", "encoder"}


def test_training_rewrites_the_small_stored_latents():
    def stored(steps):
        overrides = "algo.anneal_lr=False", "algo.replay_ratio=0.5", f"algo.total_steps={steps}"
        return rows(framework.train([*TINY["dreamer_v3"], *overrides]))

    before, after = stored(20), stored(30)
    assert (before["latent_h"].dtype, before["latent_z"].dtype) == ("float16", "uint8")
    assert (before["state"][:10] == after["state"][:10]).all()
    assert (before["latent_h"][:10] != after["latent_h"][:10]).any()


@pytest.mark.parametrize("size", [1, 12, 25, 50, 100, 200, 400])
def test_each_preset_has_about_the_size_in_its_name(size):
    with torch.device("meta"):
        image = gym.spaces.Box(0, 255, (64, 64, 3), "uint8")
        agent = build("exp=dreamer_v3", f"algo=dreamer_v3_{size}m", observation=image)
    assert 0.6 < sum(p.numel() for p in agent.parameters()) / 1e6 / size < 1.1
    assert (agent.settings.lr, agent.learns_from.length) == (4e-5, 65)


@pytest.mark.parametrize("shape", [(64, 64, 3), (84, 84, 1), (7, 21, 3)])
def test_images_of_any_size_are_reconstructed_at_that_size(shape):
    agent = build(*TINY["dreamer_v3"], observation=gym.spaces.Box(0, 255, shape, "uint8"))
    assert agent.encoder({"rgb": torch.zeros(2, *shape)}).shape == (2, agent.encoder.size)
    assert agent.decoder(torch.zeros(5, 2, 8), torch.zeros(5, 2, 8))["rgb"].shape == (5, 2, *shape)
