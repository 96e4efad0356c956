"""Samples actions in NumPy, as on a small batch torch's dispatch costs more than the arithmetic."""

import numpy as np
import torch
from torch import Tensor

from .distributions import Choices
from .kernels import uses_cpu_kernels
from .layers import Ensemble, Linears

_MOST_PRODUCTS = 2**17  # in one layer; beyond it, NumPy's BLAS would start threads of its own


class NumpyActor:
    """The actor of `ActorCritic`, which is the first network of an `Ensemble` with tanh."""

    def __init__(self, networks: Ensemble, n_continuous: int, choices: Choices) -> None:
        self._layers = [layer for layer in networks.layers if isinstance(layer, Linears)]
        self._n_continuous = n_continuous
        self._choices, self._is_padded = choices.shape, choices.padding is not None
        self._most_rows = _MOST_PRODUCTS // max(layer.weight[0].numel() for layer in self._layers)

    def supports(self, features: Tensor) -> bool:
        """Whether `sample` is right for these features, and faster than torch."""
        is_plain = (
            uses_cpu_kernels(features) and features.dtype == torch.float32 and not self._is_padded
        )
        return is_plain and features.shape[0] <= self._most_rows and not torch.is_grad_enabled()

    def sample(
        self, features: Tensor, log_std: Tensor | None, mask: Tensor | None = None
    ) -> Tensor:
        x, n, parts = features.numpy(), self._n_continuous, []
        for depth, layer in enumerate(self._layers):
            weight, bias = layer.weight.numpy()[0], layer.bias.numpy()[0]
            x = (np.tanh(x) if depth else x).dot(weight.T) + bias.T
        if log_std is not None:
            # NumPy draws normals in pairs, and an environment in this process would discard the
            # cached second one. So the noise comes from torch.
            parts.append(x[:, :n] + np.exp(log_std.numpy()) * torch.randn(len(x), n).numpy())
        if self._choices[0]:
            logits = x[:, n:] if mask is None else np.where(mask.numpy(), x[:, n:], -np.inf)
            logits = logits.reshape(-1, *self._choices)
            parts.append((logits + np.random.gumbel(size=logits.shape)).argmax(-1))
        return torch.from_numpy(np.concatenate(parts, -1, dtype=np.float32))
