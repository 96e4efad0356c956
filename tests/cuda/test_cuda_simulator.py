"""A batched torch simulator on the GPU, beside its agent."""

import pytest
import torch

import framework
from framework.config.command import Command
from framework.envs.implementations.batched import BatchedEnvs
from tests.runs import TINY, differences, halfway

POINT_MASS = ["env=point_mass", "env.num_envs=4", "env.max_episode_steps=5"]


def test_steps_and_autoresets_never_synchronize():
    envs = BatchedEnvs(Command(["exp=ppo", *POINT_MASS]).config(), 0, torch.device("cuda"))
    actions = torch.ones(4, 2, device="cuda")
    envs.step(actions)  # the reset, which moves the spaces' constants to the device
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps = [envs.step(actions) for _ in range(12)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(column.is_cuda for step in steps for column in step.rows.values())
    assert sum(step.rows["is_first"].sum() for step in steps) >= 8


@pytest.mark.parametrize(("algo", "words"), [("ppo", []), ("sac", ["buffer.device=cuda"])])
def test_a_run_resumes_exactly(algo, words, capsys):
    saves = "algo.total_steps=150", "checkpoint.every=70", "checkpoint.keep_last=null"
    whole = framework.train([*TINY[algo], *POINT_MASS, *saves, *words, "fabric.accelerator=cuda"])
    assert differences(whole, framework.train([halfway(whole)])) == []
    assert "not exact" not in capsys.readouterr().err
