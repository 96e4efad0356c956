"""Callbacks: their hooks, what they can do to a run, and their part in an exact resume."""

import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import framework
from framework.checkpoint.checkpoint_folder import list_checkpoints
from framework.cli import main
from framework.training import loop
from tests import runs
from tests.levels import Levelled, ManyLevels, Raising, Recording, SavedLevels, StopFrom
from tests.runs import COUNTING, ROOT, TINY, differences, metrics, rows, steps

slow = pytest.mark.slow
LINES = [*COUNTING, "logger.every=10"]
EVALUATED = [*LINES, "eval.every=20", "eval.episodes=1"]


def on_log(action):
    return SimpleNamespace(on_log=lambda run, metrics: action(run))


def test_each_hook_comes_at_its_steps():
    heard = Recording()
    run = framework.train([*EVALUATED, "logger.every=20", "checkpoint.every=30"], callbacks=[heard])
    updates = [line["updates"] for line in metrics(run)]
    assert heard.calls == [
        ("start", 0),
        ("log", 20, updates[0]),
        ("evaluation", 20, 15),
        ("saved", "step_30", True),
        ("log", 40, updates[1]),
        ("saved", "step_40", True),
        ("evaluation", 40, 15),
        ("end", 40),
    ]
    assert [(m["evaluations"], m["eval/return"]) for m in metrics(run)] == [(1, 15), (2, 15)]


def test_callbacks_that_only_look_leave_the_run_as_it_is():
    sizes, command = [], [*TINY["ppo"], "algo.total_steps=80", "logger.every=10"]
    looking = on_log(lambda run: sizes.append((run.buffer.n_stored, run.envs.get_attr("state"))))
    run = framework.train([*command, "checkpoint.every=20"], callbacks=[looking])
    assert differences(run, framework.train(command, callbacks=[Recording()])) == []
    assert differences(run, framework.train(command)) == []
    assert [n_rows for n_rows, _ in sizes[:2]] == [12, 22]


@pytest.mark.parametrize(
    ("env", "attribute", "more"),
    [
        (Levelled, None, ""),
        ("CartPole-v1", "gravity", ""),
        pytest.param(Levelled, "level", "env.kwargs.length=50", marks=slow),
        pytest.param(SavedLevels, None, "", marks=slow),
        pytest.param(ManyLevels, "level", "algo.rollout_steps=3", marks=slow),
        pytest.param(Levelled, None, "env.sync_env=False", marks=slow),
        pytest.param(Levelled, None, "fabric.devices=2 checkpoint.every=50", marks=slow),
    ],
)
def test_a_curriculum_goes_on_exactly_from_each_checkpoint(env, attribute, more, capfd):
    saves = "algo.total_steps=70 logger.every=7 checkpoint.every=14 checkpoint.keep_last=null"
    command = [*TINY["ppo"], *saves.split(), *more.split()]
    whole = framework.train(command, env=env, callbacks=[Raising(attribute)])
    assert metrics(whole)[-1]["lines"] == 10
    assert metrics(whole)[-1]["level"] > metrics(whole)[0]["level"]
    for checkpoint in list_checkpoints(whole / "checkpoints")[:-1]:
        config = {"checkpoint.resume_from": checkpoint}
        resumed = framework.train(config, env=env, callbacks=[Raising(attribute)])
        assert differences(whole, resumed) == [], checkpoint
    assert "not exact" not in capfd.readouterr().err


def test_what_is_set_before_the_first_step_shapes_the_first_episode_and_its_replay(capsys):
    def train(*command):
        starting = SimpleNamespace(on_train_start=lambda run: run.envs.set_attr("force_mag", 1.0))
        return framework.train(command, env="CartPole-v1", callbacks=[starting])

    whole = train(*COUNTING, "algo.total_steps=10", "checkpoint.every=5")
    assert rows(whole)["state"][1, 1] - rows(whole)["state"][0, 1] == pytest.approx(0.02, abs=0.005)
    assert differences(whole, train(runs.halfway(whole))) == []
    assert "not exact" not in capsys.readouterr().err


