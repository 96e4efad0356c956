"""Puts the network that `algo.encoder` names in the place of an algorithm's encoder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from framework.config.targets import Factory
from framework.distributed.ranks import Ranks
from framework.errors import ConfigError

from .encoders import Encoder, Network, Shape, unchanged


class OwnEncoder(Encoder):
    """A user's `network`, which always gets `{key: [batch, *shape]}`, with images as uint8.

    `vector_network` may normalize the vectors first, and must keep their size. Any part of the
    network whose parameters are all frozen stays in evaluation mode.
    """

    def __init__(
        self,
        factory: Factory,
        shapes: Mapping[str, Shape],
        vector_network: Callable[[int], Network] = unchanged,
    ) -> None:
        super().__init__(shapes, vector_network, lambda shape: unchanged(0))
        self.shapes = dict(shapes)
        self.network = factory(dict(shapes))
        self.size = self._checked_size(f"'{factory.key}': {factory.target}")
        self.train()

    def forward(self, observation: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """With `prefix="next_"`, encodes a transition's next observation."""
        key, shape = next(iter(self.shapes.items()))
        leading = observation[prefix + key].shape[: -len(shape)]
        rows = {k: observation[prefix + k].reshape(-1, *shape) for k, shape in self.shapes.items()}
        if not isinstance(self.vectors, nn.Identity):
            sizes = [self.shapes[key][0] for key in self.vector_keys]
            vectors = self.vectors(self.join_vectors(rows)).split(sizes, -1)
            rows |= dict(zip(self.vector_keys, vectors, strict=True))
        copies = {key: row.clone() for key, row in rows.items()}  # it may scale them in place
        return self.network(copies).reshape(*leading, self.size)

    def train(self, mode: bool = True) -> Self:
        self.training = self.vectors.training = mode
        self.network.train(mode and not _is_frozen(self.network))
        if self.network.training:
            for part in _frozen_parts(self.network):
                part.eval()
        return self

    @torch.no_grad()
    def _checked_size(self, name: str) -> int:
        """Tries the network on a blank batch, which also gives lazy layers their shapes."""
        if not isinstance(self.network, nn.Module):
            raise ConfigError(f"{name} must make a torch.nn.Module, not {type(self.network)}.")
        blank = {
            key: torch.zeros(2, *shape, dtype=torch.uint8 if key in self.image_keys else None)
            for key, shape in self.shapes.items()
        }
        self.network.eval()
        features = self.network(blank)
        is_tensor = isinstance(features, Tensor)
        if not (is_tensor and features.is_floating_point() and features.shape[:-1] == (2,)):
            found = f"{features.dtype} {list(features.shape)}" if is_tensor else type(features)
            raise ConfigError(
                f"{name} must return floats [batch, size]. For a batch of 2, it returns {found}."
            )
        size = features.shape[1]
        if (declared := getattr(self.network, "size", size)) != size:
            raise ConfigError(f"{name} has size={declared}, but returns {size} features.")
        return size


@contextmanager
def as_when_acting(encoder: Encoder) -> Iterator[None]:
    """Meanwhile, a user's encoder uses no dropout, and no statistics of the batch."""
    switches = isinstance(encoder, OwnEncoder) and encoder.training
    if switches:
        encoder.eval()
    try:
        yield
    finally:
        if switches:
            encoder.train()


@torch.no_grad()
def share_buffers(encoder: Encoder, ranks: Ranks, target: Encoder | None = None) -> None:
    """Gives all ranks, and a target network, the statistics of rank 0's batch norms and the like.

    A checkpoint holds only those, so a resume would otherwise change the other ranks.
    """
    if isinstance(encoder, OwnEncoder) and not _is_frozen(encoder.network):
        ranks.broadcast(encoder.network.buffers())
        if isinstance(target, OwnEncoder):
            for old, new in zip(target.network.buffers(), encoder.network.buffers(), strict=True):
                old.copy_(new)


def _is_frozen(module: nn.Module) -> bool:
    """Whether it has parameters, and none of them learns."""
    learns = [parameter.requires_grad for parameter in module.parameters()]
    return bool(learns) and not any(learns)


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    for part in module.children():
        yield from [part] if _is_frozen(part) else _frozen_parts(part)
