"""Keeps the released hooks of `Dreamer` working for users' subclasses. Our agents use none."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from .behaviour import Behaviour, Dream, Reward

if TYPE_CHECKING:
    from .agent import Dreamer

RENAMED_METHODS = {
    "other_losses": "behaviour_losses",
    "practise": "imagination_losses",
    "assess": "continues_and_values",
}


def imagine_step(
    agent: "Dreamer", behaviour: Behaviour, reward: Reward, features: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The next features, the reward, and the action's log-probability and entropy."""
    layers = agent.rssm.imagination_layers()
    after, action, log_prob, entropy = agent.imagine_transition(behaviour, features, layers)
    with torch.set_grad_enabled(behaviour.through_dynamics):
        return after, reward(features, action, after), log_prob, entropy


def imagine(agent: "Dreamer", behaviour: Behaviour, reward: Reward, features: Tensor) -> Dream:
    """`Dreamer.imagine` for a subclass with its own `imagine_step`, which rewards each step."""
    steps, predictions = [], [agent.continues_and_values(behaviour, features)]
    for _ in range(agent.settings.horizon):
        features, *step = agent.imagine_step(behaviour, reward, features)
        steps.append(step)
        predictions.append(agent.continues_and_values(behaviour, features))
    rewards, log_probs, entropies = map(torch.stack, zip(*steps, strict=True))
    continues, values, critic_outputs = zip(*predictions, strict=True)
    rewards = F.pad(rewards, (0, 0, 1, 0))  # no step leads to the start
    stacked = torch.stack(continues), torch.stack(values)
    return Dream(rewards, *stacked, log_probs, entropies, critic_outputs[:-1])
