"""Computes λ-returns along stored rows or imagined states."""

import torch
from torch import Tensor


def lambda_returns(
    rewards: Tensor, values: Tensor, discounts: Tensor, lambdas: Tensor | float
) -> Tensor:
    """The λ-return from every row but the last: `[time, ...]` in, `[time - 1, ...]` out.

    A row's reward, discount and λ describe the step that led to it. A discount of 0 there ends the
    return, and a λ of 0 bootstraps it from that row's value.
    """
    carried = (discounts * lambdas)[1:]
    own = rewards[1:] + (discounts[1:] - carried) * values[1:]
    returns = [values[-1]]
    for own_part, share in zip(own.unbind()[::-1], carried.unbind()[::-1], strict=True):
        returns.append(torch.addcmul(own_part, share, returns[-1]))
    return torch.stack(returns[:0:-1])


def replayed_returns(
    rows: dict[str, Tensor], rewards: Tensor, values: Tensor, gamma: float, lmbda: float
) -> tuple[Tensor, Tensor]:
    """λ-returns along stored rows `[time, batch]`, and a mask of the rows where a step starts.

    Truncation bootstraps from the final observation, and termination does not.
    """
    terminated = rows["terminated"][..., 0].bool()
    is_last = terminated | rows["truncated"][..., 0].bool()
    is_last[:-1] |= rows["is_first"][1:, :, 0].bool()
    if "_mask" in rows:
        is_last[:-1] |= ~rows["_mask"][1:]
        is_last |= ~rows["_mask"]
    returns = lambda_returns(rewards, values, gamma * ~terminated, lmbda * ~is_last)
    return returns, ~is_last[:-1]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
