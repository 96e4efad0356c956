"""Actors in processes of their own."""

import json
import multiprocessing
import os
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import framework
from framework import ConfigError, FrameworkError
from framework.checkpoint.checkpoint_folder import find_checkpoint
from tests.runs import COUNTING, TINY, metrics, rows, spawned_by, steps

slow = pytest.mark.slow
APART = [*COUNTING, "actors.count=1"]
UNTIL_STOPPED = ["run_dir=run", "algo.total_steps=1e7", "checkpoint.every=100"]
ENDLESS = [*APART, *UNTIL_STOPPED]


def test_the_ratio_holds_from_both_sides_and_a_resume_goes_on_where_it_stopped(seen):
    limits = "actors.lead=4", "actors.refresh_every=2", "algo.replay_ratio=2"
    endless = "env.id=tests.toys:Saveable-v0", "env.kwargs.length=1000"
    run = framework.train([*APART, *limits, *endless, "algo.total_steps=60"])
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=120"])
    assert metrics(run)[-1]["updates"] == len(seen) == 240
    # The learner never gets ahead of the steps, and no step is further ahead of it than the lead.
    assert [step for step, _ in seen] == np.repeat(range(1, 121), 2).tolist()
    assert all(batch["next_state"].max() - 10 <= step + 4 for step, batch in seen)
    stored = rows(run)
    assert stored["state"][:, 0].tolist() == list(range(10, 10 + len(stored["state"])))
    assert 121 <= len(stored["state"]) <= 125
    staleness = 2 * np.arange(len(stored["version"])) - stored["version"][:, 0]
    assert 0 <= staleness.min() <= staleness.max() <= 2 * (3 * 4 + 2)


@slow
def test_rollouts_follow_each_other_without_a_gap(seen):
    rollouts = "algo.source=rollouts", "algo.length=20", "env.kwargs.length=1000"
    actors = "actors.count=2", "env.num_envs=3", "checkpoint.every=50"
    framework.train([*APART, *rollouts, *actors, "algo.total_steps=300"])
    assert len(seen) == 5
    for i, (_, batch) in enumerate(seen):
        assert batch["state"][..., 0].T.tolist() == [list(range(10 + 20 * i, 31 + 20 * i))] * 3
        assert i - 2 <= batch["version"].min() <= batch["version"].max() <= i


@slow
@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("ppo", "exp=ppo_decoupled env.frame_stack=2 algo.normalize_observations=True"),
        ("sac", "exp=sac_decoupled buffer=prioritized env.frame_stack=2 env.sync_env=False"),
        ("dreamer_v3", "actors.count=2 buffer.memmap=True"),
        ("dreamer_v3", "actors.count=2 buffer=episode buffer.size=400 env.max_episode_steps=9"),
        ("ppo", "actors.count=1 buffer.device=cpu"),
        *((algo, "actors.count=1") for algo in ("ppo_recurrent", "p2e_dv1")),
    ],
)
def test_each_family_trains_resumes_and_goes_on_coupled(algo, options):
    run = framework.train([*TINY[algo], *options.split(), "algo.total_steps=100"])
    updates = [metrics(run)[-1]["updates"]]
    for overrides in (["algo.total_steps=200"], ["algo.total_steps=300", "actors.count=0"]):
        framework.train([f"checkpoint.resume_from={run}", *overrides])
        updates.append(metrics(run)[-1]["updates"])
    assert 0 < updates[0] < updates[1] < updates[2]
    assert multiprocessing.active_children() == []


@slow
def test_a_dead_actor_gives_a_checkpoint_and_an_error(start, tmp_path, capsys):
    process = start(*ENDLESS, "actors.count=2", "env.num_envs=2", "env.id=CartPole-v1")
    spawned_by(process)[1].kill()
    _, err = process.communicate(timeout=60)
    step = steps(tmp_path / "run")[-1]
    assert process.returncode == 1
    # If it dies just as a checkpoint is due, that one warns of it first.
    assert [line for line in err.splitlines() if "lacks the environments" not in line] == [
        "Error: Actor 1 died with exit code -9 (Killed).",
        f"There is a checkpoint at step {step}, in run.",
    ]
    run = framework.train(["checkpoint.resume_from=run", f"algo.total_steps={step + 50}"])
    assert steps(run)[-1] == step + 50
    assert "1 of 2 environments could not be restored" in capsys.readouterr().err


