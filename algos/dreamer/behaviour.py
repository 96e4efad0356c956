"""An actor and a critic, which dream in a world model and learn from that."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.agent import Tensors
from framework.device.compiling import compilable
from framework.distributed.ranks import Ranks

from ..distributions import ActionDistribution
from ..kernels import is_for_cpu
from .held import Layers
from .layers import lowered, mlp
from .rssm import features_of

if TYPE_CHECKING:
    from .agent import Dreamer

Reward = Callable[[Tensor, Tensor, Tensor], Tensor]  # of features, an action and the next features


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

    def imagine(self, model: "Dreamer", reward: Reward, starts: Tensor) -> Dream:
        """A GPU runs the heads once over all times, and a CPU on as much as its cache holds."""
        horizon, held = self.settings.horizon, model.rssm.held_for_imagining()
        span = 1 if is_for_cpu(starts) else horizon
        states, steps, outlooks = [starts], [], []
        for done in range(1, horizon + 1):
            features, *step = self.imagine_step(model, states[-1], held)
            states.append(features)
            steps.append(step)
            if done % span == 0:
                actions = [action for action, *_ in steps[-span:]]
                outlooks.append(self.appraise(model, reward, states[-span - 1 :], actions))
        _, log_probs, entropies = map(torch.stack, zip(*steps, strict=True))
        rewards, continues, values, judgements = zip(*outlooks, strict=True)
        last_continues, last_values, _ = model.assess(self, states[-1])
        nothing = torch.zeros_like(last_values)  # leads to the start
        by_time = (nothing, *rewards), (*continues, last_continues), (*values, last_values)
        stacked = [torch.cat(parts).view(horizon + 1, -1) for parts in by_time]
        return Dream(stacked[0], stacked[1], stacked[2], log_probs, entropies, judgements)

    @compilable
    def imagine_step(
        self, model: "Dreamer", features: Tensor, held: Layers
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The next features, and the encoded action with its log-probability and entropy."""
        policy, rssm = self.policy(features.detach()), model.rssm
        h, z = features.tensor_split([self.settings.recurrent_size], -1)
        with torch.set_grad_enabled(self.through_dynamics):
            drawn, n = policy.sample(), self.n_continuous
            one_hot = self.choices.one_hot(drawn[:, n:])
            if self.through_dynamics and policy.log_probs is not None:
                probs = policy.log_probs.exp().flatten(-2)
                one_hot = one_hot + (probs - probs.detach())
            action = torch.cat([self.bound(drawn[:, :n]), one_hot], -1)
            h, z = rssm.imagine_row(h, z.unflatten(-1, rssm.latents.shape), action, held)
        return features_of(h, z), action, policy.log_prob(drawn.detach()), policy.entropy()

    @compilable
    def appraise(
        self, model: "Dreamer", reward: Reward, states: list[Tensor], actions: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, object]:
        """The rewards of the steps between `states`, and `assess` of where each begins."""
        states = [lowered(state) for state in states]
        before, after = _joined(states[:-1]), _joined(states[1:])
        with torch.set_grad_enabled(self.through_dynamics):
            earned = reward(before, _joined(actions), after)
        return earned, *model.assess(self, before)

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


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
