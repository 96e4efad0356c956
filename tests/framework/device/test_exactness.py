"""The settings for devices: what they turn on, and what a resume says when they change."""

from typing import ClassVar

import gymnasium as gym
import pytest
import torch

import framework
from framework.algos.sac import SAC
from framework.config.command import Command
from framework.device import exactness
from framework.distributed import fabrics
from framework.state import randomness
from tests.runs import ROOT, TINY

SHORT = [*TINY["sac"], "algo.total_steps=40"]


def said_on_resuming(run, capsys, *changes):
    capsys.readouterr()
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=104", *changes])
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("fabric.precision=bf16-mixed", "fabric.precision was 32-true, and is bf16-mixed"),
        ("num_threads=2", "num_threads was 1, and is 2"),
    ],
)
def test_a_resume_names_the_setting_that_makes_it_round_differently(
    change, reason, trained, capsys
):
    try:
        assert f"not exact: {reason}." in said_on_resuming(trained(*SHORT), capsys, change)
    finally:
        torch.set_num_threads(1)


def test_a_resume_names_a_version_that_changed(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(gym, "__version__", "0.1")
        run = framework.train(SHORT)
    assert "not exact: Gymnasium was 0.1, and is 1." in said_on_resuming(run, capsys)


def test_on_the_cpu_a_resume_is_exact_whatever_the_settings_for_gpus(capsys):
    run = framework.train([*SHORT, "deterministic=False"])
    changes = "fabric.precision=auto", "algo.compile=auto", "algo.graphs=False"
    assert "Warning" not in said_on_resuming(run, capsys, *changes)


def test_a_released_checkpoint_lists_no_new_key_as_changed(capsys):
    said = said_on_resuming(ROOT / "tests" / "released" / "sac", capsys)
    assert "not exact: an earlier release wrote the checkpoint" in said
    assert "null ->" not in said


@pytest.mark.parametrize("is_on", [True, False])
def test_a_gpus_kernels_are_chosen_for_the_run_alone(is_on):
    def switches():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    config = Command([*SHORT, f"deterministic={is_on}"]).config()
    with exactness.choosing_kernels(config, torch.device("cuda")):
        assert switches() == (is_on, not is_on)
    assert switches() == (False, False)


def test_the_generator_of_mps_is_saved_and_restored(monkeypatch):
    """With a stand-in for the device."""
    states = [torch.tensor([1], dtype=torch.uint8)]
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: states[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", states.append)
    with randomness.preserved():
        states.append(states[0] + 1)
    assert states == [1, 2, 1]


@pytest.mark.parametrize(("generation", "expected"), [(7, "32-true"), (8, "bf16-mixed")])
def test_auto_precision_is_bfloat16_on_a_gpu_that_has_it(generation, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert fabrics._fastest_precision("cuda", [0]) == expected
    assert fabrics._fastest_precision("cpu", 1) == "32-true"


class NotesAutocast(gym.Wrapper):
    seen: ClassVar = set()

    def step(self, action):
        self.seen.add(torch.is_autocast_enabled("cpu"))
        return super().step(action)


def test_environments_never_step_under_autocast():
    wrapper = f"env.wrappers=[{{_target_:{__name__}.NotesAutocast}}]"
    framework.train([*SHORT, wrapper, "fabric.precision=bf16-mixed", "eval.episodes=1"])
    assert NotesAutocast.seen == {False}


class TooLarge(SAC):
    def update(self, batch):
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 9 GiB. GPU 0 has 8 GiB of which 1 GiB is free. "
            "And much more."
        )


def test_a_lack_of_memory_is_a_short_message_with_what_helps():
    with pytest.raises(framework.FrameworkError) as error:
        framework.train([*SHORT, f"algo._target_={__name__}.TooLarge"])
    assert "1 GiB is free. These need less: a lower algo.per_rank_batch_size" in str(error.value)


def test_graphs_that_are_asked_for_on_the_cpu_get_a_warning(capsys):
    framework.train([*SHORT, "algo.graphs=True"])
    assert "'algo.graphs' has no effect on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["algo.graphs", "algo.compile"])
def test_a_wrong_value_is_told_of_auto(key):
    with pytest.raises(framework.ConfigError, match=r"True or False.*It may also be auto"):
        framework.train([*SHORT, f"{key}=Auto"])
