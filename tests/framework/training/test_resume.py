"""A stopped run, resumed, is the same run."""

import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import framework
from framework import ConfigError
from tests.pairwise import pairwise
from tests.runs import COUNTING, ON_POLICY, TINY, differences, files, metrics, rows, steps
from tests.toys import signal_at

slow = pytest.mark.slow
SHORT = ["env.max_episode_steps=13", "algo.total_steps=160", "logger.every=25"]
NORMALIZERS = ",".join(
    f"{{_target_:gymnasium.wrappers.Normalize{x}}}" for x in ("Observation", "Reward")
)


def stop_and_resume(overrides, stops, monkeypatch, tmp_path):
    """Stop at each of these steps, and move the folder before resuming."""
    command = [*overrides, "run_dir=stopped"]
    for i, step in enumerate(stops):
        with monkeypatch.context() as patch:
            signal_at(patch, step)
            with pytest.raises(SystemExit):
                framework.train(command)
        moved = (tmp_path / (f"moved{i - 1}" if i else "stopped")).rename(tmp_path / f"moved{i}")
        command = [f"checkpoint.resume_from={moved}"]
    return framework.train(command)


@pytest.fixture
def check_exact(monkeypatch, tmp_path, capsys):
    def check(overrides, total=160):
        straight = framework.train(overrides)
        stops = np.sort(np.random.default_rng(0).choice(total // 8 - 1, 3, replace=False)) * 8 + 3
        resumed = stop_and_resume(overrides, stops, monkeypatch, tmp_path)
        assert "not exact" not in capsys.readouterr().err
        assert metrics(straight)[-1]["updates"] > 0
        assert differences(straight, resumed) == []

    return check


def pairings():
    """Each kind of source with each buffer, and every other algorithm with one or two."""
    buffers = "replay", "sequential", "env_independent", "episode", "prioritized"
    families, others = list(TINY)[:3], list(TINY)[3:]

    def suits(algo, buffer, memmap):
        return algo not in ON_POLICY or buffer not in ("episode", "prioritized")

    quick = {("ppo", "replay"), ("sac", "episode"), ("dreamer_v3", "prioritized")}
    for case in pairwise(families, buffers, (True, False), allowed=suits):
        yield pytest.param(*case, marks=() if case[:2] in quick else slow)
    for i, algo in enumerate(others):
        for buffer in ("replay",) if algo in ON_POLICY else ("prioritized", "episode")[: 1 + i % 2]:
            yield pytest.param(algo, buffer, i % 3 == 0, marks=slow)


@pytest.mark.parametrize(("algo", "buffer", "memmap"), list(pairings()))
def test_algorithms_and_buffers(check_exact, algo, buffer, memmap):
    check_exact([*TINY[algo], *SHORT, f"buffer={buffer}", f"buffer.memmap={memmap}"])


SETTINGS = [
    ("sac", "env.frame_stack=3 env.action_repeat=2 algo.n_step=3 eval.every=50 eval.episodes=1"),
    ("ppo", "env.sync_env=False algo.normalize_observations=True algo.normalize_rewards=True"),
]
MORE_SETTINGS = [
    ("ppo", "env.id=tests.toys:Saveable-v0 env.frame_stack=2"),
    ("ppo", "env.id=tests.toys:GlobalNoise-v0 env.kwargs.length=99 env.max_episode_steps=45"),
    ("ppo", "env.id=tests.toys:GlobalNoise-v0 env.sync_env=False"),
    ("ppo", "env.id=tests.toys:Layout-v0"),
    ("ppo", f"env.wrappers=[{NORMALIZERS}]"),
    ("ppo", "env=atari env.max_episode_steps=300"),
    ("sac", "env.id=Ant-v5"),
    ("dreamer_v3", "buffer=prioritized buffer.device=cpu env.frame_stack=2"),
    ("dreamer_v3", "env.sync_env=False buffer.memmap=True"),
    ("dreamer_v3", "env.id=tests.toys:Recall-v0 env.kwargs.observe=both"),
]


@pytest.mark.parametrize(
    ("algo", "extra"), [*SETTINGS, *(pytest.param(*case, marks=slow) for case in MORE_SETTINGS)]
)
def test_other_settings_and_environments(check_exact, algo, extra):
    check_exact([*TINY[algo], *SHORT, *extra.split()])


@pytest.mark.parametrize("algo", [pytest.param(a, marks=[slow] * (a != "sac")) for a in TINY])
def test_checkpointing_logging_and_evaluating_leave_no_trace(trained, algo):
    busy = "checkpoint.every=37", "logger.every=7", "eval.every=41", "eval.episodes=1"
    runs = trained(*TINY[algo], *SHORT), framework.train([*TINY[algo], *SHORT, *busy])
    assert {key.split("/")[1] for key in differences(*runs)} == {"metrics"}


def test_the_comparison_notices_another_seed(trained):
    runs = trained(*TINY["sac"], *SHORT), framework.train([*TINY["sac"], *SHORT, "seed=1"])
    assert {key.split("/")[1] for key in differences(*runs)} >= {"agent", "trainables", "rows"}


def test_a_finished_run_goes_on_as_if_it_had_been_longer(trained):
    straight = trained(*TINY["sac"], *SHORT)
    half = framework.train([*TINY["sac"], *SHORT, "algo.total_steps=75"])
    framework.train([f"checkpoint.resume_from={half}", "algo.total_steps=160"])
    assert differences(straight, half) == []


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("env.id=tests.toys:Unrepeatable-v0", "gave another episode"),
        ("checkpoint.replay_limit=2", "longer than checkpoint.replay_limit"),
    ],
)
@pytest.mark.parametrize("buffer", ["replay", pytest.param("episode", marks=slow)])
def test_an_episode_that_cannot_be_restored_is_truncated(capsys, override, reason, buffer):
    overrides = override, f"buffer={buffer}", "env.kwargs.length=7", "algo.total_steps=3"
    run = framework.train([*COUNTING, *overrides])
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=10"])
    stored = rows(run)
    assert np.flatnonzero(stored["is_first"]).tolist() == [0, 4]
    assert np.flatnonzero(stored["truncated"]).tolist() == [3, 11]
    warnings = capsys.readouterr().err
    assert warnings.count("not exact") == 1
    assert reason in warnings


