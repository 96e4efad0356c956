"""Running statistics, kept as buffers so that they travel with the weights."""

import torch
from torch import Tensor, nn

_CLIP = 10.0


class Normalizer(nn.Module):
    """Standardizes `[..., size]`. Only `observe` changes the statistics, so acting never does."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def observe(self, values: Tensor) -> None:
        """Merge `[batch, size]` into the statistics."""
        if len(values):
            self.count += len(values)
            share, shift = len(values) / self.count, values.mean(0) - self.mean
            self.mean += share * shift
            self.variance.lerp_(values.var(0, correction=0) + (1 - share) * shift.square(), share)

    def forward(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean)

    def scale(self, values: Tensor) -> Tensor:
        return (values * (self.variance + 1e-8).rsqrt()).clamp(-_CLIP, _CLIP)


class RewardScaler(nn.Module):
    """Divides rewards by the spread of their discounted sum so far in the episode."""

    def __init__(self) -> None:
        super().__init__()
        self.sums = Normalizer(1)
        self.running = torch.zeros(0, 1)  # for each environment

    def forward(self, rewards: Tensor, is_first: Tensor, gamma: float) -> Tensor:
        """Both are a rollout's `[steps + 1, n_envs, 1]`, whose first row the last one counted."""
        running = self.running.to(rewards)
        if running.shape != rewards.shape[1:]:
            running = torch.zeros_like(rewards[0])
        history = []
        for reward, carried in zip(rewards[1:], gamma * ~is_first[1:], strict=True):
            running = reward + carried * running
            history.append(running)
        self.running = running
        self.sums.observe(torch.stack(history)[~is_first[1:, :, 0]])
        return self.sums.scale(rewards)

    def get_extra_state(self) -> list[list[float]]:
        return self.running.tolist()  # not a buffer, as the number of environments may change

    def set_extra_state(self, state: list[list[float]]) -> None:
        self.running = torch.tensor(state).view(-1, 1)
