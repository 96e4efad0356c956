"""The recurrent state-space model: a deterministic state `h` and stochastic latents `z`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from framework.device.compiling import compilable

from .latents import Latents
from .layers import BlockLinear, Linear, NormAct, mlp, tanh_
from .unrolled import StepLayers, unroll

_RECURRENT = ("from_h", "from_z", "hidden_shared", "hidden_own", "hidden_norm", "gates")


class RSSM(nn.Module):
    """The sequence model (`advance`), the dynamics predictor (`prior`) and the `posterior`.

    `h` is `[..., recurrent_size]`, and `z` is `[..., *latents.shape]`. In a loop over time, methods
    take `layers`, which are that step's faster copies from `unroll`.
    """

    def __init__(
        self,
        latents: Latents,
        recurrent_size: int,
        hidden_size: int,
        blocks: int,
        action_size: int,
        embedding_size: int,
    ) -> None:
        super().__init__()
        self.latents, self.blocks = latents, blocks
        z_size, block_size = math.prod(latents.shape), recurrent_size // blocks
        self.from_h = mlp(recurrent_size, hidden_size, 1)
        self.from_z = mlp(z_size, hidden_size, 1)
        self.from_action = mlp(action_size, hidden_size, 1)
        # One hidden layer in two parts: each block sees its slice of `h`, and all that is shared.
        fan_in = blocks * (block_size + 3 * hidden_size)
        self.hidden_own = BlockLinear(blocks, block_size, block_size, fan_in, bias=False)
        self.hidden_shared = Linear(3 * hidden_size, recurrent_size, fan_in=fan_in)
        self.hidden_norm = NormAct(recurrent_size)
        self.gates = BlockLinear(blocks, block_size, 3 * block_size)
        self.prior_logits = mlp(recurrent_size, hidden_size, 2, latents.n_logits)
        # Likewise, so that the part that does not depend on `h` is computed for all times at once.
        fan_in = recurrent_size + embedding_size
        self.from_embedding = Linear(embedding_size, hidden_size, fan_in=fan_in)
        self.posterior_own = Linear(recurrent_size, hidden_size, fan_in=fan_in, bias=False)
        self.posterior_logits = nn.Sequential(
            NormAct(hidden_size), Linear(hidden_size, latents.n_logits)
        )

    def advance(
        self, h: Tensor, z: Tensor, action: Tensor, layers: StepLayers | None = None
    ) -> Tensor:
        """The next `h`, `[batch, ...]`. `action` has been through `from_action`."""
        net: Any = self if layers is None else layers
        shared = torch.cat([net.from_h(h), net.from_z(z.flatten(-2)), action], -1)
        h = h.view(h.shape[0], self.blocks, -1)  # `len` would fix the batch size of an export
        x = net.hidden_shared(shared).view_as(h) + net.hidden_own(h)
        x = net.hidden_norm(x.flatten(-2)).view_as(h)
        proposal_and_reset, update = net.gates(x).float().split(2 * h.shape[-1], -1)
        candidate = tanh_(F.glu(proposal_and_reset))  # proposal * sigmoid(reset)
        return h.lerp(candidate, (update - 1).sigmoid_()).flatten(-2)

    def prior(self, h: Tensor) -> Tensor:
        return self.latents(self.prior_logits(h))

    def posterior(self, h: Tensor, evidence: Tensor, layers: StepLayers | None = None) -> Tensor:
        """The posterior over `z`. `evidence` is an embedding after `from_embedding`."""
        net: Any = self if layers is None else layers
        return self.latents(net.posterior_logits(net.posterior_own(h) + evidence))

    def imagination_layers(self) -> StepLayers:
        """The `layers` for every step of `imagine_row`. Their weights get no gradient."""
        return unroll(
            self._recurrent_layers_and("from_action", "prior_logits"), 1, 1, trainable=False
        )[0]

    def imagine_row(
        self, h: Tensor, z: Tensor, action: Tensor, layers: Any
    ) -> tuple[Tensor, Tensor]:
        h = self.advance(h, z, layers.from_action(action), layers)
        return h, self.latents.sample(self.latents(layers.prior_logits(h)))

    @compilable
    def observe_row(
        self,
        h: Tensor,
        z: Tensor,
        action: Tensor,
        evidence: Tensor,
        keep: Tensor,
        layers: StepLayers,
    ) -> tuple[Tensor, Tensor, Tensor]:
        h = self.advance(h * keep, z * keep[..., None], action, layers)
        posterior = self.posterior(h, evidence, layers)
        return h, self.latents.sample(posterior), posterior

    def observe(
        self, context: tuple[Tensor, Tensor], embeddings: Tensor, actions: Tensor, is_first: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`h`, `z` and the posterior for each of the rows `[time, batch, ...]`.

        `actions` are those taken from each row. The first row takes the state `context`, unless it
        starts an episode, where state and previous action are zeros.
        """
        keep = (~is_first).float()
        previous_actions = self.from_action(actions.roll(1, 0) * keep)
        modules = self._recurrent_layers_and("posterior_own", "posterior_logits")
        layers = unroll(modules, len(keep), keep.shape[1], trainable=torch.is_grad_enabled())
        # They need gradients as later states do, so that `observe_row` is compiled only once.
        h, z = (part.detach().requires_grad_() for part in context)
        states: list[tuple[Tensor, Tensor, Tensor]] = []
        for row in zip(
            previous_actions, self.from_embedding(embeddings), keep, layers, strict=True
        ):
            h, z, posterior = self.observe_row(h, z, *row)
            if not states:
                h, z = h.lerp(context[0], keep[0]), z.lerp(context[1], keep[0, ..., None])
            states.append((h, z, posterior))
        all_h, all_z, posteriors = map(torch.stack, zip(*states, strict=True))
        return all_h, all_z, posteriors

    def _recurrent_layers_and(self, *others: str) -> dict[str, nn.Module]:
        return {name: self.get_submodule(name) for name in (*_RECURRENT, *others)}


def features_of(h: Tensor, z: Tensor) -> Tensor:
    """The model state as one vector, which the heads, the actor and the critic read."""
    return torch.cat([h, z.flatten(-2)], -1)
