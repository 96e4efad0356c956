"""`eval`, `load_policy` and the other commands take a run as it is, and leave it so."""

import errno
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import framework
from framework.cli import main
from tests.runs import COUNTING, metrics
from tests.toys import CountingAgent


class Scheduled(CountingAgent):
    def act(self, observation, state, explore):
        actions, state, extras = super().act(observation, state, explore)
        self.seen.append((explore, self.progress))
        return actions * self.progress, state, extras


SCHEDULED = [*COUNTING, f"algo._target_={__name__}.Scheduled", "env.id=Pendulum-v1"]


@pytest.mark.parametrize("source", ["transitions", "rollouts"])
def test_a_policy_has_the_progress_of_its_step_everywhere(source, seen, capsys):
    def progress(explore):
        return [value for kind, value in seen if kind is explore]

    words = [*SCHEDULED, f"algo.source={source}", "checkpoint.every=20", "env.max_episode_steps=7"]
    framework.train(words)
    undisturbed = progress(explore=True)
    seen.clear()
    run = framework.train([*words, "eval.every=20", "eval.episodes=1"])
    assert set(progress(explore=False)[1:]) == {0.5, 1}  # the first call only tries it out
    assert progress(explore=True) == undisturbed
    logged = {line["step"]: line["eval/return"] for line in metrics(run) if "eval/return" in line}
    for step, share in (20, 0.5), (40, 1):
        path = run / f"checkpoints/step_{step}"
        capsys.readouterr()
        assert main(["eval", str(path), "json=True"]) == 0
        assert json.loads(capsys.readouterr().out)["mean"] == logged[step]
        assert framework.load_policy(path)([1, 0, 0]) == 2 * share


@pytest.mark.slow
def test_an_exported_policy_has_it_too():
    run = framework.train([*SCHEDULED, "checkpoint.every=20"])
    framework.export_policy(run / "checkpoints/step_20", "policy.pt2")
    inputs = {"observation": torch.zeros(1, 3), "is_first": torch.ones(1, dtype=torch.bool)}
    policy = torch.export.load("policy.pt2").module()
    assert policy(inputs | {"state/age": torch.zeros(1, 1)})["action"].item() == 1


@pytest.fixture
def read_only(tmp_path):
    """A run that cannot be written to. Root ignores permissions, and needs a read-only mount."""
    run = framework.train([*COUNTING, "logger.every=10", f"run_dir={tmp_path / 'run'}"])
    if os.geteuid():
        lock, unlock = ["chmod", "-R", "a-w", run], ["chmod", "-R", "u+w", run]
    else:
        lock, unlock = ["mount", "--bind", "-o", "ro", run, run], ["umount", "--lazy", run]
    if subprocess.run(lock).returncode:
        pytest.skip("mounting is not allowed here")
    yield run
    subprocess.run(unlock, check=True)


def test_a_read_only_run(read_only, capsys):
    assert not os.access(read_only, os.W_OK)
    for words in [
        "eval run episodes=1",
        "inspect run verify=True",
        "plot run to=curve.png",
        "export run to=rows.npz",
        "checkpoint.resume_from=run run_dir=fork algo.total_steps=50",
        " ".join([*COUNTING, "checkpoint.init_from=run checkpoint.init_buffer=True"]),
    ]:
        assert main(words.split()) == 0, words
    assert Path("curve.png").exists()
    for words, message in [
        ("plot run", "add to=FILE.png"),
        ("export run to=run/rows.npz", "Cannot export run to run/rows.npz"),
        ("checkpoint.resume_from=run algo.total_steps=50", "another run_dir"),
    ]:
        capsys.readouterr()
        assert main(words.split()) != 0
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["inspect", "plot"])
def test_a_file_that_cannot_be_read(command, monkeypatch, capsys):
    def deny(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    Path("run").mkdir()
    Path("run/metrics.jsonl").touch()
    monkeypatch.setattr(Path, "read_bytes", deny)
    assert main([command, "run"]) == 1
    assert "Cannot read run/metrics.jsonl" in capsys.readouterr().err
