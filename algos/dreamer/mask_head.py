"""The part of the world model that predicts `env.action_mask`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from framework.agent import Tensors
from framework.spaces.masks import ActionMask
from framework.spaces.observations import MASK

from .layers import mlp


class MaskHead(nn.Module):
    """Keeps imagined actions legal. The model has never seen what an illegal one would do."""

    def __init__(self, mask: ActionMask, feature_size: int, width: int) -> None:
        super().__init__()
        self._mask = mask
        self.network = mlp(feature_size, width, 1, mask.size)

    def losses(self, features: Tensor, batch: Tensors) -> Tensors:
        """The cross-entropy of each row's mask. That of an episode's last row means nothing."""
        logits, is_last = self.network(features).float(), batch["terminated"] | batch["truncated"]
        errors = F.binary_cross_entropy_with_logits(logits, batch[MASK].float(), reduction="none")
        return {MASK: (errors * ~is_last).sum(-1)}

    @torch.no_grad()
    def sample(self, features: Tensor) -> Tensor:
        """Masks `[batch, options]`. One that would allow nothing allows everything."""
        chances = self.network(features).float().sigmoid()
        masks = torch.rand_like(chances) < chances
        return masks | self._mask.allows_nothing(masks)
