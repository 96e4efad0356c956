"""Runs on file systems that lack calls, keep dead nodes' locks, or cannot be written.

The calls are replaced by ones that fail as they do on NFS, Lustre and FUSE.
"""

import errno
import fcntl
import mmap
import os
import shutil
import socket
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import framework
from framework import ConfigError
from framework.checkpoint import run_folder
from framework.system import locks
from tests.runs import COUNTING, TINY, differences, files, steps

AUTO = "checkpoint.resume_from=auto"
RUN = [*COUNTING, "run_dir=a", AUTO]
MORE = [*RUN, "algo.total_steps=50"]


def fail(monkeypatch, owner, name, code, when=lambda *_: True):
    real = getattr(owner, name)

    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@pytest.fixture
def without_locks(monkeypatch):
    fail(monkeypatch, fcntl, "flock", errno.ENOLCK)


@pytest.fixture
def held_on(monkeypatch):
    """Enters a context as a process of another node would, and stays inside."""

    def held_on(node, context):
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: node)
            return stack.enter_context(context)

    with ExitStack() as stack:
        yield held_on


NO_LOCKS, NO_SYNC = (fcntl, "flock", errno.ENOLCK), (os, "fsync", errno.EINVAL, is_folder)


@pytest.mark.parametrize(
    ("faults", "lacks"),
    [
        ([(fcntl, "flock", errno.ENOSYS)], ["no locks"]),
        ([(os, "fsync", errno.ENOTSUP)], ["cannot sync"]),
        ([NO_LOCKS, NO_SYNC], ["no locks", "cannot sync"]),
        ([(os, "posix_fallocate", errno.EOPNOTSUPP), (os, "link", errno.EPERM)], []),
    ],
)
def test_a_run_works_on_with_one_warning(faults, lacks, monkeypatch, capsys, recwarn):
    words = [*TINY["sac"], "buffer.memmap=True", "checkpoint.every=10", "logger.every=10"]
    words.append("algo.total_steps=40")
    plain = framework.train(words)
    for fault in faults:
        fail(monkeypatch, *fault)
    framework.train([*words, "run_dir=a", "algo.total_steps=30"])
    capsys.readouterr()
    run = framework.train([*words, "run_dir=a", AUTO])
    said = capsys.readouterr().err
    assert said.count("\n") == bool(lacks)
    assert [lack for lack in ("no locks", "cannot sync") if lack in said] == lacks
    assert not [each for each in recwarn if "file system" in str(each.message)]
    assert (differences(plain, run), list(run.glob("**/.*"))) == ([], [])


def test_a_sync_that_fails_is_still_an_error(monkeypatch):
    fail(monkeypatch, os, "fsync", errno.EIO, lambda file: steps(Path("a")) and is_folder(file))
    with pytest.raises(framework.CheckpointError, match="Input/output"):
        framework.train(RUN)


def test_a_mount_that_maps_no_files_is_refused_with_the_remedy(monkeypatch):
    fail(monkeypatch, mmap, "mmap", errno.ENODEV)
    with pytest.raises(ConfigError, match=r"'buffer\.memmap_dir'.*local disk"):
        framework.train([*RUN, "buffer.memmap=True"])
    assert not Path("a").exists()


def test_a_mount_that_reports_no_size_is_not_full(monkeypatch):
    nothing = shutil.disk_usage(".")._replace(total=0, used=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nothing)
    assert steps(framework.train([*RUN, "buffer.memmap=True"])) == [40]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_without_locks_a_job_on_another_node_blocks_no_requeue(code, held_on, monkeypatch):
    fail(monkeypatch, fcntl, "flock", code)
    held_on("dead", run_folder.claim(framework.train(RUN)))
    assert steps(framework.train(MORE)) == [40, 50]


def test_without_locks_a_live_run_of_this_node_is_respected(without_locks):
    with run_folder.claim(framework.train(RUN)):
        with pytest.raises(ConfigError, match=rf"Another process .*\(process {os.getpid()} "):
            framework.train(MORE)
        shutil.copytree("a", "copy")
        assert steps(framework.train([*MORE, "run_dir=copy"])) == [40, 50]


def test_without_locks_a_killed_run_of_this_node_blocks_nothing(without_locks):
    run = framework.train(RUN)
    if (child := os.fork()) == 0:
        with run_folder.claim(run):
            os._exit(0)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # dead, and not yet reaped
    assert locks.holder_of(run / ".lock").pid == child
    assert steps(framework.train(MORE)) == [40, 50]
    os.waitpid(child, 0)


def test_a_lock_that_outlives_its_node_yields_only_to_the_requeued_job(held_on, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    held_on("dead", run_folder.claim(framework.train(RUN)))
    for job, restarts in ("7", "0"), ("8", "1"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        with pytest.raises(ConfigError, match=r"on dead\).*delete a/\.lock"):
            framework.train(MORE)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert steps(framework.train(MORE)) == [40, 50]


def test_a_shared_scratch_folder_loses_only_what_is_dead(without_locks, held_on):
    owners = [("other", "a"), ("other", "b"), (socket.gethostname(), "c")]
    paths = [held_on(node, run_folder.scratch(Path("shared"), Path(run))) for node, run in owners]
    for path in paths:
        path.mkdir()
    framework.train([*RUN, "buffer.memmap=True", "buffer.memmap_dir=shared"])
    assert [path.exists() for path in paths] == [False, True, True]


@pytest.fixture
def make_read_only():
    """Permissions do not bind root, and a mount does."""

    def make_read_only(path):
        if os.geteuid():
            stack.callback(path.chmod, path.stat().st_mode)
            path.chmod(0o555)
        elif subprocess.run(["mount", "--bind", "-o", "ro", path, path]).returncode:
            pytest.skip("mounting is not allowed here")
        else:
            stack.callback(subprocess.run, ["umount", "--lazy", path.absolute()], check=True)

    with ExitStack() as stack:
        yield make_read_only


@pytest.mark.parametrize("part", ["", "checkpoints", "metrics.jsonl"])
def test_a_read_only_run_is_refused_at_once_and_can_be_forked(part, make_read_only):
    run = framework.train(RUN)
    before = files(run)
    make_read_only(run / part)
    with pytest.raises(ConfigError, match=r"cannot write.*resume_from=a and another run_dir"):
        framework.train(MORE)
    fork = framework.train(["checkpoint.resume_from=a", "run_dir=b", "algo.total_steps=50"])
    assert (steps(fork), files(run)) == ([40, 50], before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run_dir=locked", "cannot write to its folder locked"),
        ("run_dir=locked/a", "'run_dir': cannot make"),
        ("buffer.memmap=True buffer.memmap_dir=locked", "'buffer.memmap_dir': cannot make"),
    ],
)
def test_a_new_run_in_a_read_only_folder_is_refused(words, message, make_read_only):
    Path("locked").mkdir()
    make_read_only(Path("locked"))
    with pytest.raises(ConfigError, match=message):
        framework.train([*RUN, *words.split()])
    assert [path.name for path in Path().iterdir()] == ["locked"]


def test_a_folder_that_cannot_be_read_is_named(monkeypatch):
    def deny(path, **_):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr("framework.training.start.holds_a_run", deny)
    with pytest.raises(ConfigError, match="Cannot read a: Permission denied"):
        framework.train(RUN)
