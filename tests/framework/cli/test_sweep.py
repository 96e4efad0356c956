"""Sweeps: their jobs, folders, launchers, failures and signals."""

import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import yaml

import framework
from framework.checkpoint.run_folder import job_path
from framework.cli import main
from framework.config.command import Command
from framework.config.files import ConfigFiles
from framework.config.grid import Grid
from tests.framework.cli import warm_sweeps
from tests.runs import COUNTING, TINY, differences, files, python, start, steps

AUTO = "checkpoint.resume_from=auto"
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
SUBMITIT = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=30"]
SLOW = pytest.mark.slow
WARM_MAIN = warm_sweeps.ENABLE + "import runpy; runpy.run_module('framework', run_name='__main__')"
# Its rewards show how many episodes its process has seen, and so any state that jobs share.
MODULE = """
import os, time, gymnasium
from pathlib import Path
from tests.toys import Counting

class Mine(Counting):
    episodes = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.fault == "crash":
            os.kill(os.getpid(), 9)
        if Path("slow").exists():
            Path(f"pid-{os.getpid()}").touch()
            time.sleep(0.2)
        Mine.episodes += self.fault == "leak"
        return observation, reward + Mine.episodes, *rest

gymnasium.register("Mine-v0", Mine)
"""
MINE = [*COUNTING, "env.id=my_sweep_env:Mine-v0"]


@pytest.fixture
def command():
    """Starts `python -m framework` beside a user's module, and leaves no process behind."""
    Path("my_sweep_env.py").write_text(MODULE)
    started = []

    def command(*arguments):
        if launcher := re.search(r"hydra/launcher=([a-z]+)", " ".join(arguments)):
            pytest.importorskip(f"hydra_plugins.hydra_{launcher[1]}_launcher")
            started.append(start(*arguments, start_new_session=True))
        else:
            started.append(python("-c", WARM_MAIN, *arguments, start_new_session=True))
        return started[-1]

    yield command
    for process in started:
        process.kill()
        process.communicate(timeout=120)


@pytest.fixture
def warm_jobs(monkeypatch):
    warm_sweeps.enable(monkeypatch.setattr)


def finish(process):
    """The exit code, and the outcome of each job in the summary."""
    out, error = process.communicate(timeout=300)
    summary = re.split(r"\nJob +Folder +Outcome\n", out)
    assert len(summary) == 2, out + error
    lines = [line for line in summary[1].splitlines() if not line.startswith("To finish")]
    return process.returncode, [line.rpartition("  ")[2] for line in lines]


def running(sweep, count):
    """The ids of the jobs' processes, once this many have taken a step."""
    for _ in range(2400):
        if len(found := sorted(Path().glob("pid-*"))) >= count:
            return [int(path.name.removeprefix("pid-")) for path in found]
        assert sweep.poll() is None, sweep.communicate()
        time.sleep(0.05)
    raise TimeoutError


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("seed=0,1", [0, 1]),
        ("seed=range(1,6,2)", [1, 3, 5]),
        ("+algo.sizes=[8],[8,4]", [[8], [8, 4]]),
        ("algo.x=null,1e-3,True,a:b,'c, é'", [None, 0.001, True, "a:b", "c, é"]),
        ("algo.x={a:1},${seed}", [{"a": 1}, "${seed}"]),
        ("algo.x=[8,4]", [[8, 4]]),
        ("env.id=é:A-v0,ale_py:ALE/Pong-v5", ["é:A-v0", "ale_py:ALE/Pong-v5"]),
        ("buffer=replay,episode", ["replay", "episode"]),
        ("buffer=glob(ep*)", ["episode"]),
        ("buffer.memmap_dir=a,b", ["a,b"]),
        ("checkpoint.init_from=choice('a,b',c/d)", ["a,b", "c/d"]),
    ],
)
def test_the_grammar(word, values):
    grid = Grid([word])
    commands = [Command(grid.arguments(point)) for point in grid.points]
    assert [[*(c.edits | c.choices).values()] for c in commands] == [[value] for value in values]


def test_several_keys_give_every_combination(capsys):
    assert main(["--multirun", "exp=sac,ppo", "seed=3,4", "--cfg"]) == 0
    configs = yaml.safe_load_all(capsys.readouterr().out)
    jobs = [(config["choices"]["exp"], config["seed"]) for config in configs]
    assert jobs == [("sac", 3), ("sac", 4), ("ppo", 3), ("ppo", 4)]


