import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import framework
from framework.algos.sac_ae import dequantized
from tests.algos.batches import agent_of, batch_of
from tests.runs import TINY


def test_targets_have_five_bits_and_fill_their_range():
    torch.manual_seed(0)
    targets = dequantized(torch.tensor([0, 7, 8, 255], dtype=torch.uint8).expand(2000, 4))
    lowest = torch.tensor([0, 0, 1, 31]) / 32 - 0.5
    assert_close(targets.aminmax(dim=0), (lowest, lowest + 1 / 32), atol=1e-3, rtol=0)


def test_the_autoencoders_losses():
    agent = agent_of(*TINY["sac_ae"], "algo.latent_size=4")
    norm, last = agent.critic.encoder.images[0][-2], agent.decoders[0][-1]
    with torch.no_grad():  # every latent is 1/2, and every pixel is predicted as 1/4
        norm.weight.zero_(), norm.bias.fill_(torch.tensor(0.5).atanh())
        last.weight.zero_(), last.bias.fill_(0.25)
    reconstruction, latent = agent.autoencoder_losses({"rgb": torch.zeros(8, 16, 16, 3).byte()})
    # The target is uniform on [-1/2, -1/2 + 1/32].
    assert reconstruction.item() == pytest.approx((0.75 - 1 / 64) ** 2 + 1 / 32**2 / 12, rel=1e-3)
    assert latent.item() == pytest.approx(0.5 * 4 * 0.25)


def test_the_latents_length_is_a_penalty():
    agent, totals = agent_of(*TINY["sac_ae"], "algo.latent_penalty=0.5"), {}
    agent.optimize = totals.__setitem__
    agent.autoencoder_losses = lambda _: torch.tensor([3.0, 4.0])
    agent.update(batch_of(agent))
    assert totals[agent.autoencoder_optimizer] == 5


def test_the_critics_and_the_decoder_train_the_encoder_and_the_actor_does_not():
    agent, reached = agent_of(*TINY["sac_ae"]), {}
    names = {optimizer: name for name, optimizer in vars(agent).items() if "_optimizer" in name}

    def note(optimizer, loss):
        weight = agent.critic.encoder.images[0][0].weight
        (gradient,) = torch.autograd.grad(loss, weight, allow_unused=True)
        reached[names[optimizer]] = gradient is not None
        optimizer.param_groups[0]["steps"] += 1

    agent.optimize = note
    agent.update(batch_of(agent))
    assert reached == {
        "critic_optimizer": True,
        "actor_optimizer": False,
        "autoencoder_optimizer": True,
    }


def test_the_targets_encoder_follows_at_a_rate_of_its_own():
    agent = agent_of(*TINY["sac_ae"], "algo.tau=0.25", "algo.encoder_tau=0.5")
    for critic, value in ((agent.critic, 1), (agent.target, 0)):
        for parameter in critic.parameters():
            torch.nn.init.constant_(parameter, value)
    agent.update_target()
    for part, expected in ((agent.target.q, 0.25), (agent.target.encoder, 0.5)):
        assert all((parameter == expected).all() for parameter in part.parameters())


@pytest.mark.parametrize("shape", [(84, 84, 9), (7, 20, 1)])
def test_images_of_any_size_are_reconstructed_at_that_size(shape):
    agent = agent_of(*TINY["sac_ae"], observation=spaces.Box(0, 255, shape, "uint8"))
    latents = agent.critic.encoder({"rgb": torch.zeros(2, *shape)})
    assert agent.decoders[0](latents).movedim(1, -1).shape == (2, *shape)


def test_an_environment_without_an_image_is_refused():
    with pytest.raises(framework.ConfigError, match=r"needs an image.*env.pixels=True"):
        framework.train([*TINY["sac_ae"], "env=pendulum"])
