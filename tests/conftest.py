import hashlib
import itertools
import os
import shutil
import signal
import sys
import time

import filelock
import pytest

from tests import warm_start

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# `nohup` and a shell's `&` have these ignored, which the processes that tests stop would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
warm_start.enable()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_final_curves(request, monkeypatch):
    """Drawing its curve is a third of a tiny run's work."""
    if "framework" in sys.modules and not request.node.get_closest_marker("final_curve"):
        monkeypatch.setattr("framework.training.train._draw_curve", lambda folder: None)


def pytest_configure(config):
    config.addinivalue_line("markers", "final_curve: runs in this process draw their curve.png")


@pytest.fixture
def cold_start(monkeypatch):
    """Commands, ranks and actors start as they do for a user, and import everything anew."""
    monkeypatch.setattr(warm_start, "server", None)


@pytest.fixture
def seen():
    """The `(step, batch)` of each update that a `CountingAgent` makes."""
    from tests.toys import Counting, CountingAgent

    Counting.started = 0
    CountingAgent.seen.clear()
    return CountingAgent.seen


@pytest.fixture
def start(tmp_path):
    """Starts a run in a process group of its own, and waits for its first checkpoint."""
    from tests import runs

    started = []

    def start(*arguments):
        started.append(process := runs.start(*arguments, start_new_session=True))
        while not runs.steps(tmp_path / "run"):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def trained(tmp_path, tmp_path_factory):
    """`trained(*arguments)` is the test's own copy of a run that all tests train only once."""
    import framework

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base

    def trained(*arguments, to=None):
        name = hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]
        run, done = shared / f"trained-{name}", shared / f"trained-{name}.done"
        with filelock.FileLock(shared / f"trained-{name}.lock"):
            if not done.exists():
                shutil.rmtree(run, ignore_errors=True)
                framework.train([*arguments, f"run_dir={run}"])
                done.touch()
        return shutil.copytree(run, tmp_path / (to or name), symlinks=True)

    return trained


@pytest.fixture
def noted():
    """The batches that a `Noting` agent gets. The counting simulators begin anew."""
    from tests.simulators import Many, Noting, One

    One.members = itertools.count()
    Many.alive.clear()
    Noting.batches.clear()
    return Noting.batches
