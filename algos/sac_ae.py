"""SAC+AE: Yarats et al., "Improving Sample Efficiency in Model-Free RL from Images", 2021."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.agent import Tensors
from framework.config.checks import Fraction, NonNegative, Repeats, Width
from framework.config.schedule import ScheduledNonNegative, ScheduledPositive
from framework.device.compiling import compilable
from framework.device.graphs import capturable
from framework.errors import ConfigError
from framework.spaces import Spaces

from .nets.encoders import Network, Shape
from .nets.layers import move_towards
from .nets.own_encoder import OwnEncoder
from .sac import SAC


def _halved(shape: Shape, depth: int) -> Shape:
    return depth, math.ceil(shape[0] / 2), math.ceil(shape[1] / 2)


def _convolutions(depth: int, count: int) -> list[nn.Module]:
    return [m for _ in range(count) for m in (nn.Conv2d(depth, depth, 3, padding=1), nn.ReLU())]


def dequantized(image: Tensor) -> Tensor:
    """The decoder's target: 5 bits a pixel, spread evenly over their range, in [-0.5, 0.5]."""
    levels = (image // 8).float()
    return (levels + torch.rand_like(levels)) / 32 - 0.5


class SACAE(SAC):
    """The critics and the decoder train the encoder. The actor only reads its features."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(SAC.Settings):
        """Explained in `configs/algo/sac_ae.yaml`."""

        latent_size: Width
        cnn_depth: Width
        cnn_layers: Repeats
        encoder_tau: Fraction
        autoencoder_lr: ScheduledPositive
        latent_penalty: ScheduledNonNegative
        decoder_weight_decay: NonNegative

    settings: Settings
    allows_graphs = True

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        encoder = self.critic.encoder
        if not encoder.image_keys:
            raise ConfigError(
                f"SAC+AE needs an image, and {spaces.observation_space} has none. Set "
                "env.pixels=True to observe rendered frames, or use exp=sac."
            )
        shapes = [spaces.observations[key] for key in encoder.image_keys]
        self.decoders = nn.ModuleList(map(self.make_decoder, shapes))
        groups: list[dict[str, Any]] = [
            {"params": encoder.parameters()},
            {"params": self.decoders.parameters(), "weight_decay": settings.decoder_weight_decay},
        ]
        self.autoencoder_optimizer = self._optimizer_for(groups, settings.autoencoder_lr)

    def image_network(self, shape: Shape) -> Network:
        s = self.settings
        return nn.Sequential(
            nn.Conv2d(shape[2], s.cnn_depth, 3, stride=2, padding=1),
            nn.ReLU(),
            *_convolutions(s.cnn_depth, s.cnn_layers - 1),
            nn.Flatten(),
            nn.Linear(math.prod(_halved(shape, s.cnn_depth)), s.latent_size),
            nn.LayerNorm(s.latent_size),
            nn.Tanh(),
        ), s.latent_size

    def make_decoder(self, shape: Shape) -> nn.Module:
        s, grid = self.settings, _halved(shape, self.settings.cnn_depth)
        encoder = self.critic.encoder
        inputs = encoder.size if isinstance(encoder, OwnEncoder) else s.latent_size
        even = 1 - shape[0] % 2, 1 - shape[1] % 2
        return nn.Sequential(
            nn.Linear(inputs, math.prod(grid)),
            nn.ReLU(),
            nn.Unflatten(1, grid),
            *_convolutions(s.cnn_depth, s.cnn_layers - 1),
            nn.ConvTranspose2d(s.cnn_depth, shape[2], 3, stride=2, padding=1, output_padding=even),
        )

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        with self._following(self.settings.autoencoder_lr, self.autoencoder_optimizer):
            return super().update(batch)

    @capturable
    def learn(self, batch: Tensors, with_actor: bool) -> tuple[Tensors, Tensors]:
        metrics, new_values = super().learn(batch, with_actor)
        reconstruction, latent = self.autoencoder_losses(batch)
        loss = reconstruction + self.scheduled_tensor(self.settings.latent_penalty) * latent
        self.optimize(self.autoencoder_optimizer, loss)
        return metrics | {"loss/reconstruction": reconstruction, "loss/latent": latent}, new_values

    @compilable
    def autoencoder_losses(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        """The mean squared error of the pixels, and half the latents' squared length."""
        encoder, size = self.critic.encoder, self.settings.latent_size
        if isinstance(encoder, OwnEncoder):  # any of its features may describe any image
            latents = encoder(batch).float()
            inputs = (latents,) * len(self.decoders)
        else:
            latents = encoder(batch)[:, -size * len(self.decoders) :].float()  # vectors come first
            inputs = latents.split(size, -1)
        each = zip(encoder.image_keys, self.decoders, inputs, strict=True)
        errors = [
            (decoder(z).movedim(1, -1) - dequantized(batch[key])).square().mean()
            for key, decoder, z in each
        ]
        return torch.stack(errors).sum(), 0.5 * latents.square().sum(-1).mean()

    def update_target(self) -> None:
        move_towards(self.target.q, self.critic.q, self.settings.tau)
        move_towards(self.target.encoder, self.critic.encoder, self.settings.encoder_tau)
        slow, fast = self.target.privileged, self.critic.privileged
        if slow and fast and fast.image_keys:  # or it has no weights
            move_towards(slow, fast, self.settings.encoder_tau)
