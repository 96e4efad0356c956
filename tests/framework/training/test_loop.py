import re
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import framework
from framework import FrameworkError
from framework.state import randomness
from framework.system import display
from tests.runs import ALGOS, COUNTING, TINY, metrics, rows, steps


def train(*overrides):
    return framework.train([*COUNTING, *overrides])


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("terminates", [True, False])
def test_one_row_for_each_observation(sync, terminates):
    kwargs = f"env.kwargs={{length:2,terminates:{terminates}}}"
    stored = rows(train(kwargs, f"env.sync_env={sync}", "algo.total_steps=3"))
    column = {key: value[:, 0].tolist() for key, value in stored.items()}
    assert column["state"] == [10, 11, 12, 50, 51]
    assert column["rewards"] == [0, 1, 2, 0, 1]
    assert column["is_first"] == [1, 0, 0, 1, 0]
    assert column["terminated"] == [0, 0, terminates, 0, 0]
    assert column["truncated"] == [0, 0, not terminates, 0, 0]
    assert column["actions"] == [1, 1, 0, 1, 1]
    assert column["age"] == [0, 1, 2, 0, 1]  # the agent's state starts anew with each episode


def test_environments_end_their_episodes_apart(seen):
    stored = rows(train("env.num_envs=2", "env.kwargs.length=[2,3]", "algo.total_steps=8"))
    assert stored["state"].reshape(2, -1).tolist() == [
        [10, 11, 12, 50, 51, 52],
        [10, 11, 12, 13, 50, 51],
    ]


@pytest.mark.parametrize(("terminates", "discount"), [(False, 0.9), (True, 0.0)])
def test_the_final_observation_is_kept_and_leads_nowhere(seen, terminates, discount):
    train(f"env.kwargs={{length:2,terminates:{terminates}}}", "algo.total_steps=4")
    columns = [torch.cat([b["state"], b["next_state"], b["_discounts"]], 1) for _, b in seen]
    expected = [[10, 11, 0.9], [11, 12, discount], [50, 51, 0.9], [51, 52, discount]]
    np.testing.assert_allclose(torch.cat(columns).unique(dim=0), expected)


@pytest.mark.parametrize(("ratio", "n_envs"), [(1, 1), (0.1, 1), (0.5, 4), (3, 2), (0.3, 3)])
def test_the_replay_ratio_counts_steps_after_the_warm_up(seen, ratio, n_envs):
    overrides = f"algo.replay_ratio={ratio}", f"env.num_envs={n_envs}", "algo.learning_starts=20"
    run = train(*overrides, "algo.total_steps=120")
    assert len(seen) == metrics(run)[-1]["updates"] == round(100 * ratio)
    assert seen[0][0] > 20


@pytest.mark.parametrize("algo", ALGOS)
def test_a_dry_run_updates_once_and_checkpoints(algo):
    run = framework.train([*TINY[algo], "dry_run=True", "buffer.memmap=True"])
    assert metrics(run)[-1]["updates"] == 1
    assert 0 < steps(run)[0] <= 32
    left = {path.name for path in run.iterdir()}
    assert left == {"checkpoints", "config.yaml", "metrics.jsonl", "provenance.jsonl"}


@pytest.mark.parametrize("source", ["transitions", "sequences"])
def test_priorities_return_to_the_rows_that_they_are_for(seen, monkeypatch, source):
    from tests.toys import CountingAgent

    overrides = "buffer=prioritized", f"algo.source={source}", "algo.learning_starts=39"
    with pytest.raises(FrameworkError, match=r"CountingAgent\.update to return '_priorities'"):
        train(*overrides)

    def update(self, batch):
        first = batch["state"].reshape(-1, 16)[0]
        seen.append(first)
        return {}, {"_priorities": (first == 51).float()}

    monkeypatch.setattr(CountingAgent, "update", update)
    train(*overrides, "algo.replay_ratio=20")
    assert seen[-1].unique().tolist() == [51]


def test_a_threshold_fires_when_it_is_crossed():
    endless = "env.num_envs=3", "env.kwargs.length=1000", "algo.replay_ratio=0.01"
    run = train(
        *endless, "checkpoint.every=100", "checkpoint.keep_last=null", "algo.total_steps=300"
    )
    assert steps(run) == [102, 201, 300]


def test_the_newest_checkpoints_are_kept_by_number():
    run = train("checkpoint.every=50", "algo.total_steps=150", "algo.replay_ratio=0.01")
    assert steps(run) == [100, 150]  # as text, 50 would come last
    assert [len(rows(path)["state"]) for path in sorted(run.glob("checkpoints/*"))] == [120, 180]


def test_metrics_reach_the_file_and_tensorboard():
    overrides = "logger=tensorboard", "logger.every=10", "env.info_keys=[depth]", "eval.episodes=1"
    run = train(*overrides, "algo.total_steps=25")
    lines = metrics(run)
    assert [line["step"] for line in lines] == [10, 20, 25]
    assert {(m["episode/return"], m["episode/length"], m["info/depth"]) for m in lines} == {
        (15, 5, 5)
    }
    assert [line["episode/count"] for line in lines] == [2, 2, 1]
    assert lines[-1]["eval/return"] == 15
    events = EventAccumulator(str(run)).Reload().Scalars("loss/toy")
    assert [(event.step, event.value) for event in events] == [(10, 1), (20, 1), (25, 1)]