@slow
@pytest.mark.parametrize(
    ("wrappers", "method"),
    [
        ("[]", "from their state_dict"),
        ("[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}]", "by replaying"),
    ],
)
def test_state_dict_carries_what_outlasts_an_episode(capsys, wrappers, method):
    overrides = "env.id=tests.toys:Saveable-v0", f"env.wrappers={wrappers}", "algo.total_steps=12"
    run = framework.train([*COUNTING, *overrides])
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=16"])
    assert rows(run)["state"][12:, -1].tolist() == [90, 91, 92, 93, 94, 95, 130, 131]
    assert f"restored {method}" in capsys.readouterr().out


def test_without_its_buffer_a_resume_warns_and_refills(seen, capsys):
    schedule = "algo.replay_ratio=0.5", "algo.learning_starts=20", "env.num_envs=4"
    endless = "env.kwargs.length=1000", "buffer.checkpoint=False", "algo.total_steps=100"
    run = framework.train([*COUNTING, *schedule, *endless])
    assert not list(run.glob("checkpoints/*/buffer_0"))
    seen.clear()
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=132"])
    assert [step for step, _ in seen] == [124, 124, 128, 128, 132, 132]
    assert "the buffer was not saved" in capsys.readouterr().err


def test_each_step_is_logged_once_after_a_kill():
    overrides = "logger=tensorboard", "logger.every=10", "checkpoint.every=20"
    run = framework.train([*COUNTING, *overrides])
    shutil.rmtree(run / "checkpoints" / "step_40")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5')
    framework.train([f"checkpoint.resume_from={run}"])
    assert [line["step"] for line in metrics(run)] == [10, 20, 30, 40]
    events = EventAccumulator(str(run)).Reload().Tensors("loss/toy")
    assert [event.step for event in events] == [10, 20, 30, 40]


@pytest.mark.parametrize("how", ["older", "run_dir", "copied"])
def test_a_fork_leaves_its_parent_untouched(trained, tmp_path, how):
    parent = trained(*TINY["sac"], *SHORT, "buffer.memmap=True", "checkpoint.every=80", to="parent")
    older = parent / "checkpoints" / f"step_{steps(parent)[0]}"
    before = files(parent)
    command = {
        "older": [f"checkpoint.resume_from={older}"],
        "run_dir": ["checkpoint.resume_from=parent", "run_dir=child"],
        "copied": [f"checkpoint.resume_from={shutil.copytree(older, tmp_path / 'alone')}"],
    }[how]
    child = framework.train(command)
    assert child.absolute() != parent
    assert files(parent) == before
    lost_history = {"metrics"} if how == "copied" else set()
    assert {key.split("/")[1] for key in differences(parent, child)} == lost_history


@slow
def test_a_fork_can_be_resumed_from_its_first_moment(tmp_path):
    run = framework.train([*COUNTING])
    fork = [f"checkpoint.resume_from={run}", "run_dir=fork", "algo.total_steps=80"]
    with pytest.raises(framework.FrameworkError, match="nan"):
        framework.train([*fork, "algo.nan_at=45"])
    assert steps(framework.train(["checkpoint.resume_from=fork", "algo.nan_at=-1"])) == [40, 80]