def test_folders_are_safe_distinct_and_stable():
    config = Command(["exp=ppo", "run_dir=out"]).config()
    values = ["a/b", "a b", "a-b", "/../..", "é", "è", "a.", "x" * 300, "x" * 301]
    paths = {job_path(config, {"algo.x": value}) for value in values}
    assert len(paths) == len(values)
    assert all(re.fullmatch(r"out/[A-Za-z0-9_.-]{1,200}", str(path)) for path in paths)
    swept = {"buffer": "episode", "algo.lr": "0.1"}
    expected = Path("out/seed0_algo.lr-0.1_buffer-episode")
    assert job_path(config, swept) == job_path(config, {"seed": "0"} | swept) == expected
    default = job_path(Command(["exp=ppo"]).config(), {"exp": "ppo", "algo.lr": "0.1"})
    assert default == Path("runs/ppo_CartPole-v1_seed0_algo.lr-0.1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo.gamma=0.9,1.1", "algo.gamma=1.1: 'algo.gamma' must be between 0 and 1"),
        ("env.id=CartPole-v1,Cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("buffer=replay,episode", "Use buffer=replay"),
        ("buffer=replay,episod", "Did you mean 'episode'?"),
        ("actors.count=1 actors.device=abacus", "'actors.device' cannot be used"),
        ("buffer.device=cuda:99", "'buffer.device' cannot be used"),
        ("seed=0,0", "already has the folder"),
        ("seed=range(0)", "no value"),
        ("algo.lr=interval(0,1)", "Use range"),
        ("run_dir=", "'run_dir' is empty"),
        ("hydra/launcher=joblob", "Did you mean 'joblib'?"),
        ("hydra.launcher.n_jobs=2", "Nothing reads the key 'hydra.launcher.n_jobs'"),
        ("hydra.sweep.subdir=out", "hydra.sweep.dir says where"),
    ],
)
def test_a_mistake_in_any_job_starts_none(arguments, message, capsys, tmp_path):
    assert main(["-m", "exp=ppo", "dry_run=True", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "extra"), [("joblib", "joblib"), ("submitit_slurm", "submitit")])
def test_a_missing_launcher_names_its_extra(name, extra, capsys, monkeypatch):
    monkeypatch.setattr(ConfigFiles, "has", lambda self, group, option: group == "exp")
    assert main(["-m", "exp=ppo", f"hydra/launcher={name}"]) == 2
    assert f"sheeprl-buffers[{extra}]" in capsys.readouterr().err


