"""A2C: Mnih et al., "Asynchronous Methods for Deep Reinforcement Learning", 2016, in lockstep."""

import torch
from torch import Tensor

from framework.agent import Tensors
from framework.compiling import compilable
from framework.spaces import Spaces

from .actor_critic import ActorCritic


class A2C(ActorCritic):
    """Its settings are explained in `configs/algo/a2c.yaml`."""

    def __init__(self, settings: ActorCritic.Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.optimizer = torch.optim.RMSprop(self.parameters(), settings.lr, eps=1e-5, foreach=True)

    def improve(self, steps: Tensors) -> Tensors:
        loss, metrics = self.loss(self.weigh(steps))
        self.optimize(self.optimizer, loss, self.settings.max_grad_norm)
        return metrics

    @compilable
    def loss(self, steps: Tensors) -> tuple[Tensor, Tensors]:
        s, (policy, values) = self.settings, self.judge(self.encoder(steps))
        terms = [
            -policy.log_prob(steps["actions"]) * steps["_advantages"],
            (values - steps["_returns"]).square(),
            policy.entropy(),
        ]
        actor, critic, entropy = ((steps["_weights"] * term).sum() for term in terms)
        metrics = {"loss/policy": actor, "loss/value": critic, "policy/entropy": entropy}
        return actor + s.vf_coef * critic - s.ent_coef * entropy, metrics
