"""An actor and a critic that learn from dreams."""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.agent import Tensors
from framework.ranks import Ranks

from ..distributions import ActionDistribution
from .layers import mlp

if TYPE_CHECKING:
    from .agent import Dreamer


class Dream(NamedTuple):
    """Imagined states `[horizon + 1, starts]`, and then what was done in all but the last."""

    rewards: Tensor
    continues: Tensor
    values: Tensor
    log_probs: Tensor
    entropies: Tensor
    judgements: Sequence[Any]  # from `Behaviour.judge`, one for each span of time

    def judged(self, returns: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Each judgement, with the returns of its states."""
        return zip(self.judgements, returns.view(len(self.judgements), -1), strict=True)

    def value_loss(self, returns: Tensor) -> Tensor:
        losses = [critic.loss(target) for critic, target in self.judged(returns)]
        return torch.cat(losses).view_as(returns)


class Behaviour(nn.Module):
    #: Whether the actor's gradient flows back through the imagined states.
    through_dynamics = False

    def __init__(self, dreamer: "Dreamer") -> None:
        super().__init__()
        self.settings: Any = dreamer.settings
        self.choices, self.n_continuous = dreamer.choices, dreamer.spaces.actions.n_continuous
        outputs = self.n_continuous + dreamer.action_size
        self.actor = mlp(dreamer.feature_size, self.settings.hidden_size, 3, outputs, scale=0.01)
        self.critic = dreamer.make_head(layers=3)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)

    def policy(self, features: Tensor) -> ActionDistribution:
        n = self.n_continuous
        mean, spread, logits = self.actor(features).float().tensor_split([n, 2 * n], -1)
        log_probs = self.choices.log_probs(logits)
        if n == 0:
            return ActionDistribution(None, None, log_probs)
        mean, std = self.gaussian(mean, spread)
        return ActionDistribution(mean, std.log(), log_probs)

    def act(self, features: Tensor, explore: bool) -> Tensor:
        """In the real environment."""
        return self.policy(features).sample(explore)

    def gaussian(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation that the actor's outputs stand for."""
        raise NotImplementedError

    def bound(self, values: Tensor) -> Tensor:
        """Continuous values in [-1, 1]. Gradients pass straight through the clipping."""
        return values.detach().clamp(-1, 1) + (values - values.detach())

    def judge(self, features: Tensor) -> tuple[Tensor, Any]:
        """The value that returns bootstrap from, and what the critic's loss needs."""
        return self.slow_critic(features).mean(), self.critic(features.detach())

    def losses(
        self, dream: Dream, returns: Tensor, counted: Tensor, ranks: Ranks
    ) -> tuple[Tensors, Tensors]:
        """`policy` and `value`, each `[horizon, starts]`, and metrics."""
        raise NotImplementedError

    def follow_critic(self, updates: int) -> None:
        """Bring the slow critic up to date, after this many updates."""
        raise NotImplementedError