@slow
@pytest.mark.parametrize("change", ["env.num_envs=2", "checkpoint.replay_limit=0"])
def test_a_fork_that_starts_its_episodes_anew_also_does_from_its_first_checkpoint(capsys, change):
    run = framework.train([*COUNTING, "algo.total_steps=3", "checkpoint.replay_limit=1"])
    fork = [f"checkpoint.resume_from={run}", "run_dir=fork", "algo.total_steps=11", change]
    fork = framework.train(fork)
    assert capsys.readouterr().err.count("not exact") == 1
    again = framework.train(["checkpoint.resume_from=fork/checkpoints/step_3"])
    assert "not exact" not in capsys.readouterr().err
    assert differences(fork, again) == []


def test_a_torn_line_costs_no_other():
    run = framework.train([*COUNTING, "logger.every=10"])
    torn = "?" + (run / "metrics.jsonl").read_text()
    (run / "metrics.jsonl").write_text(torn)
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=50"])
    assert (run / "metrics.jsonl").read_text().startswith(torn + '{"step": 50')


@pytest.mark.parametrize("episode", [1, pytest.param(3, marks=slow)], ids=["periodic", "final"])
def test_a_signal_does_not_wait_for_an_evaluation_and_the_resume_makes_it_up(
    monkeypatch, tmp_path, episode
):
    command = [*TINY["ppo"], *SHORT, "eval.every=60", "eval.episodes=1", "buffer.memmap=True"]
    resets = iter([False] * (episode - 1) + [True])
    with monkeypatch.context() as patch:
        patch.setattr(framework.Policy, "reset", lambda _: next(resets) and signal.raise_signal(15))
        with pytest.raises(SystemExit):
            framework.train([*command, "run_dir=a"])
    assert sum("eval/return" in line for line in metrics(tmp_path / "a")) == episode - 1
    assert not list(tmp_path.glob("a/buffer-scratch-*"))
    assert (
        differences(framework.train(["checkpoint.resume_from=a"]), framework.train(command)) == []
    )


def test_a_fork_does_not_overwrite_a_run():
    run = framework.train([*COUNTING, "checkpoint.every=20", "run_dir=a"])
    with pytest.raises(ConfigError, match="forks a new run, and a already holds one"):
        framework.train([f"checkpoint.resume_from={run}/checkpoints/step_20", "run_dir=a"])


@slow
def test_repeating_a_forks_command_continues_it_and_a_changed_one_is_refused(monkeypatch):
    command = [*COUNTING, "env.id=tests.toys:Saveable-v0"]
    run, other = (framework.train([*command, f"run_dir={name}"]) for name in "ab")
    fork = [f"checkpoint.resume_from={run}", "algo.total_steps=80"]
    signal_at(monkeypatch, 60)
    with pytest.raises(SystemExit):
        framework.train([*fork, "run_dir=fork"])
    for change in ("algo.replay_ratio=2", f"checkpoint.resume_from={other}"):
        with pytest.raises(ConfigError, match="already holds one"):
            framework.train([*fork, "run_dir=fork", change])
    again = framework.train([*fork, "run_dir=fork"])
    assert steps(again)[-2:] == [60, 80]
    assert differences(again, framework.train([*fork, "run_dir=whole"])) == []


def test_auto_starts_continues_and_then_says_finished(trained, monkeypatch, capsys):
    command = [*TINY["ppo"], *SHORT, "run_dir=a", "checkpoint.resume_from=auto"]
    with monkeypatch.context() as patch:
        signal_at(patch, 50, signal.SIGUSR1)
        with pytest.raises(SystemExit):
            framework.train(command)
    run = framework.train(command)
    assert "->" not in capsys.readouterr().out
    assert differences(run, trained(*TINY["ppo"], *SHORT)) == []
    before = files(run)
    assert framework.train(command) == run
    assert "This run is finished" in capsys.readouterr().out
    assert files(run) == before


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize("other", ["seed=1", "exp=dreamer_v3", "env.id=Acrobot-v1"])
def test_auto_refuses_another_runs_folder(trained, other, has_checkpoint):
    short = "dry_run=True", "eval.episodes=0", "checkpoint.resume_from=auto"
    run = trained("exp=ppo", *short, to="a")
    if not has_checkpoint:
        shutil.rmtree(run / "checkpoints")
    with pytest.raises(ConfigError, match=f"cannot go on with {other}"):
        framework.train(["exp=ppo", other, *short, "run_dir=a"])


def test_a_new_run_does_not_overwrite_an_old_one():
    before = files(framework.train([*COUNTING, "run_dir=a"]))
    with pytest.raises(ConfigError, match="already holds a run"):
        framework.train([*COUNTING, "run_dir=a"])
    assert files(framework.train(["checkpoint.resume_from=a"])) == before