@slow
def test_a_callback_reaches_the_environments_of_actors():
    processes = set()
    asking = on_log(lambda run: processes.update(run.envs.call("process")))
    command = [*TINY["ppo"], "actors.count=2", "logger.every=20", "algo.total_steps=100"]
    run = framework.train(command, env=Levelled, callbacks=[Raising(), asking])
    assert len(processes - {os.getpid()}) == 2
    more = {"checkpoint.resume_from": run, "algo.total_steps": 140}
    last = metrics(framework.train(more, env=Levelled, callbacks=[Raising(), asking]))[-1]
    assert (last["lines"], last["level"]) == (7, 2 * (1 + sum(range(8))))


@slow
def test_the_manuals_curriculum_survives_a_kill(start, monkeypatch):
    page = (ROOT / "howto" / "callbacks.md").read_text()
    Path("curriculum.py").write_text(re.search(r"(?s)# curriculum.py\n.*?(?=```)", page)[0])
    command = [*TINY["ppo"], "algo.total_steps=4000", "checkpoint.every=300", "logger.every=100"]
    command += ["callbacks=[{_target_:curriculum.Curriculum,pass_mark:18}]"]
    again = [*command, "run_dir=run", "checkpoint.resume_from=auto"]
    killed = start(*again)
    while max(steps(Path("run")), default=0) < 900:
        assert killed.poll() is None
        time.sleep(0.005)
    os.kill(killed.pid, signal.SIGKILL)
    killed.wait()
    reached = max(steps(Path("run")))
    for words in again, [*command, "run_dir=whole"]:
        assert runs.start(*words).communicate()[1] == ""
    assert differences(Path("run"), Path("whole")) == []
    levels = {line["step"] <= reached: line["curriculum/level"] for line in metrics(Path("run"))}
    assert 1 < levels[True] < levels[False]


def test_a_stopped_run_goes_on_as_if_it_had_not_been():
    command = [*TINY["sac"], "algo.total_steps=60", "logger.every=10", "eval.episodes=1"]
    command += ["env.max_episode_steps=9"]
    run = framework.train(command, callbacks=[StopFrom(30)])
    assert steps(run) == [30]
    framework.train([f"checkpoint.resume_from={run}"])
    assert differences(run, framework.train(command)) == []


@pytest.mark.parametrize(("hook", "step"), [("on_train_start", 0), ("on_checkpoint_saved", 15)])
def test_other_hooks_can_stop_too(hook, step):
    stopping = SimpleNamespace(**{hook: lambda run, *_: run.stop()})
    assert steps(framework.train([*LINES, "checkpoint.every=15"], callbacks=[stopping])) == [step]


@slow
def test_one_rank_stops_all():
    run = framework.train([*LINES, "fabric.devices=2"], callbacks=[StopFrom(20, rank=1)])
    assert steps(run) == [20]


def test_stop_at_ends_the_run_for_good_unless_it_is_raised(capsys):
    command = [*EVALUATED, "algo.total_steps=100", "run_dir=run", "checkpoint.resume_from=auto"]
    for _ in range(2):
        run = framework.train([*command, "eval.stop_at=15"])
        assert (steps(run), metrics(run)[-1]["step"]) == ([20], 20)
        out = capsys.readouterr().out
        assert "The return, 15, has reached eval.stop_at=15." in out and "stop_at=null" in out
    assert (run / "best" / "step_20").exists()
    assert steps(framework.train([*command, "eval.stop_at=15.5"])) == [20, 100]
    with pytest.raises(framework.ConfigError, match=r"'eval\.stop_at' needs .* eval\.every"):
        framework.train([*COUNTING, "eval.stop_at=1"])


def test_an_evaluation_that_a_resume_made_up_counts_once_though_that_resume_dies(monkeypatch):
    def interrupted(*_):
        signal.raise_signal(signal.SIGTERM)
        raise loop.Interrupted

    command = [*EVALUATED, "run_dir=run", "checkpoint.resume_from=auto"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop, "evaluate", interrupted)
        framework.train(command, callbacks=[Recording()])
    with pytest.raises(ZeroDivisionError):
        framework.train(command, callbacks=[Recording(), on_log(lambda run: 1 / 0)])
    run = framework.train(command, callbacks=[Recording()])
    assert differences(run, framework.train(EVALUATED, callbacks=[Recording()])) == []


