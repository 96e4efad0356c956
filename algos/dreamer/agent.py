"""What all Dreamers share: a world model, and the update that trains it and the behaviours."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from framework.agent import Agent, Sequences, Tensors
from framework.config.checks import (
    BatchSize,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Repeats,
    Width,
)
from framework.device.compiling import compilable
from framework.device.graphs import capturable
from framework.errors import ConfigError
from framework.spaces import Spaces

from ..distributions import Choices
from ..returns import lambda_returns, masked_mean
from .behaviour import Behaviour, Dream, Reward
from .filmstrip import FRAMES, WINDOWS, filmstrip, open_loop
from .latents import Latents
from .layers import mlp
from .perception import Decoder, make_encoder
from .rssm import RSSM, features_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LossScales:
    reconstruction: NonNegative
    reward: NonNegative
    continuation: NonNegative
    dynamics: NonNegative
    representation: NonNegative
    policy: NonNegative
    value: NonNegative

    def total(self, losses: Tensors) -> Tensor:
        """`explorer/value` is scaled as `value` is, and a loss that has no scale is not."""
        scales = [vars(self).get(key.rpartition("/")[2], 1) for key in losses]
        return torch.stack([a * b for a, b in zip(scales, losses.values(), strict=True)]).sum(0)


class Dreamer(Agent):
    """A version chooses the latents, the heads and the behaviour, in the `make_*` methods."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(Agent.Settings):
        replay_ratio: Positive
        learning_starts: Natural
        per_rank_batch_size: BatchSize
        per_rank_sequence_length: Count
        online: bool
        recurrent_size: Width
        hidden_size: Width
        latents: Width
        cnn_depth: Width
        blocks: Width
        free_nats: NonNegative
        horizon: Repeats
        gamma: Fraction
        lmbda: Fraction
        loss_scales: LossScales
        lr: Positive
        anneal_lr: bool

        def __post_init__(self) -> None:
            if self.recurrent_size % self.blocks or 4 * self.cnn_depth % self.blocks:
                raise ConfigError(
                    f"'algo.blocks' ({self.blocks}) must divide algo.recurrent_size "
                    f"({self.recurrent_size}) and four times algo.cnn_depth ({self.cnn_depth})."
                )

    settings: Settings
    fixed_settings: ClassVar[tuple[str, ...]] = ("latents", "classes")
    max_grad_norm: float | None = None
    #: Whether the gradients of the task's rewards and values reach the model's states.
    task_shapes_model = True

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        s, shapes, width = settings, spaces.observations, settings.hidden_size
        if not spaces.actions.bounded:
            log.warning(
                "Dreamer's actions span 2 units where %s lacks a bound.", spaces.action_space
            )
        self.learns_from = Sequences(
            batch_size=s.per_rank_batch_size,
            length=s.per_rank_sequence_length + 1,
            replay_ratio=s.replay_ratio,
            learning_starts=s.learning_starts,
            online=s.online,
        )
        self.choices, latents = Choices(spaces.actions), self.make_latents()
        self.action_size = spaces.actions.n_continuous + self.choices.n_logits
        z_size = math.prod(latents.shape)
        self.feature_size = s.recurrent_size + z_size
        self.encoder = make_encoder(shapes, width, s.cnn_depth)
        self.rssm = RSSM(
            latents, s.recurrent_size, width, s.blocks, self.action_size, self.encoder.size
        )
        self.decoder = Decoder(shapes, s.recurrent_size, z_size, width, s.cnn_depth, s.blocks)
        self.reward = self.make_head(layers=1)
        self.continuation = mlp(self.feature_size, width, 1, 1)
        self.behaviour = self.make_behaviour()
        self.optimizer = self.make_optimizer()

    def make_latents(self) -> Latents:
        raise NotImplementedError

    def make_head(self, layers: int) -> nn.Module:
        """From features to a number's distribution, which has `mean` and `loss`."""
        raise NotImplementedError

    def make_behaviour(self) -> Behaviour:
        raise NotImplementedError

    def make_optimizer(self) -> torch.optim.Optimizer:
        """One over `parameter_groups`, each of which counts its `steps`."""
        raise NotImplementedError

    def parameter_groups(self, actor_lr: float, critic_lr: float) -> list[dict[str, Any]]:
        model = nn.ModuleList(part for part in self.children() if part is not self.behaviour)
        parts = model, self.behaviour.actor, self.behaviour.critic
        rates = zip(parts, (self.settings.lr, actor_lr, critic_lr), strict=True)
        return [{"params": part.parameters(), "initial_lr": lr} for part, lr in rates]

    def initial_state(self, n_envs: int) -> Tensors:
        return {
            "h": torch.zeros(n_envs, self.settings.recurrent_size),
            "z": torch.zeros(n_envs, *self.rssm.latents.shape),
            "action": torch.zeros(n_envs, self.action_size),
        }

    def act(
        self, observation: Tensors, state: Tensors, explore: bool
    ) -> tuple[Tensor, Tensors, Tensors]:
        return self.act_as(self.acting_behaviour(explore), observation, state, explore)

    def acting_behaviour(self, explore: bool) -> Behaviour:
        return self.behaviour

    def choose(self, features: Tensor, explore: bool) -> Tensor:
        return self.acting_behaviour(explore).act(features, explore)

    @capturable
    def act_as(
        self, behaviour: Behaviour, observation: Tensors, state: Tensors, explore: bool
    ) -> tuple[Tensor, Tensors, Tensors]:
        """`behaviour` is only there to give each one that acts a graph of its own."""
        rssm = self.rssm
        h = rssm.advance(state["h"], state["z"], rssm.from_action(state["action"]))
        posterior = rssm.posterior(h, rssm.from_embedding(self.encoder(observation)))
        z = rssm.latents.sample(posterior) if explore else rssm.latents.mode(posterior)
        action = self.choose(features_of(h, z), explore)
        action[:, : self.spaces.actions.n_continuous].clamp_(-1, 1)
        return action, {"h": h, "z": z, "action": self.encode_action(action)}, self._stored(h, z)

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        for group in self.optimizer.param_groups:
            group["lr"] = self.annealed(group["initial_lr"], self.settings.anneal_lr)
        results = self.learn(batch, self.task_shapes_model)
        for part in self.children():
            if isinstance(part, Behaviour):
                part.follow_critic(self.optimizer.param_groups[0]["steps"])
        return results

    @capturable
    def learn(self, batch: Tensors, phase: bool) -> tuple[Tensors, Tensors]:
        """`phase` is only there to give each value of `task_shapes_model` a graph of its own."""
        s, weights = self.settings, batch.get("_weights", 1)
        # A window's first row only lends its stored state, unless an episode starts there.
        trained = batch["_mask"].clone()
        trained[0] &= batch["is_first"][0, :, 0]
        embeddings = self.embed(batch)
        h, z, posterior = self.observe(batch, embeddings)
        model = self.world_model_losses(batch, h, z, posterior)
        others, metrics = self.other_losses(batch, embeddings, features_of(h, z), trained)
        means = {
            key: masked_mean(weights * loss, trained[: len(loss)])
            for key, loss in (model | others).items()
        }
        self.optimize(self.optimizer, s.loss_scales.total(means), self.max_grad_norm)

        model_loss = s.loss_scales.total(model).detach()
        priorities = (model_loss * trained).sum(0) / trained.sum(0).clamp(min=1)
        metrics = {f"loss/{key}": loss for key, loss in means.items()} | metrics
        return metrics, self._stored(h, z) | {"_priorities": priorities}

    def pictures(self, batch: Tensors) -> Tensors:
        if not self.decoder.image_keys:
            return {}
        whole = {key: batch[key][: FRAMES + 1, :WINDOWS] for key in batch if batch[key].ndim > 1}
        h, z, _ = self.observe(whole, self.encoder(whole))
        rows = {key: column[1:] for key, column in whole.items()}
        actions = self.encode_action(rows["actions"])
        h, z = open_loop(self.rssm, h[1:], z[1:], actions, rows["is_first"])
        predicted = self.decoder(h, z.flatten(-2))
        return {
            f"open_loop/{key}": filmstrip(rows[key], predicted[key], self.spaces.frame_stack)
            for key in self.decoder.image_keys
        }

    @compilable
    def embed(self, batch: Tensors) -> Tensor:
        return self.encoder(batch)

    def observe(self, batch: Tensors, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`h`, `z` and the posterior along the windows of a batch."""
        context = batch["latent_h"][0].float(), self.rssm.latents.unpack(batch["latent_z"][0])
        actions = self.encode_action(batch["actions"])
        return self.rssm.observe(context, embeddings, actions, batch["is_first"])

    @compilable
    def world_model_losses(
        self, batch: Tensors, h: Tensor, z: Tensor, posterior: Tensor
    ) -> Tensors:
        s, features, prior = self.settings, features_of(h, z), self.rssm.prior(h)
        kl = self.rssm.latents.divergence
        # The discount is part of the target, so imagination must not apply it again.
        continues = s.gamma * ~batch["terminated"]
        return {
            "reconstruction": self.decoder.loss(h, z.flatten(-2), batch),
            "reward": self.reward(self.for_task(features)).loss(batch["rewards"][..., 0]),
            "continuation": F.binary_cross_entropy_with_logits(
                self.continuation(features).float(), continues, reduction="none"
            )[..., 0],
            # With equal scales, these two have the gradient of one plain KL term.
            "dynamics": kl(posterior.detach(), prior).clamp(min=s.free_nats),
            "representation": kl(posterior, prior.detach()).clamp(min=s.free_nats),
        }

    def other_losses(
        self, batch: Tensors, embeddings: Tensor, features: Tensor, trained: Tensor
    ) -> tuple[Tensors, Tensors]:
        """Those of all but the world model, each `[time, batch]` or a row shorter, and metrics."""
        return self.practise(self.behaviour, self.task_reward, features, trained)[:2]

    def for_task(self, features: Tensor) -> Tensor:
        return features if self.task_shapes_model else features.detach()

    def task_reward(self, features: Tensor, action: Tensor, next_features: Tensor) -> Tensor:
        return self.reward(next_features).mean()

    def practise(
        self, behaviour: Behaviour, reward: Reward, starts: Tensor, trained: Tensor
    ) -> tuple[Tensors, Tensors, Tensor]:
        """Dream from each start `[time, batch, ...]`. Returns its losses, metrics, and return."""
        with _training_only(behaviour, self) if behaviour.through_dynamics else nullcontext():
            dream = self.imagine(behaviour, reward, starts.detach().flatten(0, 1))
        counted, weights = trained.flatten(), dream.continues.detach().cumprod(0)[:-1]
        returns = lambda_returns(dream.rewards, dream.values, dream.continues, self.settings.lmbda)
        losses, metrics = behaviour.losses(dream, returns, counted, self.ranks)
        metrics["policy/entropy"] = masked_mean(dream.entropies.mean(0), counted)
        metrics["value/imagined_return"] = masked_mean(returns[0], counted)
        by_start = {key: (weights * loss).mean(0).view_as(trained) for key, loss in losses.items()}
        return by_start, metrics, returns[0].detach().view_as(trained)

    def imagine(self, behaviour: Behaviour, reward: Reward, features: Tensor) -> Dream:
        return behaviour.imagine(self, reward, features)

    @compilable
    def assess(self, behaviour: Behaviour, features: Tensor) -> tuple[Tensor, Tensor, object]:
        with torch.set_grad_enabled(behaviour.through_dynamics):
            continues = self.continuation(features)[..., 0].float().sigmoid()
        return continues, *behaviour.judge(features)

    def encode_action(self, action: Tensor) -> Tensor:
        n = self.spaces.actions.n_continuous
        return torch.cat([action[..., :n].clamp(-1, 1), self.choices.one_hot(action[..., n:])], -1)

    def _stored(self, h: Tensor, z: Tensor) -> Tensors:
        return {"latent_h": h.half(), "latent_z": self.rssm.latents.pack(z)}


@contextmanager
def _training_only(part: nn.Module, whole: nn.Module) -> Iterator[None]:
    """Gradients of what is computed meanwhile pass through the other weights, and leave none."""
    others = {p for p in whole.parameters() if p.requires_grad} - set(part.parameters())
    for parameter in others:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad = True
