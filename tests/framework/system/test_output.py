"""A run outlives its standard output and error."""

import errno
import io
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import framework
from framework.system.output import guarding_output
from tests.runs import COUNTING, ROOT, start, steps
from tests.toys import Counting, signal_at

ENDLESS = [*COUNTING, "algo.total_steps=1e7", "run_dir=run"]
slow = pytest.mark.slow
FAULTS = ["pipe", "full disk", "terminal", "closed"]


@pytest.fixture
def broken():
    """Opens a stream that no write gets through. Closing it fails if text is left in it."""

    def broken(fault):
        if fault == "full disk":
            return stack.enter_context(Path("/dev/full").open("w"))
        theirs, ours = pty.openpty() if fault == "terminal" else os.pipe()
        os.close(theirs)
        stream = stack.enter_context(os.fdopen(ours, "w"))
        if fault == "closed":
            stream.close()
        return stream

    with ExitStack() as stack:
        yield broken


@pytest.fixture
def talkative(monkeypatch):
    step = Counting.step

    def talk_and_step(self, action):
        print("a step" * 1000)
        print("a step", file=sys.stderr)
        return step(self, action)

    monkeypatch.setattr(Counting, "step", talk_and_step)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stop_is_saved_and_reported_without_standard_output(fault, broken, capsys, monkeypatch):
    signal_at(monkeypatch, 17)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "stdout", broken(fault))
        framework.train(ENDLESS)
    assert (stopped.value.code, steps(Path("run"))) == (128 + signal.SIGTERM, [17])
    said = capsys.readouterr().err
    assert said.count("Standard output cannot be written") == 1
    assert "with a checkpoint at step 17" in said


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=slow)])
def test_an_environment_may_print_to_no_avail(fault, in_process, broken, talkative, monkeypatch):
    streams = broken(fault), broken(fault)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", streams[0])
        patch.setattr(sys, "stderr", streams[1])
        run = framework.train([*COUNTING, f"env.sync_env={in_process}", "eval.every=10"])
        assert (sys.stdout, sys.stderr) == streams
    assert steps(run) == [40]


def test_output_comes_back_with_the_space_for_it(monkeypatch):
    class Disk(io.FileIO):
        is_full = True

        def write(self, data):
            if self.is_full and os.path.samestat(os.fstat(self.fileno()), Path("log").stat()):
                raise OSError(errno.ENOSPC, "full")
            return super().write(data)

    with io.TextIOWrapper(io.BufferedWriter(disk := Disk("log", "w")), "ascii") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        with guarding_output():
            print("lost", flush=True)
            disk.is_full = False
            print("café")
    assert Path("log").read_text() == "caf\\xe9\n"


def test_no_file_takes_the_place_of_closed_output():
    program = """
import os
from framework.system.output import guarding_output
with guarding_output(), open("data", "w"):
    os.write(1, b"from a simulator"), os.write(2, b"from a simulator")
"""
    command = ["sh", "-c", '"$@" >&- 2>&-', "sh", sys.executable, "-c", program]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert Path("data").read_text() == ""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param("SIGINT", [], marks=slow),
        pytest.param("SIGHUP", ["env.sync_env=False"], marks=slow),
        pytest.param("SIGHUP", ["fabric.devices=2"], marks=slow),
        pytest.param("SIGHUP", ["-m"], marks=slow),
    ],
)
def test_a_signal_that_also_ends_tee_leaves_a_checkpoint(name, words):
    number, run = signal.Signals[name], Path("run/seed0" if "-m" in words else "run")
    command = [*ENDLESS, "checkpoint.every=1e7", *words]
    with ExitStack() as stack:
        tee = subprocess.Popen(
            ["tee"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        )
        stack.enter_context(tee)
        process = start(*command, process_group=tee.pid, stdout=tee.stdin, stderr=tee.stdin)
        stack.enter_context(process)
        stack.callback(process.kill)
        while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(tee.pid, number)
        assert (tee.wait(), process.wait(timeout=120)) == (-number, 128 + number)
    assert len(steps(run)) == 1


@slow
def test_an_actors_environment_may_print_to_no_avail(broken):
    Path("loud.py").write_text("from tests import toys\nprint('a banner', flush=True)")
    words = *COUNTING, "env.id=loud:Counting-v0", "actors.count=1", "run_dir=run"
    assert start(*words, stdout=broken("full disk"), stderr=None).wait(timeout=120) == 0
    assert steps(Path("run"))[-1] >= 40


@slow
def test_a_sweep_runs_all_its_jobs_without_output(broken):
    words, full = ("-m", *COUNTING, "seed=0,1", "run_dir=out"), broken("full disk")
    assert start(*words, stdout=full, stderr=full).wait(timeout=120) == 0
    assert [steps(run) for run in Path("out").iterdir()] == [[40], [40]]
