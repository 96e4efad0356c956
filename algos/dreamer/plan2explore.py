"""Plan2Explore: Sekar et al., "Planning to Explore via Self-Supervised World Models", 2020."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from framework.agent import Tensors
from framework.config.checks import Natural, Positive, Repeats, Rule, Width
from framework.device.graphs import is_capturing
from framework.errors import ConfigError
from framework.spaces import Spaces

from ..layers import Ensemble
from ..returns import masked_mean
from .agent import Dreamer
from .behaviour import Behaviour
from .v1 import DreamerV1
from .v2 import DreamerV2
from .v3 import DreamerV3


def disagreement(predictions: Tensor) -> Tensor:
    """The variance over `[members, ..., features]`, as a mean over the features."""
    return (predictions - predictions.mean(0)).square().sum(0).mean(-1) / (len(predictions) - 1)


def _explorers(values: Tensors) -> Tensors:
    return {f"explorer/{key}": value for key, value in values.items()}


class Plan2Explore(Dreamer):
    """Put it before any Dreamer among a class's bases, and likewise its `Settings`.

    It adds an ensemble that predicts the next observation's embedding, and a second behaviour,
    whose reward is their disagreement. The first one is for the task.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings(Dreamer.Settings):
        """Explained in `configs/algo/parts/p2e.yaml`."""

        ensemble_size: Annotated[Repeats, Rule("at least 2", lambda n: n >= 2)]
        ensemble_hidden_sizes: list[Width]
        intrinsic_scale: Positive
        explore_until: Natural | None
        learn_task: bool

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.explore_until is not None and not self.learn_task:
                raise ConfigError(
                    "'algo.explore_until' hands over to the task's actor, so it needs "
                    "algo.learn_task=True."
                )

    settings: Settings
    always_explores = False  # or evaluation would be of the explorer

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        inputs = self.feature_size + self.action_size
        sizes = [inputs, *settings.ensemble_hidden_sizes, self.encoder.size]
        self.ensemble = Ensemble(settings.ensemble_size, sizes, "relu")
        self.explorer = self.make_behaviour()
        self.task_shapes_model = not self.is_exploring
        rates = [group["initial_lr"] for group in self.optimizer.param_groups]
        parts = self.ensemble, self.explorer.actor, self.explorer.critic
        for part, lr in zip(parts, rates, strict=True):
            self.optimizer.add_param_group({"params": part.parameters(), "initial_lr": lr})

    @property
    def is_exploring(self) -> bool:
        """A graph sees the answer that the host got last, as it cannot read `progress`."""
        if not is_capturing():
            until, total = self.settings.explore_until, self.settings.total_steps
            self._explores = until is None or self.progress < until / total
        return self._explores

    def acting_behaviour(self, explore: bool) -> Behaviour:
        """The explorer is evaluated too, if it is the only one that learns."""
        is_explorers = self.is_exploring and (explore or not self.settings.learn_task)
        return self.explorer if is_explorers else self.behaviour

    def update(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        self.task_shapes_model = not self.is_exploring  # exploration knows of no task
        return super().update(batch)

    def other_losses(
        self, batch: Tensors, embeddings: Tensor, features: Tensor, trained: Tensor
    ) -> tuple[Tensors, Tensors]:
        losses: Tensors = {}
        metrics: Tensors = {}
        if self.settings.learn_task:
            losses, metrics = super().other_losses(batch, embeddings, features, trained)
        if self.task_shapes_model:  # exploring is over
            return losses, metrics

        is_step = trained[:-1] & batch["_mask"][1:] & ~batch["is_first"][1:, :, 0]
        actions = self.encode_action(batch["actions"][:-1])
        predictions = self.predict(features[:-1].detach(), actions)
        losses["ensemble"] = is_step * (predictions - embeddings[1:].detach()).square().mean((0, 3))
        metrics["explorer/disagreement"] = masked_mean(disagreement(predictions.detach()), is_step)
        own = self.practise(self.explorer, self.intrinsic_reward, features, trained)
        return losses | _explorers(own[0]), metrics | _explorers(own[1])

    def predict(self, features: Tensor, actions: Tensor) -> Tensor:
        """Each member's guess at the next embedding, `[members, ..., size]`."""
        inputs = torch.cat([features, actions], -1)
        return self.ensemble(inputs.flatten(0, -2)).float().unflatten(1, inputs.shape[:-1])

    def intrinsic_reward(self, features: Tensor, action: Tensor, next_features: Tensor) -> Tensor:
        return self.settings.intrinsic_scale * disagreement(self.predict(features, action))


class Plan2ExploreV1(Plan2Explore, DreamerV1):
    @dataclass(frozen=True, kw_only=True)
    class Settings(Plan2Explore.Settings, DreamerV1.Settings): ...

    settings: Settings
    allows_graphs = True


class Plan2ExploreV2(Plan2Explore, DreamerV2):
    @dataclass(frozen=True, kw_only=True)
    class Settings(Plan2Explore.Settings, DreamerV2.Settings): ...

    settings: Settings
    allows_graphs = True


class Plan2ExploreV3(Plan2Explore, DreamerV3):
    @dataclass(frozen=True, kw_only=True)
    class Settings(Plan2Explore.Settings, DreamerV3.Settings): ...

    settings: Settings
    allows_graphs = True
