"""The adapters of ManiSkill, Isaac Lab and mjlab, on stand-ins for them."""

import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

import framework
from framework import ConfigError
from framework.cli import main
from framework.config.command import Command
from framework.device.transfer import to_arrays
from framework.envs.batched.autoreset import Autoreset
from framework.envs.batched.simulator import Simulator
from tests import stand_in_simulators
from tests.runs import TINY, metrics
from tests.simulators import length_of, made_by
from tests.stand_in_simulators import Counting

TERMINATING = "env.kwargs.ignore_terminations=False"
PRESETS = {
    "maniskill": ("state", ["env=maniskill", TERMINATING]),
    "isaaclab": ("policy", ["env=isaaclab"]),
    "mjlab": ("actor", ["env=mjlab"]),
}


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    stand_in_simulators.install(monkeypatch)


def simulator(*words, device="cpu"):
    config = Command(["exp=ppo", *words]).config().env
    return closing(Simulator(config, 0, torch.device(device), render=False))


def play(*words, push=0.0):
    """The rows and last rows of twelve steps of five members."""
    with simulator(*words, "env.num_envs=5") as built:
        members, actions = Autoreset(built), torch.full((5, built.spaces.actions.size), push)
        members.reset(0)
        return [members.step(actions) for _ in range(12)]


@pytest.mark.parametrize("suite", PRESETS)
def test_rows_hold_the_true_final_observations_and_only_the_policys_group(suite):
    key, words = PRESETS[suite]
    for step, expected in zip(play(*words, push=5.0), play(*made_by("Many")), strict=True):
        for rows, wanted in zip(step[:2], expected[:2], strict=True):
            wanted[key] = wanted.pop("state")
            np.testing.assert_equal(to_arrays(rows), to_arrays(wanted))
    assert Counting.built[0].largest_push == 1


@pytest.mark.parametrize("suite", PRESETS)
def test_a_policy_is_trained_evaluated_and_filmed(suite, capsys):
    evaluating = "eval.episodes=5", "env.capture_video=True", "env.num_envs=5"
    run = framework.train([*TINY["ppo"], *PRESETS[suite][1], *evaluating, "algo.total_steps=80"])
    assert "could not be built" not in capsys.readouterr().err
    assert metrics(run)[-1]["eval/length"] == pytest.approx(np.mean(length_of(np.arange(5))))
    (video,) = run.glob("videos/*.gif")
    with Image.open(video) as film:
        assert film.size == (6, 8)
    assert [task.is_closed for task in Counting.built] == [True] * (1 + (suite == "maniskill"))
    assert main(["eval", str(run), "episodes=2", f"video={run}/again.gif"]) == 0


@pytest.mark.parametrize("suite", ["isaaclab", "mjlab"])
def test_a_seed_reaches_the_simulator_and_leaves_the_agents_generator_alone(suite):
    before = torch.get_rng_state()
    with simulator(f"env={suite}", "env.obs_keys=[critic]") as built:
        first, again, other = (built.reset(seed)["critic"] for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("suite", ["isaaclab", "mjlab"])
def test_the_tasks_own_config_can_be_changed(suite):
    with simulator(f"env={suite}", "env.kwargs.cfg.rewards.alive.weight=3"):
        assert Counting.built[0].cfg.rewards["alive"].weight == 3
    with pytest.raises(ConfigError, match=r"'env.kwargs.cfg.rewards.alve' is no .* mean 'alive'"):
        simulator(f"env={suite}", "env.kwargs.cfg.rewards.alve.weight=3")


def test_maniskill_plays_on_after_a_success_unless_told_otherwise():
    steps = play("env=maniskill")
    assert not any(step.last_rows["terminated"].any() for step in steps)
    success = play("env=maniskill", TERMINATING)[length_of(1) - 1]
    assert success.last_rows["terminated"][1] and success.episode["info/success"][1] == 1


def test_maniskill_simulates_on_the_ranks_own_gpu():
    with simulator("env=maniskill", device="cuda:1"):
        expected = {"sim_backend": "physx_cuda:1", "render_backend": "cuda:1"}
        assert Counting.built[0].backends == expected


@pytest.mark.parametrize(
    ("suite", "wrong", "right"),
    [
        ("maniskill", "PickCub-v1", "PickCube-v1"),
        ("isaaclab", "Isaac-Cartpole", "Isaac-Cartpole-v0"),
        ("mjlab", "Mjlab-Velocity-Flat-Go1", "Mjlab-Velocity-Flat-Unitree-Go1"),
    ],
)
def test_an_unknown_task_is_named_beside_the_nearest(suite, wrong, right):
    with pytest.raises(ConfigError, match=f"has no task '{wrong}'. Did you mean '{right}'"):
        simulator(f"env={suite}", f"env.id={suite}/{wrong}")


@pytest.mark.parametrize(
    ("suite", "module", "message"),
    [
        ("maniskill", "mani_skill", "needs the package mani_skill"),
        ("isaaclab", "isaaclab_tasks", "needs the package isaaclab_tasks"),
        ("mjlab", "mjlab", "needs the package mjlab"),
        ("envpool", "envpool", r"sheeprl-buffers\[envpool\]"),
        ("atari_batched", "ale_py", r"sheeprl-buffers\[atari\]"),
    ],
)
def test_a_missing_package_is_named(suite, module, message, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=message):
        simulator(f"env={suite}")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("env.vector=False", "Set env.vector=True"),
        ("env.max_episode_steps=5", "keeps its own time limit"),
    ],
)
def test_what_an_adapter_cannot_do_is_refused(word, message):
    with pytest.raises(ConfigError, match=message):
        framework.train([*TINY["ppo"], "env=mjlab", word])
