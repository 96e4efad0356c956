import json

import pytest

import framework
import sheeprl_buffers
from framework.checkpoint.checkpoint_folder import find_checkpoint, list_checkpoints
from framework.cli import main
from sheeprl_buffers.snapshot import Snapshot
from tests.runs import COUNTING, files


@pytest.fixture
def inspect(capsys):
    def report(path, *options, status=0):
        capsys.readouterr()
        assert main(["inspect", str(path), "json=True", *options]) == status
        return json.loads(capsys.readouterr().out)

    return report


@pytest.mark.parametrize("buffer", ["replay", "episode"])
def test_a_run_its_checkpoint_and_its_snapshot(buffer, inspect, monkeypatch, capsys):
    run = framework.train([*COUNTING, f"buffer={buffer}", "algo.total_steps=23"])
    before, read, rows = files(run), set(), Snapshot.rows
    monkeypatch.setattr(Snapshot, "rows", lambda self, key: read.add(key) or rows(self, key))
    checkpoint = run / "checkpoints" / "step_23"
    reports = [inspect(path) for path in (run, checkpoint, checkpoint / "buffer_0")]
    assert [report["kind"] for report in reports] == ["run", "checkpoint", "snapshot"]
    assert read == {"terminated", "truncated"}
    assert (reports[0]["step"], reports[1]["algorithm"]) == (23, "tests.toys.CountingAgent")
    assert reports[0]["bytes"] == sum(map(len, before.values()))
    for report in reports:
        (described,) = report["buffers"]
        assert (described["rows"], described["episodes"], described["capacity"]) == (28, 4, 2000)
        assert described["columns"]["state"] == {"shape": [1], "dtype": "float32"}
    assert main(["inspect", str(run)]) == 0
    assert "28 of 2,000 rows, 4 ended episodes" in capsys.readouterr().out
    assert files(run) == before


@pytest.mark.parametrize(
    ("option", "verdict"),
    [
        ("env.id=tests.toys:Saveable-v0", "yes"),
        ("seed=0", "likely"),
        ("buffer.checkpoint=False", "no"),
        ("checkpoint.replay_limit=2", "no"),
    ],
)
def test_it_foretells_whether_a_resume_is_exact(option, verdict, inspect, capsys):
    run = framework.train([*COUNTING, "env.id=Acrobot-v1", option, "algo.total_steps=23"])
    assert inspect(run)["exact_resume"] == verdict
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=24"])
    assert ("not exact" in capsys.readouterr().err) == (verdict == "no")


def test_verifying_finds_a_bad_block_in_any_checkpoint(inspect, trained):
    run = trained(*COUNTING, "checkpoint.every=20")
    assert inspect(run, "verify=True")["verified"]
    older = list_checkpoints(run / "checkpoints")[0]
    block = older / "buffer_0" / "blocks" / Snapshot(older / "buffer_0").columns["state"].names[0]
    block.write_bytes(b"rot")
    assert not inspect(run)["verified"]
    for path in (run, older, older / "buffer_0"):
        (damage,) = inspect(path, "verify=True", status=1)["damage"]
        assert block.name in damage
    assert inspect(find_checkpoint(run).path, "verify=True")["damage"] == []


def test_damage_that_shows_without_verifying_is_reported_too(inspect, trained):
    run = trained(*COUNTING, "checkpoint.every=20")
    older, newest = list_checkpoints(run / "checkpoints")[-2:]
    (newest / "state.pt").write_bytes(b"rot")
    report = inspect(run, status=1)
    assert f"step_{report['step']}" == older.name
    assert [newest.name in fault for fault in report["damage"]] == [True]


def test_an_empty_snapshot_and_other_folders(inspect, tmp_path, capsys, trained):
    sheeprl_buffers.ReplayBuffer(5).save("empty")
    assert inspect("empty")["buffers"][0]["rows"] == 0
    assert main(["inspect", str(tmp_path)]) == 1
    assert "holds no checkpoint" in capsys.readouterr().err
    trained(*COUNTING, to="sweep/a")
    assert main(["inspect", "sweep"]) == main(["eval", "sweep"]) == 1
    assert capsys.readouterr().err.count("folder of runs. Name one, such as sweep/a.") == 2
    assert inspect("sweep/a/checkpoints")["kind"] == "checkpoint"
