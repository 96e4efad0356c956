"""Workers that serve several environments each: how many, what they give, and how they fail."""

import multiprocessing
import os
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest

import framework
from framework import FrameworkError
from framework.config.command import Command
from framework.distributed.processes import Channel
from framework.envs import watchdog
from framework.envs.factory import make_envs
from framework.envs.implementations.worker_count import count_workers
from framework.envs.make import read_spaces
from framework.state.randomness import derive
from tests.runs import COUNTING, TINY, bits, differences, rows
from tests.toys import Saveable

HERE = "tests.framework.envs.test_workers"
CAMERA = f"env.id={HERE}:Camera-v0"
SHARING = ["env.sync_env=False", "env.num_envs=5", "env.workers=2"]  # 0 to 2, and 3 and 4
FAULTY = [*COUNTING, *SHARING, f"env.id={HERE}:Faulty-v0", "run_dir=run", "algo.total_steps=60"]


class Camera(gym.Env):
    """Frames and episode lengths are random, and the vector comes from a global generator."""

    observation_space = gym.spaces.Dict(
        rgb=gym.spaces.Box(0, 255, (32, 24, 3), np.uint8), state=gym.spaces.Box(-9, 9, (2,))
    )
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), self.np_random.random() < 0.3, False, {}

    def observe(self):
        frame = self.np_random.integers(256, size=(32, 24, 3), dtype=np.uint8)
        return {"rgb": frame, "state": np.random.random(2)}


class Faulty(Saveable):
    """Environment 1, the second of its worker, fails in the method that a file is named for."""

    is_chosen = False

    def reset(self, seed=None, options=None):
        self.is_chosen |= seed == derive(0, "environments", 1)
        return super().reset(seed=seed)

    def step(self, action):
        if self.t == 3:
            self.fail("step")
        return super().step(action)

    def state_dict(self):
        if self.t == 2:
            self.fail("state_dict")
        return super().state_dict()

    def close(self):
        self.fail("close")

    def fail(self, method):
        if self.is_chosen and Path(method).exists():
            how = Path(method).read_text()
            Path(method).unlink()
            if how == "exit":
                os._exit(7)
            if how == "raise":
                raise ZeroDivisionError("the simulator broke")
            multiprocessing.Event().wait()


gym.register("Camera-v0", Camera)
gym.register("Faulty-v0", Faulty)