@slow
def test_an_environments_error_reaches_the_user_with_its_traceback(tmp_path):
    with pytest.raises(
        FrameworkError, match=r"(?s)Actor 0 raised Zero.*toys\.py.*the simulator broke"
    ):
        framework.train([*ENDLESS, "env.kwargs.fault=raise"])
    assert rows(tmp_path / "run")["state"][:, 0].tolist() == [10, 11, 12]
    assert multiprocessing.active_children() == []


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_actors_outlive_a_signal_to_the_group_but_not_the_learner(start, tmp_path, number):
    process = start(*ENDLESS)
    os.kill(-process.pid if number == signal.SIGINT else process.pid, number)
    _, err = process.communicate(timeout=60)  # the actors hold its pipes, so they have ended too
    assert (process.returncode, err) == ({signal.SIGINT: 130}.get(number, -9), "")
    assert None not in find_checkpoint(tmp_path / "run").state()["ranks"][0]["feed"]["actors"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actors.count=2", "each actor needs an environment"),
        ("actors.device=abacus", "'actors.device' cannot be used"),
    ],
)
def test_what_cannot_go_with_actors_is_refused_by_name(tmp_path, override, message):
    with pytest.raises(ConfigError, match=message):
        framework.train([*APART, override])
    assert list(tmp_path.iterdir()) == []


def test_too_little_shared_memory_is_named(monkeypatch):
    full = Mock(disk_usage=lambda _: Mock(free=1))
    monkeypatch.setattr("framework.system.capacity.shutil", full)
    with pytest.raises(FrameworkError, match="raise --shm-size"):
        framework.train(APART)


@pytest.mark.parametrize(
    "buffer",
    [
        "buffer=episode",
        pytest.param("buffer.sampler._target_=sheeprl_buffers.WithoutReplacement", marks=slow),
    ],
)
def test_a_buffer_that_cannot_be_shared_gets_every_row_once_across_a_resume(buffer, seen):
    envs = "env.id=tests.toys:Saveable-v0", "env.num_envs=3", "actors.count=2"
    run = framework.train([*COUNTING, *envs, *buffer.split(), "checkpoint.every=10"])
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=100"])
    stored = rows(run)
    assert stored["is_first"][0]
    assert (~stored["is_first"]).sum() >= 100 - 3 * 4  # open episodes may be left out
    for episode in np.split(stored["state"][:, 0], np.flatnonzero(stored["is_first"])[1:]):
        assert (episode % 40).tolist() == list(range(10, 10 + len(episode)))
    starts, counts = np.unique(stored["state"][stored["is_first"]], return_counts=True)
    assert starts.tolist() == list(range(10, 10 + 40 * len(starts), 40))
    assert counts.tolist() == sorted(counts, reverse=True)
    assert counts[0] == 3
    assert len(seen) > 60
    assert all((batch["next_state"] == batch["state"] + 1).all() for _, batch in seen)


def assert_one_agent_learnt_from_different_rows(run):
    notes = [Path(f"witness_{rank}.jsonl").read_text().splitlines() for rank in (0, 1)]
    batches, agents = np.array([[json.loads(line) for line in rank] for rank in notes]).T
    assert len(agents) == find_checkpoint(run).state()["learner"]["updates"] > 0
    assert (agents[:, 0] == agents[:, 1]).all()
    assert (batches[:, 0] != batches[:, 1]).all()
    assert not np.isin(rows(run, 0)["state"][0], rows(run, 1)["state"]).all()


@slow
def test_ranks_with_actors_learn_one_agent_from_their_own_rollouts_and_resume(capfd):
    agent = "algo._target_=tests.witness.PPO", "algo.normalize_observations=True"
    apart = "fabric.devices=2", "actors.count=1", "checkpoint.every=50"
    run = framework.train([*TINY["ppo"], *agent, *apart, "algo.total_steps=150"])
    before = metrics(run)[-1]["updates"]
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=400"])
    assert metrics(run)[-1]["updates"] > before > 0
    assert_one_agent_learnt_from_different_rows(run)
    assert capfd.readouterr().err == ""


@slow
def test_the_death_of_one_ranks_actor_gives_a_checkpoint_of_all_ranks(start, tmp_path):
    episodes = "buffer=episode", "buffer.size=400", "env.max_episode_steps=9"
    apart = "fabric.devices=2", "actors.count=1", "algo._target_=tests.witness.SAC"
    process = start(*TINY["sac"], *episodes, *apart, *UNTIL_STOPPED)
    spawned_by(spawned_by(process)[1])[0].kill()
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert err.splitlines()[-2:] == [
        "Error: Actor 0 of rank 1 died with exit code -9 (Killed).",
        f"There is a checkpoint at step {steps(tmp_path / 'run')[-1]}, in run.",
    ]
    assert_one_agent_learnt_from_different_rows(tmp_path / "run")