def test_every_second_belongs_to_one_activity(monkeypatch):
    from tests.toys import Counting, CountingAgent

    clock = [0.0]

    def slow_down(cls, name, seconds):
        method = getattr(cls, name)

        def slow(*args):
            clock[0] += seconds
            return method(*args)

        monkeypatch.setattr(cls, name, slow)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    slow_down(Counting, "step", 1)
    slow_down(CountingAgent, "update", 10)
    slow_down(framework.CheckpointCallback, "remove", 1000)
    saves = "checkpoint.every=8", "checkpoint.keep_last=1", "checkpoint.background=False"
    line = metrics(train("algo.total_steps=20", *saves))[-1]
    spent = {key: value for key, value in line.items() if key.startswith("time/") and value}
    assert spent == {
        "time/env": 20,
        "time/update": 200,
        "time/checkpoint": 1000,
        "time/total": 1220,
    }


def test_no_two_runs_ranks_or_environments_share_a_seed():
    def derive():
        cases = [(seed, env, rank) for seed in (3, 4) for env in (0, 1) for rank in (0, 1)]
        return [randomness.derive(seed, "environments", env, rank) for seed, env, rank in cases]

    assert len(set(derive())) == 8
    assert derive() == derive()


@pytest.mark.parametrize("sync", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("env", ["CartPole-v1", "tests.toys:GlobalNoise-v0"])
def test_each_environment_has_its_own_repeatable_stream(env, sync):
    def first_observations(seed):
        envs = f"env.id={env}", "env.num_envs=2", f"env.sync_env={sync}"
        run = train(*envs, f"seed={seed}", "algo.total_steps=2")
        return rows(run)["state"][::2, 0].tolist()

    first, again, other = map(first_observations, (3, 3, 4))
    assert len({*first, *other}) == 4
    assert first == again


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "env.kwargs.fault=nan_state",
            "Environment 0 returned NaN or infinity in 'state' at step 3",
        ),
        ("env.kwargs.fault=nan_reward", "NaN or infinity in 'rewards' at step 3"),
        ("env.kwargs.fault=shape", "The observation 'state' does not fit"),
        ("env.kwargs.fault=old_gym", "step must return .observation, reward, terminated, trunc"),
        ("algo.nan_at=3", "'loss/toy' became nan at step 3"),
        ("algo.nan_weight_at=3", "The weight 'updates' is NaN at step 3"),
    ],
)
def test_bad_numbers_stop_the_run_before_a_checkpoint(tmp_path, override, message):
    with pytest.raises(FrameworkError, match=message):
        train(override, "checkpoint.every=1", "run_dir=run")
    assert steps(tmp_path / "run") == [1, 2]


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("env.info_keys=[depth,sucess]", "no episode so far has ended with info/sucess"),
        ("buffer.memmap_dir=x", "'buffer.memmap_dir' has no effect without buffer.memmap"),
        ("eval.every=5", "'eval.every' has no effect"),
        ("env.wrappers=[{_target_:gymnasium.wrappers.NormalizeObservation}]", "not part of the"),
        ("buffer=episode buffer.size=10 env.kwargs.length=99", "updates are skipped"),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_what_will_not_work_as_expected_gets_one_warning(capsys, overrides, warning):
    train("logger.every=10", *overrides.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert warning in line


def test_a_run_too_short_to_update_says_so(capsys):
    train("algo.learning_starts=100", "algo.total_steps=10")
    assert "too short: the first update is due near step 101" in capsys.readouterr().err


def test_the_user_sees_a_summary_plain_progress_and_what_to_do_next(capsys):
    run = train("algo.total_steps=10", "eval.episodes=2", "buffer.memmap=True", "run_dir=a [b]")
    out, err = capsys.readouterr()
    assert err == ""
    assert "\x1b" not in out
    assert "Observations  state [1]\nActions       Discrete(2)" in out
    assert re.search(r"ReplayBuffer, 2,000 rows, 46.0 kB, mapped in a \[b\]/", out)
    assert re.search(r"step 10/10  [\d,]+/s  return 15.0\n", out)
    assert "Return over 2 episodes: mean 15.0" in out
    assert f"python -m framework 'checkpoint.resume_from={run.absolute()}'" in out
    assert f"python -m framework eval '{run.absolute()}'" in out


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(display.console, "_force_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    train("algo.total_steps=10")
    assert re.search("━.*step 10/10", capsys.readouterr().out)


def test_a_long_transfer_shows_its_progress_and_a_short_one_does_not(monkeypatch, capsys):
    with closing(display.TransferProgress("Saving")) as progress:
        progress(1, 4)
        later = time.monotonic() + 60
        monkeypatch.setattr(time, "monotonic", lambda: later)
        progress(2, 4)
    assert capsys.readouterr().out == "Saving: 50%\n"


@pytest.mark.parametrize("length", [1, 3])
def test_modules_are_in_training_mode_only_for_updates_and_only_if_they_agree(length):
    run = train("algo._target_=tests.toys.ModalAgent", f"algo.length={length}")
    assert metrics(run)[-1]["training"] == 1
