"""Checkpoints that are written while training goes on."""

import errno
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import framework
from framework import CheckpointError, FrameworkError
from framework.checkpoint import background, checkpoint_folder
from framework.checkpoint.background import BackgroundCheckpoints
from framework.checkpoint.checkpoint_folder import Checkpoint
from framework.collect.collector import Collector
from framework.distributed.cluster import lone_fabric
from framework.system import capacity
from sheeprl_buffers import PendingSave, ReplayBuffer
from tests.runs import COUNTING, TINY, bits, differences, metrics, rows, steps
from tests.toys import signal_at

slow = pytest.mark.slow
PATIENCE = 60  # seconds, which pass only if a test fails
SHORT = ["algo.total_steps=200", "checkpoint.every=40", "checkpoint.keep_last=null"]


@pytest.fixture
def slow_disk(monkeypatch):
    """A write in the background begins only once training waits for it, or has ended."""
    may_write, write = threading.Event(), BackgroundCheckpoints._write

    def write_late(*arguments):
        assert threading.current_thread() is threading.main_thread() or may_write.wait(PATIENCE)
        write(*arguments)

    def letting_it_write(method):
        def call(*arguments):
            may_write.set()
            try:
                return method(*arguments)
            finally:
                may_write.clear()

        return call

    monkeypatch.setattr(BackgroundCheckpoints, "_write", write_late)
    for name in ("wait", "__exit__"):
        method = getattr(BackgroundCheckpoints, name)
        monkeypatch.setattr(BackgroundCheckpoints, name, letting_it_write(method))
    return may_write


def at_step(monkeypatch, step, action):
    advance = Collector.advance

    def act_and_advance(self):
        if self.step == step:
            action()
        return advance(self)

    monkeypatch.setattr(Collector, "advance", act_and_advance)


def fail_at(monkeypatch, failing_step, number):
    write = checkpoint_folder.write

    def write_or_fail(path, step, *arguments):
        if step == failing_step:
            raise OSError(number, os.strerror(number))
        write(path, step, *arguments)

    monkeypatch.setattr(checkpoint_folder, "write", write_or_fail)


def contents(run):
    """Of each checkpoint, all but the time that has passed."""
    paths = checkpoint_folder.list_checkpoints(run / "checkpoints")
    return {
        path.name: bits(Checkpoint(path).state() | {"seconds": None, "rows": rows(path)})
        for path in paths
    }


@pytest.mark.parametrize(
    "algo",
    ["ppo", *(pytest.param(algo, marks=slow) for algo in ("ppo_recurrent", "sac", "p2e_dv3"))],
)
def test_each_checkpoint_is_the_one_that_waiting_would_give(slow_disk, algo):
    command = [*TINY[algo], *SHORT]
    late, at_once = (
        framework.train([*command, f"checkpoint.background={on}"]) for on in (True, False)
    )
    assert len(steps(late)) == 5
    assert contents(late) == contents(at_once)
    assert differences(late, at_once) == []


@pytest.mark.parametrize(("is_on", "expected"), [(True, [10]), (False, [10, 20])])
def test_training_goes_on_during_a_save(slow_disk, monkeypatch, is_on, expected):
    found = []
    at_step(monkeypatch, 29, lambda: found.extend(steps(Path("a"))))
    options = "checkpoint.every=10", f"checkpoint.background={is_on}", "run_dir=a"
    assert steps(framework.train([*COUNTING, *options])) == [30, 40]
    assert found == expected


@pytest.mark.parametrize(
    "buffer",
    [
        "buffer.memmap=True",
        pytest.param("buffer=episode", marks=slow),
        pytest.param("buffer=prioritized", marks=slow),
    ],
)
def test_a_run_that_is_killed_during_a_save_resumes_exactly(slow_disk, monkeypatch, buffer):
    """The folder is copied as a kill would leave it: rows written, and training well past them."""
    monkeypatch.setattr("sheeprl_buffers.snapshot.blocks.BLOCK_ROWS", 16)  # to get patches
    command, write = [*TINY["dreamer_v3"], *SHORT, buffer], checkpoint_folder.write

    def copy_and_write(path, step, *arguments):
        if step // 40 == 4 and not Path("killed").exists():
            shutil.copytree("a", "killed")
        write(path, step, *arguments)

    monkeypatch.setattr(checkpoint_folder, "write", copy_and_write)
    straight = framework.train([*command, "run_dir=a"])
    assert len(steps(Path("killed"))) == 3
    manifest = next(Path("killed").glob("*/step_12*/*/manifest.json")).read_text()
    assert "patches" in manifest or "episode" in buffer
    assert differences(straight, framework.train(["checkpoint.resume_from=killed"])) == []


@slow
def test_a_run_that_really_is_killed_resumes_exactly(start, tmp_path):
    command = [*TINY["dreamer_v3"], "buffer.memmap=True", "checkpoint.every=10"]
    command.append("algo.anneal_lr=False")  # as total_steps changes
    process = start(*command, "run_dir=run", "algo.total_steps=1e7")
    while steps(tmp_path / "run")[-1] < 60 or not any(tmp_path.glob("run/*/.partial_*")):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    process.wait()
    total = f"algo.total_steps={steps(tmp_path / 'run')[-1] + 50}"
    resumed = framework.train(["checkpoint.resume_from=run", total])
    assert differences(resumed, framework.train([*command, total, "checkpoint.every=0"])) == []