@SLOW
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("run_dir=a%j", "as a pattern"),
        ("run_dir=${seed}", "as a pattern"),
        ("hydra.launcher.timeout=5", "Did you mean 'timeout_min'?"),
        ("hydra.launcher.timeout_min=soon", "timeout_min=soon"),
        ("hydra.launcher.tasks_per_node=2", "must be 1"),
    ],
)
def test_what_submitit_cannot_do_is_refused(word, message, capsys, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    assert main(["-m", *COUNTING, *SUBMITIT, word]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_login_node_may_lack_the_device_of_its_slurm_jobs(monkeypatch, capsys):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setattr("framework.cli.sweep_jobs.launch", lambda *_: {})
    words = "-m", "exp=sac", "hydra/launcher=submitit_slurm"
    assert main([*words, "buffer.device=cuda:99"]) == 0
    assert "could not be tried out here" in capsys.readouterr().err
    assert main([*words, "buffer.device=abacus"]) == 2


def users_env():
    """The arguments of a run whose environment, like its config folder, is the user's."""
    Path("my, configs/env").mkdir(parents=True)
    Path("my, configs/env/mine.yaml").write_text("id: my_sweep_env:Mine-v0\nkwargs: {fault: leak}")
    return [*TINY["ppo"], "--config-dir", "my, configs", "env=mine", "algo.total_steps=64"]


@SLOW
def test_a_job_is_the_run_that_it_would_be_alone(command):
    words, folder = users_env(), Path("a, b=é 'q' ${seed} %j")
    sweep = command("-m", *words, "seed=0,1", f"run_dir={folder}")
    assert finish(sweep) == (0, ["finished", "finished"])
    assert {path.name for path in folder.iterdir()} == {"seed0", "seed1"}
    assert command(*words, "seed=1", "run_dir=alone").wait() == 0
    assert differences(folder / "seed1", Path("alone")) == []
    assert differences(folder / "seed0", Path("alone")) != []


@SLOW
def test_a_job_that_raises_or_crashes_fails_alone(command):
    code, outcomes = finish(command("-m", *MINE, "env.kwargs.fault=raise,crash,null"))
    assert code == 1
    assert outcomes[0] == "failed: ZeroDivisionError: the simulator broke"
    assert outcomes[1].startswith("failed: ended by signal 9")
    assert outcomes[2] == "finished"


@SLOW
@pytest.mark.parametrize("launcher", [JOBLIB, SUBMITIT], ids=["joblib", "submitit"])
def test_a_launchers_job_runs_as_it_would_alone_while_another_crashes(launcher, command):
    words = users_env()
    folder = Path("a, b=é 'q'" if launcher == SUBMITIT else "a, b=é 'q' ${seed} %j")
    faults = "env.kwargs.fault=crash,leak"
    code, outcomes = finish(command("-m", *words, *launcher, faults, f"run_dir={folder}"))
    assert code == 1
    assert outcomes[0].startswith("failed: ended by signal 9")
    assert outcomes[1] == "finished"
    names = {path.name for path in Path().iterdir()} - {"__pycache__"}
    assert names == {"my, configs", "my_sweep_env.py", folder.name}
    assert {path.name[:5] for path in folder.iterdir() if path.name != ".submitit"} == {"seed0"}
    assert command(*words, "run_dir=alone").wait() == 0
    assert differences(folder / "seed0_env.kwargs.fault-leak", Path("alone")) == []


@SLOW
@pytest.mark.parametrize("run_dir", [[], ["run_dir=runs"]])
def test_a_repeated_sweep_finishes_only_what_is_unfinished(run_dir, capfd, warm_jobs):
    def folder(seed):
        return job_path(Command([*COUNTING, *run_dir, f"seed={seed}"]).config(), {})

    framework.train([*COUNTING, "seed=0", f"run_dir={folder(0)}"])
    framework.train([*COUNTING, "seed=1", f"run_dir={folder(1)}", "algo.total_steps=20"])
    before = files(Path("runs"))
    assert main(["-m", *COUNTING, *run_dir, "seed=2,1,0"]) == 2
    assert "already holds a run" in capfd.readouterr().err
    assert files(Path("runs")) == before

    before = files(folder(0))
    assert main(["-m", *COUNTING, *run_dir, "seed=0,1", AUTO]) == 0
    assert re.search("seed=0 .* finished earlier\nseed=1 .* finished\n", capfd.readouterr().out)
    assert (files(folder(0)), steps(folder(1))) == (before, [20, 40])
    assert main(["-m", *COUNTING, *run_dir, "seed=0,1", AUTO, "algo.replay_ratio=2"]) == 0
    assert capfd.readouterr().err.count("does not use algo.replay_ratio") == 2


@SLOW
def test_a_sweep_forks_a_run_and_reports_max_time(capfd, warm_jobs):
    run = framework.train(COUNTING)
    words = f"checkpoint.resume_from={run}", "algo.total_steps=1e6", "max_time=0.01,0.02"
    assert main(["-m", *words, "run_dir=forks"]) == 0
    assert capfd.readouterr().out.count("  stopped by max_time\n") == 2
    assert [steps(path)[0] for path in Path("forks").iterdir()] == [40, 40]
    assert main(["-m", *words, "max_time=0.01,0.03", "run_dir=forks"]) == 0
    out = capfd.readouterr().out
    assert (out.count("Resuming from"), out.count("Forking from")) == (1, 1)


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        pytest.param([], signal.SIGINT, id="basic-SIGINT"),
        pytest.param([], signal.SIGTERM, id="basic-SIGTERM", marks=SLOW),
        # SIGTERM reaches the sweep alone, which then stops any launcher as it does for SIGINT.
        pytest.param(JOBLIB, signal.SIGINT, id="joblib-SIGINT", marks=SLOW),
        pytest.param(SUBMITIT, signal.SIGINT, id="submitit-SIGINT", marks=SLOW),
    ],
)
def test_a_signal_checkpoints_the_running_jobs_and_starts_no_more(launcher, number, command):
    Path("slow").touch()
    seeds = "seed=0,1" if launcher == SUBMITIT else "seed=0,1,2"  # submitit starts all at once
    sweep = command("-m", *MINE, *launcher, seeds, "algo.total_steps=1000", "run_dir=out")
    count = 2 if launcher else 1
    running(sweep, count)
    (os.killpg if number == signal.SIGINT else os.kill)(sweep.pid, number)  # as a terminal does
    waiting = seeds.count(",") + 1 - count
    assert finish(sweep) == (128 + number, ["stopped"] * count + ["not started"] * waiting)
    assert [len(steps(path)) for path in Path("out").glob("seed*")] == [1] * count


@SLOW
def test_the_jobs_of_a_killed_sweep_checkpoint_and_stop(command):
    Path("slow").touch()
    sweep = command("-m", *MINE, "seed=0,1", "algo.total_steps=1000", "run_dir=out")
    running(sweep, 1)
    sweep.kill()
    sweep.communicate(timeout=120)  # until no process holds its output open
    assert [len(steps(path)) for path in Path("out").glob("seed*")] == [1]


@SLOW
def test_a_requeued_job_continues_and_a_killed_one_is_lost_alone(command):
    Path("slow").touch()
    words = *MINE, "algo.total_steps=1000", "checkpoint.keep_last=null", "run_dir=out"
    sweep = command("-m", *words, *SUBMITIT, "seed=0,1")
    jobs = sorted(map(psutil.Process, running(sweep, 2)), key=lambda job: "seed=1" in job.cmdline())
    jobs[0].parent().kill()
    jobs[1].parent().send_signal(signal.SIGUSR2)
    [requeued] = {*running(sweep, 3)} - {job.pid for job in jobs}
    psutil.Process(requeued).parent().terminate()  # a pre-emption, after the time limit's warning
    running(sweep, 4)
    Path("slow").unlink()
    code, outcomes = finish(sweep)
    assert (code, outcomes[0][:4], outcomes[1]) == (1, "lost", "finished")
    assert len(steps(Path("out/seed1"))) == 3
    assert command(*words, "seed=1", "run_dir=alone").wait() == 0
    assert differences(Path("out/seed1"), Path("alone")) == []
