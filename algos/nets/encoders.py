"""Encodes a dict of vectors and images as one feature vector, for every algorithm."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
Network = tuple[nn.Module, int]  # with the size of its output


def split_keys(shapes: Mapping[str, Shape]) -> tuple[list[str], list[str]]:
    """The keys of the vectors, and those of the images."""
    images = [key for key, shape in shapes.items() if len(shape) == 3]
    return [key for key in shapes if key not in images], images


def unchanged(size: int) -> Network:
    """The vector network that passes its input on."""
    return nn.Identity(), size


def small_cnn(shape: Shape, size: int = 512) -> Network:
    """The network of the DQN paper, or one with finer kernels for images too small for it."""
    height, width, channels = shape
    is_large = min(height, width) >= 36
    kernels = [(8, 4, 0), (4, 2, 0), (3, 1, 0)] if is_large else [(3, 1, 1), (3, 2, 1), (3, 2, 1)]
    layers: list[nn.Module] = []
    for depth, (kernel, stride, padding) in zip((32, 64, 64), kernels, strict=True):
        layers += [nn.Conv2d(channels, depth, kernel, stride, padding), nn.ReLU()]
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        channels = depth
    head = nn.Flatten(), nn.Linear(height * width * channels, size), nn.ReLU()
    return nn.Sequential(*layers, *head), size


def bounded_cnn(shape: Shape, size: int = 50) -> Network:
    """`small_cnn` with few features, all in [-1, 1], so that an action beside them still counts."""
    *layers, _ = small_cnn(shape, size)[0].children()
    return nn.Sequential(*layers, nn.LayerNorm(size), nn.Tanh()), size


class Encoder(nn.Module):
    """Encodes observations `{key: [..., *shape]}` as features `[..., size]`.

    All vectors go through one network together, and each image through one of its own, which gets
    `[batch, channels, height, width]` in [-0.5, 0.5].
    """

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        vector_network: Callable[[int], Network] = unchanged,
        image_network: Callable[[Shape], Network] = small_cnn,
    ) -> None:
        super().__init__()
        self.vector_keys, self.image_keys = split_keys(shapes)
        self.vectors: nn.Module = nn.Identity()
        self.size = 0
        if self.vector_keys:
            self.vectors, self.size = vector_network(sum(shapes[k][0] for k in self.vector_keys))
        networks = [image_network(shapes[key]) for key in self.image_keys]
        self.images = nn.ModuleList(network for network, _ in networks)
        self.size += sum(size for _, size in networks)
        is_plain = len(shapes) == len(self.vector_keys) == 1 and type(self.vectors) is nn.Identity
        self._plain_key = self.vector_keys[0] if is_plain else None

    def join_vectors(self, observation: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """Concatenates the observation's vectors, as the vector network gets them."""
        return _join([observation[prefix + key] for key in self.vector_keys])

    def forward(self, observation: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """With `prefix="next_"`, encodes a transition's next observation."""
        if self._plain_key:
            return observation[prefix + self._plain_key]
        parts = [self.vectors(self.join_vectors(observation, prefix))] if self.vector_keys else []
        for key, network in zip(self.image_keys, self.images, strict=True):
            image = observation[prefix + key]
            pixels = image.reshape(-1, *image.shape[-3:]).permute(0, 3, 1, 2) / 255 - 0.5
            parts.append(network(pixels).reshape(*image.shape[:-3], -1))
        return _join(parts)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