@pytest.fixture(autouse=True)
def _no_worker_is_left(monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_PER_CHECK", 0.025)
    yield
    assert multiprocessing.active_children() == []


def configured(*overrides):
    return Command(["exp=ppo", *overrides]).config()


def opened(*overrides):
    config = configured(CAMERA, *overrides)
    return closing(make_envs(config, read_spaces(config.env), range(config.env.num_envs)))


@pytest.mark.parametrize(
    ("words", "n_envs", "n_workers"),
    [
        ("", 16, 6),
        ("", 3, 3),
        ("fabric.devices=2", 16, 4),
        ("env.id=small/Maze-v0 env.wrappers=[{_target_:gymnasium.wrappers.ClipReward}]", 16, 6),
        ("env.wrappers=[{_target_:mine.Wrapper}]", 16, 16),
        ("+env.make={_target_:gymnasium.make,id:Camera-v0}", 16, 16),
        (CAMERA, 16, 16),
        ("env.id=Camera-v0 fabric.devices=2", 2000, 512),
        (f"{CAMERA} env.workers=5", 16, 5),
        ("env.workers=5 actors.count=2", 8, 2),
        ("env.workers=1 actors.count=2", 8, 1),
    ],
)
def test_only_known_environments_share_a_worker_unasked(words, n_envs, n_workers, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    config = configured("env.sync_env=False", f"env.num_envs={n_envs}", *words.split())
    assert count_workers(config, n_envs) == n_workers


def test_rows_and_states_are_the_same_bits_wherever_environments_step():
    actions = np.float32(np.random.default_rng(0).integers(2, size=(12, 5, 1)))

    def play(*place):
        with opened(*SHARING, *place) as envs:
            steps = [envs.step(batch) for batch in actions]
            envs.undo_step()
            state = envs.state_dict()
            steps += [envs.step(batch) for batch in actions[:2]]  # they must not alter `state`
            dtypes = [(key, column.dtype) for key, column in steps[0].rows.items()]
            return len(multiprocessing.active_children()), dtypes, bits([steps, state])

    _, *expected = play("env.sync_env=True")
    for n_workers in (1, 2, 5):
        assert play(f"env.workers={n_workers}") == (n_workers, *expected)


def test_a_step_is_one_small_message_from_each_worker_and_names_no_memory(monkeypatch):
    receive, messages = Channel.receive, []
    with opened(*SHARING) as envs:
        envs.step(np.zeros((5, 1), np.float32))
        monkeypatch.setattr(Channel, "receive", lambda c: messages.append(m := receive(c)) or m)
        envs.step(np.zeros((5, 1), np.float32))
        mapped = Path(f"/proc/{multiprocessing.active_children()[0].pid}/maps").read_text()
    assert sorted(map(len, messages)) == [2, 3]
    assert not any(isinstance(value, bytes) for value in bits(messages).values())  # no arrays
    shared = [line for line in mapped.splitlines() if "/dev/shm/" in line]
    assert shared
    assert all(line.endswith("(deleted)") for line in shared)  # so a kill can leave nothing


def test_too_little_shared_memory_is_named(monkeypatch):
    full = Mock(disk_usage=lambda _: Mock(free=10_000))
    monkeypatch.setattr("framework.system.capacity.shutil", full)
    with pytest.raises(FrameworkError, match=r"/dev/shm.* 11.6 kB.*--shm-size"):
        opened(*SHARING)


def test_a_run_resumes_exactly_under_another_number_of_workers(capsys):
    command = [*TINY["ppo"], "algo.anneal_lr=False", "env.num_envs=3", "env.workers=2"]
    straight = framework.train([*command, "algo.total_steps=140"])
    assert "'env.workers' has no effect without env.sync_env=False" in capsys.readouterr().err
    half = framework.train([*command, "env.sync_env=False", "algo.total_steps=70"])
    resume = f"checkpoint.resume_from={half}", "env.workers=1", "algo.total_steps=140"
    assert [
        key for key in differences(framework.train(resume), straight) if "metrics" not in key
    ] == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "^Environment 1 raised ZeroDivisionError: the simulator broke"),
        ("exit", "^Environment 1 died with exit code 7. Environments 0 to 2 shared a worker"),
    ],
)
def test_a_failure_names_the_one_environment(how, message):
    Path("step").write_text(how)
    with pytest.raises(FrameworkError, match=message):
        framework.train(FAULTY)


def test_a_hang_loses_the_episodes_of_its_worker_and_no_others(capsys):
    Path("step").touch()
    with pytest.raises(FrameworkError, match=r"(?s)^Environment 1 .* 0 to 2 shared.* at step 15,"):
        framework.train([*FAULTY, "env.timeout=1"])
    stored = rows(framework.train(["checkpoint.resume_from=run", "env.timeout=null"]))
    assert "3 of 5 environments could not be restored, as environment 1 had hung" in (
        capsys.readouterr().err
    )
    assert (
        stored["state"].reshape(5, -1)[:, 3:6].tolist() == [[13, 50, 51]] * 3 + [[13, 14, 15]] * 2
    )
    assert stored["truncated"].reshape(5, -1)[:, 3].tolist() == [True] * 3 + [False] * 2


@pytest.mark.slow
def test_a_hang_in_a_checkpoint_ends_the_run_at_its_next_step():
    Path("state_dict").touch()
    with pytest.raises(
        FrameworkError, match=r"^Environment 1 .* hung.*null\. [^.]* shared[^.]*\.\n"
    ):
        framework.train([*FAULTY, "env.timeout=1", "checkpoint.every=10"])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "doing"), [("state_dict", "saved"), ("close", "closed")])
def test_a_hang_at_the_very_end_names_the_one_environment(method, doing, capsys):
    Path(method).touch()
    framework.train([*FAULTY, "env.timeout=1", "algo.total_steps=10"])
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "hung" in line]
    assert "Environment 1 " in warning
    assert f"being {doing}" in warning
