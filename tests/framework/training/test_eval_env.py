"""`eval.env`, and `eval/success`."""

import json
from pathlib import Path

import pytest

import framework
from framework.cli import main
from tests.runs import COUNTING, TINY, differences, metrics
from tests.simulators import MODES

LEVELS = [*COUNTING, "env.make._target_=tests.levels.Levelled", "eval.episodes=4"]
MANY = [*COUNTING, "env.make._target_=tests.levels.ManyLevels", "env.num_envs=4", "eval.episodes=4"]


def test_evaluations_and_the_eval_command_play_the_variant(capsys):
    run = framework.train([*LEVELS, "env.kwargs.length=2", "eval.env.kwargs.level=10"])
    assert (metrics(run)[-1]["episode/return"], metrics(run)[-1]["eval/return"]) == (2, 20)
    for options, mean in ("", 20), ("env.kwargs.level=3", 6), ("eval.env.kwargs.length=1", 10):
        capsys.readouterr()
        assert main(["eval", str(run), "json=True", *options.split()]) == 0
        assert json.loads(capsys.readouterr().out)["mean"] == mean


def test_a_variant_leaves_training_alone():
    command = [*TINY["ppo"], "algo.total_steps=64", "eval.every=32", "eval.episodes=1"]
    run = framework.train([*command, "eval.env.max_episode_steps=3"])
    assert [line["eval/length"] for line in metrics(run)] == [3, 3]
    assert all("/eval/" in key for key in differences(run, framework.train(command)))


def test_an_id_replaces_a_factory_and_its_arguments():
    counting = "env.make={_target_:tests.toys.Counting,length:2}"
    variant = "eval.env.id=tests.toys:Saveable-v0", "eval.episodes=1"
    assert metrics(framework.train([*COUNTING, counting, *variant]))[-1]["eval/return"] == 15


def test_a_batched_simulators_variant_may_be_batched_or_plain(noted):
    last = metrics(framework.train([*MANY, "eval.env.make.level=10"]))[-1]
    assert (last["eval/length"], last["eval/return"]) == (3.75, 37.5)
    last = metrics(framework.train([*MANY, "eval.env.make._target_=tests.simulators.One"]))[-1]
    assert (last["eval/length"], last["eval/return"]) == (1, 1.5)


@pytest.mark.parametrize(
    ("command", "wrong", "message"),
    [
        (LEVELS, "eval.env.idd=x", r"'eval\.env\.idd'.*mean 'id'"),
        (LEVELS, "eval.env.kwargs.levle=1", r"With 'eval\.env'.*mean 'level'"),
        (LEVELS, "eval.env.id=CartPole-v1", r"'eval\.env' has .*state \[4\].*for .*state \[2\]"),
        (MANY, "eval.env.make.level=2 env.single_instance=True", "needs a second simulator"),
    ],
)
def test_a_variant_that_cannot_work_is_refused_before_training(command, wrong, message):
    with pytest.raises(framework.ConfigError, match=message):
        framework.train([*command, *wrong.split()])
    assert not Path("runs").exists()


def test_a_checkpoint_cannot_hide_a_call_in_the_variant(capsys):
    run = framework.train([*LEVELS, "eval.env.wrappers=[{_target_:tests.toys.add_bonus,bonus:1}]"])
    [*_, resume, evaluate] = capsys.readouterr().out.splitlines()
    assert main([f"checkpoint.resume_from={run}"]) == main(["eval", str(run)]) == 2
    assert main(resume.split()[4:]) == main(evaluate.split()[4:]) == 0


@pytest.mark.parametrize(("key", "share"), [("is_success", 0.25), ("success", 0.25), ("won", None)])
def test_success_is_the_share_of_episodes_that_end_with_it(key, share, capsys):
    run = framework.train([*LEVELS, f"env.kwargs.success_key={key}"])
    assert metrics(run)[-1].get("eval/success") == share
    capsys.readouterr()
    assert main(["eval", str(run), "json=True"]) == 0
    assert json.loads(capsys.readouterr().out).get("success") == share


@pytest.mark.parametrize("mode", MODES)
def test_success_in_a_batched_simulator(mode):
    assert metrics(framework.train([*MANY, f"env.make.mode={mode}"]))[-1]["eval/success"] == 0.5
