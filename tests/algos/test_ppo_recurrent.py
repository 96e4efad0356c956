import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import framework
from framework.algos.ppo_recurrent import RecurrentPPO
from tests.algos.batches import agent_of
from tests.runs import TINY


def test_the_memory_follows_the_gru_and_an_episodes_start_clears_it():
    agent = agent_of(*TINY["ppo_recurrent"], "algo.recurrent_size=1")
    with torch.no_grad():  # both gates are 1/2, and the candidate is tanh of the first input
        for parameter in agent.cell.parameters():
            parameter.zero_()
        agent.cell.weight_ih[2, 0] = 1
    encoded = tensor([[math.atanh(0.5), 0]]).expand(3, 2)
    is_first = tensor([False, False, True]).view(3, 1, 1)
    memories = agent.unroll_gru(encoded, tensor([[0.9]]), is_first)
    assert_close(memories[:, 0], tensor([0.7, 0.6, 0.25]))


def test_each_epoch_has_every_step_once_in_sequences_of_one_environment():
    sizes = "rollout_steps=5", "per_rank_sequence_length=2", "per_rank_batch_size=8"
    agent = agent_of(*TINY["ppo_recurrent"], *(f"algo.{size}" for size in sizes))
    order = agent.order(15, torch.device("cpu"))  # step i is time i // 3 of environment i % 3
    assert order.shape == (6, 6)
    for epoch in order.chunk(2):
        pairs = sorted(map(tuple, epoch.view(-1, 2, 3).mT.flatten(0, 1).tolist()))
        whole = [(first, first + 3) for first in (0, 1, 2, 6, 7, 8)]
        assert pairs == [*whole, (12, 15), (13, 15), (14, 15)]


def test_training_sees_the_memory_that_acted(monkeypatch):
    """Before its first step, an update must find each stored action as likely as it was."""
    ratios, loss = [], RecurrentPPO.loss

    def note_ratio(self, steps, *coefficients):
        result = loss(self, steps, *coefficients)
        ratios.append(result[1][-1].abs().max().item())
        return result

    monkeypatch.setattr(RecurrentPPO, "loss", note_ratio)
    whole = "per_rank_batch_size=64", "per_rank_sequence_length=5", "total_steps=150", "lr=0.05"
    framework.train([*TINY["ppo_recurrent"], *(f"algo.{word}" for word in whole)])
    assert len(ratios) >= 8
    assert max(ratios[::2]) < 1e-5
    assert min(ratios[1::2]) > 1e-3


def test_a_sequence_longer_than_the_rollout_is_refused():
    with pytest.raises(framework.ConfigError, match=r"per_rank_sequence_length' \(17\) is more"):
        framework.train([*TINY["ppo_recurrent"], "algo.per_rank_sequence_length=17"])
