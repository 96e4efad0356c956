"""The recurrent state-space model: a deterministic state `h` and categorical latents `z`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..distributions import sample_categorical
from .layers import BlockLinear, NormAct, mlp


class RSSM(nn.Module):
    """`h` is `[..., recurrent_size]`, and `z` is one-hot `[..., latents, classes]`."""

    def __init__(
        self,
        *,
        recurrent_size: int,
        hidden_size: int,
        latents: int,
        classes: int,
        blocks: int,
        unimix: float,
        action_size: int,
        embedding_size: int,
    ) -> None:
        super().__init__()
        self.blocks, self.unimix, self.z_shape = blocks, unimix, (latents, classes)
        z_size, block_size = latents * classes, recurrent_size // blocks
        self.from_h = mlp(recurrent_size, hidden_size, 1)
        self.from_z = mlp(z_size, hidden_size, 1)
        self.from_action = mlp(action_size, hidden_size, 1)
        self.hidden = BlockLinear(blocks, block_size + 3 * hidden_size, block_size)
        self.hidden_norm = NormAct(recurrent_size)
        self.gates = BlockLinear(blocks, block_size, 3 * block_size)
        self.prior_logits = mlp(recurrent_size, hidden_size, 2, z_size)
        self.posterior_logits = mlp(recurrent_size + embedding_size, hidden_size, 1, z_size)

    def advance(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        """The next `h`, `[batch, ...]`. `action` has been through `from_action`."""
        shared = torch.cat([self.from_h(h), self.from_z(z.flatten(-2)), action], -1)
        h = h.unflatten(-1, (self.blocks, -1))
        x = self.hidden(torch.cat([h, shared[:, None].expand(-1, self.blocks, -1)], -1))
        x = self.hidden_norm(x.flatten(-2)).view_as(h)
        reset, candidate, update = self.gates(x).float().chunk(3, -1)
        candidate = torch.tanh(reset.sigmoid() * candidate)
        return h.lerp(candidate, torch.sigmoid(update - 1)).flatten(-2)

    def prior(self, h: Tensor) -> Tensor:
        return self._probs(self.prior_logits(h))

    def posterior(self, h: Tensor, embedding: Tensor) -> Tensor:
        return self._probs(self.posterior_logits(torch.cat([h, embedding], -1)))

    def one_hot(self, classes: Tensor) -> Tensor:
        return F.one_hot(classes.long(), self.z_shape[1]).float()

    def sample(self, probs: Tensor) -> Tensor:
        """A one-hot `z`, through which gradients pass straight to the probabilities."""
        z = self.one_hot(sample_categorical(probs))
        return z + (probs - probs.detach()) if probs.requires_grad else z

    def observe(
        self, context: tuple[Tensor, Tensor], embeddings: Tensor, actions: Tensor, is_first: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`h`, `z` and the posterior for each of the rows `[time, batch, ...]`.

        `actions` are those taken from each row. The first row takes the state `context`, unless it
        starts an episode, where state and previous action are zeros.
        """
        keep = (~is_first).float()
        previous_actions = self.from_action(actions.roll(1, 0) * keep)
        h, z = context
        states = []
        for t, (embedding, action) in enumerate(zip(embeddings, previous_actions, strict=True)):
            h = self.advance(h * keep[t], z * keep[t, ..., None], action)
            probs = self.posterior(h, embedding)
            z = self.sample(probs)
            if t == 0:
                h, z = h.lerp(context[0], keep[0]), z.lerp(context[1], keep[0, ..., None])
            states.append((h, z, probs))
        all_h, all_z, all_probs = map(torch.stack, zip(*states, strict=True))
        return all_h, all_z, all_probs

    def _probs(self, logits: Tensor) -> Tensor:
        probs = logits.float().unflatten(-1, self.z_shape).softmax(-1)
        return (1 - self.unimix) * probs + self.unimix / self.z_shape[1]


def kl_divergence(p: Tensor, q: Tensor, free_nats: float) -> Tensor:
    """KL(p || q) of `[..., latents, classes]`, summed over the latents and then floored."""
    return (p * (p / q).log()).sum((-2, -1)).clamp(min=free_nats)