@pytest.mark.parametrize("key", ["callbacks", "fabric.callbacks"])
def test_callbacks_from_the_config_keep_their_state(key):
    command = [*LINES, "env.make._target_=tests.levels.Levelled"]
    named = f"{key}=[{{_target_:tests.levels.Raising}}]"
    run = framework.train([*command, named, "checkpoint.every=20"])
    assert differences(run, framework.train(command, callbacks=[Raising()])) == []
    again = [named] * (key == "fabric.callbacks")  # which can be of any class
    assert differences(run, framework.train([runs.halfway(run), *again])) == []


def test_a_checkpoint_cannot_name_just_any_function_as_a_callback(capsys):
    run = framework.train([*LINES, "callbacks=[{_target_:tests.levels.stop_from,step:10}]"])
    assert main([f"checkpoint.resume_from={run}"]) == 2
    assert "callbacks.0._target_=tests.levels.stop_from" in capsys.readouterr().err
    assert main(["eval", str(run), "episodes=1"]) == 0


def test_state_goes_back_by_class_and_a_missing_callback_is_named(capsys):
    first = [Raising(), Recording(), StopFrom(20)]
    run = framework.train(LINES, env=Levelled, callbacks=first)
    assert "env=..., callbacks=...)" in capsys.readouterr().out
    later = [on_log(bool), Raising()]
    framework.train({"checkpoint.resume_from": run}, env=Levelled, callbacks=later)
    assert later[1].lines == 4
    assert "not exact: it lacks the run's callbacks Recording, StopFrom." in capsys.readouterr().err


@pytest.mark.parametrize(("single", "found"), [(False, [5]), (True, [])])
def test_the_last_hooks_reach_the_environments_unless_there_can_be_only_one(single, found):
    seen = []
    last = SimpleNamespace(on_train_end=lambda run: seen.extend(run.envs.get_attr("length")))
    framework.train([*EVALUATED, f"env.single_instance={single}"], callbacks=[last])
    assert seen == found


class Misspelt(StopFrom):
    def on_evaluate(self, run, metrics): ...


def test_a_misspelt_hook_is_named_and_nan_is_left_out(capsys):
    logging = on_log(lambda run: run.log({"none": np.nan, "one": np.ones(1)}))
    [line] = metrics(framework.train(LINES, callbacks=[logging, Misspelt(0)]))
    assert (line["one"], "none" in line) == (1, False)
    assert re.search("on_evaluate is no hook.*mean 'on_evaluation'", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (Raising(), "must be a list"),
        ([Raising], r"Write Raising\(\)"),
        ([print], "none of the hooks on_train_start"),
        ([SimpleNamespace(on_log=max, state_dict=dict)], "both state_dict and load_state_dict"),
        ([on_log(lambda run: run.log({"a": [1, 2]}))], "'a' must be one number"),
        ([on_log(lambda run: run.log({"step": 1}))], "under the name 'step'"),
        ([on_log(lambda run: run.envs.set_attr("lenght", 1))], "Counting nor.*mean 'length'"),
        ([on_log(lambda run: run.envs.call("reset", object()))], "arguments for reset"),
        (
            [SimpleNamespace(on_log=max, state_dict=object, load_state_dict=id)],
            "Cannot save 'callbacks.SimpleNamespace'",
        ),
    ],
)
def test_mistakes_are_named(callbacks, message):
    with pytest.raises(framework.FrameworkError, match=message):
        framework.train(LINES, callbacks=callbacks)


@slow
def test_a_sweep_counts_a_job_that_reached_its_score_as_finished(capsys):
    sweep = ["-m", *EVALUATED, "eval.stop_at=15", "run_dir=all", "checkpoint.resume_from=auto"]
    for outcome in "finished", "finished earlier":
        assert main(sweep) == 0
        assert capsys.readouterr().out.endswith(f"  {outcome}\n")


def test_a_hook_with_other_arguments_is_refused_at_the_start():
    with pytest.raises(framework.ConfigError, match=r"on_log must take \(run, metrics\)"):
        framework.train(LINES, callbacks=[SimpleNamespace(on_log=lambda run: None)])
