"""Ranks that a plain srun starts. Its variables are set by hand, and all talk is on loopback."""

import os
import signal
import socket
import time

import pytest

import framework
from framework import ConfigError, FrameworkError
from framework.config.command import Command
from framework.distributed import cluster, slurm
from tests import runs
from tests.runs import COUNTING, ROOT, TINY, differences, metrics, steps


def task_variables(rank, nodes=1, each=2):
    values = {
        "JOB_ID": 41,
        "JOB_NAME": "train.sbatch",
        "STEP_ID": 0,
        "NTASKS": nodes * each,
        "STEP_NUM_TASKS": nodes * each,
        "STEP_NUM_NODES": nodes,
        "STEP_NODELIST": "localhost",
        "PROCID": rank,
        "LOCALID": rank % each,
        "NODEID": rank // each,
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.fixture
def as_task(monkeypatch):
    """Makes this process a task, and returns the fabric config that `words` give."""

    def as_task(variables, words=""):
        for name, value in ({"ENVIRONMENT": "BATCH"} | variables).items():
            monkeypatch.setenv(name, value)
        return Command([*COUNTING, *(f"fabric.{word}" for word in words.split())]).config().fabric

    return as_task


@pytest.fixture
def srun():
    started = []

    def srun(*arguments, nodes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        for rank in range(2):
            variables = task_variables(rank, nodes, 2 // nodes) | place | {"PYTHONPATH": str(ROOT)}
            started.append(runs.start(*arguments, env=os.environ | variables))
        return started[-2:]

    yield srun
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_tasks_are_one_run_that_stops_on_a_signal_and_resumes_exactly(srun, tmp_path):
    command = [*TINY["sac"], "logger.every=50", "checkpoint.every=100"]
    job = [*command, "run_dir=run", "checkpoint.resume_from=auto"]
    tasks = srun(*job, "fabric.devices=2", "algo.total_steps=1e7", nodes=1)
    while not steps(tmp_path / "run"):
        assert [task.poll() for task in tasks] == [None, None]
        time.sleep(0.01)
    tasks[1].send_signal(signal.SIGUSR1)
    (first, _), second = (task.communicate(timeout=60) for task in tasks)
    assert [task.returncode for task in tasks] == [128 + signal.SIGUSR1] * 2
    assert ("on each of 2 ranks" in first, second) == (True, ("", ""))

    total = f"algo.total_steps={steps(tmp_path / 'run')[-1] + 100}"
    tasks = srun(*job, "fabric.devices=1", "fabric.num_nodes=2", total, nodes=2)
    assert [(task.communicate(timeout=100)[1], task.returncode) for task in tasks] == [("", 0)] * 2
    unbroken = framework.train([*command, "fabric.devices=2", total])
    assert differences(tmp_path / "run", unbroken) == []


def test_with_one_rank_each_task_is_a_run_of_its_own(as_task, capsys):
    as_task(task_variables(rank=1))
    assert metrics(framework.train(COUNTING))[-1]["step"] == 40
    assert "Run folder" in capsys.readouterr().out


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "2", "ENVIRONMENT": ""},
        task_variables(0) | {"SLURM_STEP_NUM_TASKS": "1"},
        task_variables(0) | {"SLURM_JOB_NAME": "bash"},
    ],
    ids=["a batch script", "salloc's shell", "one task", "srun's shell"],
)
def test_a_lone_process_in_a_job_starts_the_ranks_itself(as_task, variables):
    assert cluster.must_start_ranks(as_task(variables, "devices=2"))


def test_torchrun_inside_srun_gives_the_ranks(as_task):
    torchrun = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}
    config = as_task(task_variables(1, nodes=2, each=1) | torchrun, "devices=4 num_nodes=2")
    assert (cluster.own_rank(config), cluster.must_start_ranks(config)) == (5, False)


def test_tasks_meet_on_the_first_node_and_each_step_at_its_own_port(as_task):
    nodes = task_variables(5, nodes=2, each=4) | {"SLURM_STEP_NODELIST": "gpu[07-08]"}
    config = as_task(nodes, "devices=4 num_nodes=2")
    first = slurm.own_task(config)
    assert first[:5] == (5, 1, 1, 8, "gpu07")
    assert "GLOO_SOCKET_IFNAME" not in first.variables()
    later = []
    for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"):
        as_task({name: "42"})
        later.append(slurm.own_task(config).port)
    assert len({first.port, *later}) == 3
    alone = task_variables(1) | {"SLURM_STEP_NODELIST": "gpu07"}
    assert slurm.own_task(as_task(alone, "devices=2")).host == "127.0.0.1"


@pytest.mark.parametrize(
    ("variables", "words", "message"),
    [
        ({}, "devices=2", "started 4 tasks on 2 node.*--nodes=1 --ntasks-per-node=2"),
        ({}, "devices=auto strategy=ddp", "4 tasks.*devices=auto gives one rank"),
        ({}, "devices=4", "ask for 4 on each of 1"),
        ({"SLURM_STEP_TASKS_PER_NODE": "3,1"}, "devices=2 num_nodes=2", "--ntasks-per-node=2"),
        ({"MASTER_PORT": "any"}, "devices=2 num_nodes=2", "MASTER_PORT must be a whole number"),
    ],
)
def test_tasks_that_do_not_match_the_config_are_refused(as_task, variables, words, message):
    config = as_task(task_variables(0, nodes=2) | variables, words)
    with pytest.raises(ConfigError, match=message):
        cluster.must_start_ranks(config)


def test_a_port_that_is_taken_is_named(as_task, monkeypatch):
    monkeypatch.setattr("lightning_fabric.utilities.rank_zero_only.rank", 0)  # Fabric sets it
    with socket.create_server(("127.0.0.1", 0)) as taken:
        as_task(task_variables(0) | {"MASTER_PORT": str(port := taken.getsockname()[1])})
        with pytest.raises(FrameworkError, match=f"could not meet at 127.0.0.1:{port}"):
            framework.train([*COUNTING, "fabric.devices=2"])
    assert "RANK" not in os.environ
