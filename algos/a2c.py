"""A2C: Mnih et al., "Asynchronous Methods for Deep Reinforcement Learning", 2016, in lockstep."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from framework.agent import Tensors
from framework.device.compiling import compilable
from framework.device.graphs import capturable
from framework.spaces import Spaces

from .actor_critic import ActorCritic
from .base import for_each_row, logged, with_extra
from .nets.optimizers import Group, Optimizer


class RMSprop(Optimizer):
    """RMSprop without momentum. A graph can replay its steps."""

    moments = ("square_avg",)
    found_inf: Tensor | None = None  # where a loss scaler sets it to 1, a step changes nothing

    def step_group(self, group: Group, steps: Tensor, rate: Tensor, *lists: list[Tensor]) -> None:
        weights, gradients, squares = lists
        decay = group["alpha"]
        if self.found_inf is not None:
            decay = torch.where(self.found_inf == 0, decay, 1.0)
            gradients = [gradient.where(self.found_inf == 0, 0) for gradient in gradients]
        torch._foreach_mul_(squares, decay)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - group["alpha"])
        rms = torch._foreach_sqrt(squares)
        torch._foreach_add_(rms, group["eps"])
        torch._foreach_mul_(gradients, -rate.float())
        torch._foreach_addcdiv_(weights, gradients, rms)


class A2C(ActorCritic):
    """Synchronous advantage actor-critic. Its settings are explained in `configs/algo/a2c.yaml`."""

    allows_graphs = True

    def __init__(self, settings: ActorCritic.Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.optimizer = self._optimizer_for(self.parameters(), settings.lr)

    def new_optimizer(self, parameters: ParamsT, lr: float) -> torch.optim.Optimizer:
        return RMSprop(parameters, lr=lr, alpha=0.99, eps=1e-5)

    @capturable
    def improve(self, steps: Tensors) -> Tensors:
        loss, metrics = self.loss(self.with_advantages(steps))
        self.optimize(self.optimizer, loss, self.settings.max_grad_norm)
        return metrics

    @compilable
    def loss(self, steps: Tensors) -> tuple[Tensor, Tensors]:
        s, features = self.settings, self.encoder(steps)
        policy, values = self._for_rows(features, steps)
        terms = [
            -policy.log_prob(steps["actions"]) * steps["_advantages"],
            (values - steps["_returns"]).square(),
            policy.entropy(),
        ]
        actor, critic, entropy = ((steps["_weights"] * term).sum() for term in terms)
        metrics = {"loss/policy": actor, "loss/value": critic, "policy/entropy": entropy}
        vf_coef, ent_coef = self.scheduled_tensor(s.vf_coef), self.scheduled_tensor(s.ent_coef)
        by_row = for_each_row(self.extra_losses(steps, features), features)
        extra = {name: (steps["_weights"] * term).sum() for name, term in by_row.items()}
        loss = sum(extra.values(), actor + vf_coef * critic - ent_coef * entropy)
        return loss, with_extra(metrics, logged(extra))
