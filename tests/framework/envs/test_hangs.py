"""Environments that hang: in this process, in a worker, in an actor and in evaluation."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

import framework
from framework import FrameworkError
from framework.cli import main
from framework.envs import watchdog
from tests import runs
from tests.runs import COUNTING, TINY, differences, rows, steps
from tests.toys import Counting, Saveable

HERE = "tests.framework.envs.test_hangs"
STUCK = [f"env.id={HERE}:Stuck-v0", "env.stop_timeout=0.5"]
RUN = [*COUNTING, *STUCK, "run_dir=run"]
RESUME = ["checkpoint.resume_from=run"]
TIMEOUT = "env.timeout=0.5"
# A pause of this process also halts its watchdog, and a pause of a child does not.
PATIENT = ["env.timeout=1", "env.stop_timeout=1"]
IN_WORKERS = ["env.sync_env=False", *PATIENT]
PLACES = [pytest.param([], id="in_process"), pytest.param(IN_WORKERS, id="in_workers")]
slow = pytest.mark.slow


class Stuck(Saveable):
    """The first to find a file named after one of its methods takes it, and hangs there."""

    def __init__(self, stops=0, how="retry", after=3):
        super().__init__()
        self.stops, self.how, self.after = stops, how, after
        self.is_evaluated = False
        self.hang("init")

    def reset(self, seed=None, options=None):
        self.is_evaluated |= seed == 777
        self.hang("reset", self.episode == 0)
        return super().reset(seed=seed)

    def step(self, action):
        self.hang("evaluation" if self.is_evaluated else "step", self.t == self.after)
        return super().step(action)

    def state_dict(self):
        self.hang("state_dict", self.episode > 0)
        return super().state_dict()

    def load_state_dict(self, state):
        self.hang("load_state_dict")
        super().load_state_dict(state)

    def close(self):
        self.hang("close", self.t > 0)

    def hang(self, method, is_due=True):
        with suppress(FileNotFoundError):
            if is_due:
                Path(method).rename("taken")
                self.wait()

    def wait(self):
        np.random.random()
        if self.stops and self.how != "native":
            os.kill(self.stops, signal.SIGTERM)
        if self.how == "server":
            server = subprocess.Popen(["sleep", "600"])
            Path("server").write_text(str(server.pid))
        if self.how in ("native", "holding_the_gil"):
            libc = (ctypes.CDLL if self.how == "native" else ctypes.PyDLL)(None)
            mutex = ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)
        while True:
            with suppress(Exception):
                time.sleep(600)


class Slow(Counting):
    def step(self, action):
        time.sleep(0.25 * Path("slow").exists())
        return super().step(action)


class Continuous(gym.ActionWrapper):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


gym.register("Stuck-v0", Stuck)
gym.register("Slow-v0", Slow)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_PER_CHECK", 0.025)
    yield
    assert multiprocessing.active_children() == []


def train(method, *overrides):
    Path(method).touch()
    return framework.train([*RUN, *overrides])


def stopped(method, *overrides):
    with pytest.raises(SystemExit) as exit:
        train(method, f"+env.kwargs.stops={os.getpid()}", *overrides)
    assert exit.value.code == 128 + signal.SIGTERM
    return steps(Path("run"))


def streams(run, rank=0):
    return rows(run, rank)["state"][:, 0].tolist()


def counted(n_rows):
    return [10 + 40 * (i // 6) + i % 6 for i in range(n_rows)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("method", "n_rows"), [("step", 4), ("reset", 6)])
def test_a_timeout_names_the_environment_and_loses_only_its_episode(place, method, n_rows, capsys):
    step = 3 * (n_rows - 1)
    limit = f"env.timeout={1 if place else 0.5}"
    message = rf"(?s)Environment \d \(.*Stuck-v0\) hung.*{limit} .*checkpoint at step {step},"
    with pytest.raises(FrameworkError, match=message) as caught:
        train(method, TIMEOUT, *place, "env.num_envs=3")
    assert steps(Path("run")) == [step]
    hung = int(str(caught.value).split()[1])
    run = framework.train([*RESUME, "env.timeout=null"])
    assert f"1 of 3 environments could not be restored, as environment {hung} had hung" in (
        capsys.readouterr().err
    )
    stored = {key: column.reshape(3, -1) for key, column in rows(run).items()}
    for i, states in enumerate(stored["state"].tolist()):
        anew = counted(n_rows) + counted(6 + len(states) - n_rows)[6:]  # its second episode
        assert states == (anew if i == hung else counted(len(states)))
    assert stored["truncated"][hung, n_rows - 1]


def test_an_environment_that_hung_keeps_what_the_checkpoint_before_held():
    half = framework.train([*RUN, "algo.total_steps=12"])  # in its third episode
    Path("step").touch()
    with pytest.raises(FrameworkError, match="hung"):
        framework.train([*RESUME, TIMEOUT, "algo.total_steps=40"])
    assert streams(framework.train([f"checkpoint.resume_from={half}"]))[14:18] == [92, 93, 130, 131]


@pytest.mark.parametrize(("limit", "is_cut"), [(0.1, True), ("null", False)])
def test_a_slow_step_is_waited_for_as_long_as_the_setting_says(limit, is_cut, monkeypatch, capsys):
    def stop_and_dawdle(self, action):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60 if is_cut else 0.7)
        return Saveable.step(self, action)

    monkeypatch.setattr(Stuck, "step", stop_and_dawdle)
    with pytest.raises(SystemExit):
        framework.train([*RUN, f"env.stop_timeout={limit}"])
    assert ("raise env.stop_timeout" in capsys.readouterr().err) == is_cut


def test_a_step_that_was_taken_before_another_environment_hung_is_not_lost(monkeypatch):
    step, second = Stuck.step, []

    def hang_in_the_second(self, action):
        second.append(self)
        self.after = 3 if len(second) == 8 else None
        return step(self, action)

    monkeypatch.setattr(Stuck, "step", hang_in_the_second)
    with pytest.raises(FrameworkError, match="Environment 1 "):
        train("step", TIMEOUT, "env.num_envs=2", "algo.total_steps=16")
    assert streams(framework.train(RESUME))[:10] == counted(10)


IN_AN_ACTOR = ["actors.count=1", "+env.kwargs.how=holding_the_gil", *PATIENT]


@pytest.mark.parametrize("place", [*PLACES, pytest.param(IN_AN_ACTOR, id="actor", marks=slow)])
def test_a_signal_stops_a_run_that_hangs(place, capsys):
    (step,) = stopped("step", "env.num_envs=2", *place, "env.timeout=null")
    out, err = capsys.readouterr()
    assert f"Stopped by SIGTERM, with a checkpoint at step {step}." in out
    assert "Stuck-v0) hung: it did not answer" in err
    assert streams(Path("run"))[:4] == counted(4)


@pytest.mark.parametrize(("algo", "after"), [("ppo", 3), ("sac", 0)])
def test_an_agent_trains_on_after_a_hang(algo, after):
    Path("step").touch()
    hangs = f"+env.kwargs.stops={os.getpid()}", f"+env.kwargs.after={after}"
    actions = "env.wrappers=[{_target_:" + HERE + ".Continuous}]"
    with pytest.raises(SystemExit):
        framework.train([*TINY[algo], *STUCK, *hangs, actions, "algo.total_steps=40", RUN[-1]])
    assert steps(Path("run")) == [2 * after]
    assert runs.metrics(framework.train(RESUME))[-1]["updates"] > 0


def test_max_time_stops_a_run_that_hangs_and_ends_its_simulator(monkeypatch, capsys):
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1e5 * Path("server").exists())
    run = train("step", "max_time=10h", *IN_WORKERS, "env.timeout=null", "+env.kwargs.how=server")
    out, err = capsys.readouterr()
    assert "Stopped by max_time, with a checkpoint at step 3." in out
    assert "Environment 0 " in err
    assert steps(run) == [3]
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(int(Path("server").read_text()))
        assert server.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([server], 5)[1]


def test_a_worker_that_holds_the_gil_is_ended():
    with pytest.raises(FrameworkError, match=r"(?s)Environment 0 .* hung.*a checkpoint at step"):
        train("step", *IN_WORKERS, "+env.kwargs.how=holding_the_gil")


def test_a_hang_leaves_the_exact_checkpoint_of_its_step_alone():
    with pytest.raises(FrameworkError, match="checkpoint at step 3"):
        train("step", TIMEOUT, "checkpoint.every=3")
    straight = framework.train([*RUN, "run_dir=straight"])
    assert differences(framework.train(RESUME), straight) == []


EVALUATED = ["eval.episodes=1", "eval.every=10", "eval.seed=777"]


def test_a_run_whose_evaluation_hung_resumes_exactly():
    with pytest.raises(FrameworkError, match=r"(?s)evaluation's environment .* at step 10,"):
        train("evaluation", TIMEOUT, *EVALUATED)
    straight = framework.train([*RUN, *EVALUATED, "run_dir=straight"])
    assert differences(framework.train(RESUME), straight) == []


def test_a_signal_stops_an_evaluation_that_hangs(capsys):
    assert stopped("evaluation", *EVALUATED) == [10]
    assert "The evaluation's environment" in capsys.readouterr().err


def test_the_eval_command_times_out(capsys):
    run = framework.train([*RUN, TIMEOUT])
    Path("step").touch()
    assert main(["eval", str(run)]) == 1
    assert TIMEOUT in capsys.readouterr().err


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("method", "doing"), [("state_dict", "saved"), ("close", "closed")])
def test_a_hang_at_the_very_end_is_a_warning(place, method, doing, capsys):
    assert steps(train(method, TIMEOUT, *place, "algo.total_steps=7")) == [7]
    err = capsys.readouterr().err
    assert "Environment 0 " in err
    assert f"being {doing}" in err


def test_a_signal_ends_a_hang_in_the_constructor():
    with pytest.raises(FrameworkError, match=r"The environment \(.*Stuck-v0\) hung"):
        train("init", f"+env.kwargs.stops={os.getpid()}")


@pytest.mark.parametrize("place", PLACES)
def test_a_hang_in_a_resume_leaves_the_checkpoint(place):
    before = runs.files(framework.train([*RUN, TIMEOUT, *place]) / "checkpoints")
    Path("load_state_dict").touch()
    with pytest.raises(FrameworkError, match=r"Environment 0 .* hung"):
        framework.train([*RESUME, "algo.total_steps=50"])
    assert runs.files(Path("run/checkpoints")) == before


def test_a_replay_may_take_longer_than_a_step_may(capsys):
    slowly = f"env.id={HERE}:Slow-v0", "+env.kwargs.length=20", "algo.total_steps=7"
    framework.train([*RUN, *slowly, *IN_WORKERS])
    Path("slow").touch()
    framework.train([*RESUME, "algo.total_steps=8"])
    assert "restored by replaying" in capsys.readouterr().out


def test_the_watchdog_leaves_the_signals_as_it_found_them():
    handler = signal.getsignal(signal.SIGVTALRM)
    framework.train(RUN)
    assert (signal.getsignal(signal.SIGVTALRM), signal.set_wakeup_fd(-1)) == (handler, -1)


@slow
def test_native_code_that_never_returns_still_gives_an_exact_checkpoint():
    Path("evaluation").touch()
    command = [*TINY["ppo"], *STUCK, *EVALUATED, "algo.total_steps=80", "+env.kwargs.how=native"]
    process = runs.start(*command, *PATIENT, "run_dir=run")
    try:
        err = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    assert process.returncode == 1
    assert "cannot be interrupted" in err
    assert "There is a checkpoint at step 10" in err
    assert differences(framework.train(RESUME), framework.train(command)) == []


@slow
def test_a_signal_is_heard_from_inside_native_code():
    Path("step").touch()
    process = runs.start(*RUN, "+env.kwargs.how=native", "env.timeout=null")
    try:
        while not Path("taken").exists():
            assert process.poll() is None
            time.sleep(0.1)
        time.sleep(1)
        process.terminate()
        err = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    assert (process.returncode, steps(Path("run"))) == (128 + signal.SIGTERM, [3])
    assert "Environment 0 " in err


@slow
def test_all_ranks_are_saved_when_one_hangs():
    with pytest.raises(FrameworkError, match=r"(?s)Environment 0 of rank \d .* step 6,") as caught:
        train("step", *PATIENT, "fabric.devices=2")
    hung = int(str(caught.value).split()[4])
    run = framework.train(RESUME)
    assert streams(run, 1 - hung)[:12] == counted(12)
    assert streams(run, hung)[:12] == counted(4) + counted(14)[6:]
