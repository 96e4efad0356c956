import pytest
import torch
from torch.testing import assert_close

from framework.algos.nets.returns import lambda_returns, replayed_returns


def columns(*environments):
    return torch.tensor(environments).T


def flags(**given):
    like = torch.zeros_like(next(iter(given.values())))
    keys = ("is_first", "terminated", "truncated")
    return {key: given.get(key, like).bool()[..., None] for key in keys}


def test_lambda_returns_mix_the_next_value_and_the_next_return():
    rewards, values = torch.tensor([99.0, 1, 2]), torch.tensor([99.0, 10, 20])
    returns = lambda_returns(rewards, values, torch.tensor([0.0, 0.5, 0.25]), 0.8)
    assert_close(returns, torch.tensor([1 + 0.5 * (0.2 * 10 + 0.8 * 7), 2 + 0.25 * 20]))


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        (["truncated"], [5.95, 5.5]),
        (["terminated"], [1.9, 1]),
        (["truncated", "terminated"], [1.9, 1]),
    ],
)
def test_a_time_limit_is_not_the_end(ends, expected):
    rows = flags(is_first=columns([1, 0, 0, 1, 0]), **dict.fromkeys(ends, columns([0, 0, 1, 0, 0])))
    rewards, values = columns([0.0, 1, 1, 0, 100]), columns([7.0, 7, 5, 7, 7])
    returns, mask = replayed_returns(rows, rewards, values, gamma=0.9, lmbda=1.0)
    assert_close(returns[:2], columns(expected).float())
    assert mask[:, 0].tolist() == [True, True, False, True]


def test_one_environments_end_does_not_leak_into_another():
    rows = flags(truncated=columns([0, 1], [0, 0]))
    rewards, values = columns([0.0, 1], [0.0, 1]), columns([0.0, 10], [0.0, 2])
    assert_close(replayed_returns(rows, rewards, values, 0.9, 0.95)[0], torch.tensor([[10, 2.8]]))


def test_a_return_stops_at_padding_and_at_an_unannounced_reset():
    rows = flags(is_first=columns([0, 0, 1], [0, 0, 0])) | {
        "_mask": columns([1, 1, 1], [1, 1, 0]) > 0
    }
    rewards, values = columns([0.0, 1, 50], [0.0, 1, 50]), columns([0.0, 2, 50], [0.0, 2, 50])
    returns, mask = replayed_returns(rows, rewards, values, 0.5, 1.0)
    assert returns[0].tolist() == [2, 2]
    assert mask.tolist() == [[True, True], [False, False]]