def test_a_signal_leaves_the_save_under_way_and_its_own(slow_disk, monkeypatch):
    signal_at(monkeypatch, 13)
    with pytest.raises(SystemExit):
        framework.train([*COUNTING, "checkpoint.every=10", "run_dir=a"])
    assert sorted(path.name for path in Path("a/checkpoints").iterdir()) == ["step_10", "step_13"]


def test_a_second_interrupt_abandons_the_save_under_way(slow_disk, monkeypatch):
    write, cancel, cancelled = PendingSave.write, PendingSave.cancel, threading.Event()

    def hold_the_next():
        monkeypatch.setattr(PendingSave, "write", lambda it: (cancelled.wait(PATIENCE), write(it)))

    at_step(monkeypatch, 21, hold_the_next)
    monkeypatch.setattr(PendingSave, "cancel", lambda it: (cancel(it), cancelled.set()))
    signal_at(monkeypatch, 23, signal.SIGINT, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        framework.train([*COUNTING, "checkpoint.every=10", "run_dir=a"])
    assert [path.name for path in Path("a/checkpoints").iterdir()] == ["step_10"]


def test_a_run_that_fails_completes_the_save_under_way(slow_disk):
    with pytest.raises(FrameworkError, match="nan"):
        framework.train([*COUNTING, "checkpoint.every=10", "algo.nan_at=13", "run_dir=a"])
    assert Checkpoint(Path("a/checkpoints/step_10")).state()["agent"]["updates"] < 13


def test_a_run_that_fails_still_tells_of_a_failed_save(slow_disk, monkeypatch, capsys):
    fail_at(monkeypatch, 10, errno.EIO)
    with pytest.raises(FrameworkError, match="nan"):
        framework.train([*COUNTING, "checkpoint.every=10", "algo.nan_at=13"])
    assert "Could not save step 10" in capsys.readouterr().err


def test_a_failure_stops_the_run_without_waiting_for_the_next_save(monkeypatch):
    fail_at(monkeypatch, 20, errno.EIO)
    at_step(monkeypatch, 20, background._wait_for_all)
    with pytest.raises(CheckpointError, match=r"Could not save step 20: .*Input/output error"):
        framework.train([*COUNTING, "checkpoint.every=10", "logger.every=1", "run_dir=a"])
    assert metrics(Path("a"))[-1]["step"] == 21
    assert [path.name for path in Path("a/checkpoints").iterdir()] == ["step_10"]


def test_the_save_after_a_full_disk_is_whole(slow_disk, monkeypatch, capsys):
    monkeypatch.setattr("sheeprl_buffers.snapshot.blocks.BLOCK_ROWS", 16)
    expected = contents(framework.train(command := [*COUNTING, *SHORT, "buffer.size=120"]))
    del expected[failing := [*expected][2]]
    fail_at(monkeypatch, int(failing.removeprefix("step_")), errno.ENOSPC)
    assert contents(framework.train(command)) == expected
    assert capsys.readouterr().err.count("no space to save a checkpoint") == 1


@pytest.fixture
def checkpoints(tmp_path):
    with BackgroundCheckpoints(tmp_path, None, lone_fabric()) as checkpoints:
        yield checkpoints


def test_a_state_with_no_room_for_its_copy_is_written_at_once(slow_disk, checkpoints, monkeypatch):
    monkeypatch.setattr(capacity, "free_memory", lambda: 1000)
    checkpoints.begin(1, {"weights": torch.ones(200)}, None, {})
    assert Checkpoint(checkpoints.folder / "step_1").state()["weights"].sum() == 200


def test_the_writer_gets_no_tensor_that_is_on_a_device(checkpoints, monkeypatch):
    threads = set()

    class OnDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            threads.add(threading.current_thread())
            result = super().__torch_function__(function, types, arguments, options)
            return result.as_subclass(torch.Tensor) if function is torch.Tensor.to else result

    checkpoints.begin(1, {"a": [{"b": (torch.ones(2).as_subclass(OnDevice),)}]}, None, {})
    checkpoints.wait()
    assert threads == {threading.current_thread()}


def test_a_buffer_with_a_save_of_its_own_is_saved_by_it(checkpoints):
    class Noted(ReplayBuffer):
        def save(self, path, **options):
            super().save(path, **options)
            (path / "note").touch()

    checkpoints.begin(1, {}, Noted(5), {})
    checkpoints.wait()
    assert (checkpoints.folder / "step_1" / "buffer_0" / "note").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_worker_is_forked_in_the_middle_of_a_save(slow_disk, checkpoints):
    checkpoints.begin(1, {}, None, {})
    threading.Timer(0.2, slow_disk.set).start()
    if not (child := os.fork()):
        os._exit(0)
    assert (checkpoints.folder / "step_1").exists()
    os.waitpid(child, 0)


@pytest.mark.parametrize("fault", ["ENOSPC", pytest.param("EIO", marks=slow)])
def test_one_ranks_failure_is_that_of_all(fault, capfd):
    agent = "algo._target_=tests.toys.FailingDiskAgent", f"algo.fault={fault}"
    command = [*COUNTING, *agent, "fabric.devices=2", "checkpoint.every=10", "run_dir=a"]
    if fault == "EIO":
        with pytest.raises(CheckpointError, match=r"Could not save step 20: .*Input/output error"):
            framework.train(command)
        assert steps(Path("a")) == [10]
    else:
        run = framework.train([*command, "checkpoint.keep_last=null"])
        assert [*contents(run)] == ["step_10", "step_30", "step_40"]
        assert "no space to save a checkpoint" in capfd.readouterr().err
