"""A command that is run again, as a requeued job's is, means the same config."""

import copy
import random
from pathlib import Path

import pytest

import framework
from framework import ConfigError
from framework.checkpoint.checkpoint_folder import find_checkpoint
from framework.cli import main
from framework.config.command import Command
from framework.config.files import ConfigFiles
from framework.report import provenance
from framework.training.start import plan_start
from tests.runs import COUNTING, ROOT, steps

AUTO = "checkpoint.resume_from=auto"
FILES = {
    "exp/mine": """
        defaults: [sac, _self_]
        algo: {tau: "${algo.lr}"}
        env:
          kwargs: {g: 2.0, pay: {1: 7, 2: 9}}
          wrappers: [{_target_: a.A, x: 1}, {_target_: a.B}, {_target_: a.C}]
    """,
    "exp/automatic": "{defaults: [mine, _self_], checkpoint: {resume_from: auto}}",
    "exp/toy": """
        algo: {_target_: tests.toys.CountingAgent}
        env:
          kwargs: {length: 4}
          wrappers:
            - {_target_: gymnasium.wrappers.ClipReward, max_reward: 1}
            - {_target_: gymnasium.wrappers.ClipReward, max_reward: 2}
            - {_target_: gymnasium.wrappers.ClipReward, max_reward: 3}
    """,
    "env/moon": "{id: Pendulum-v1, kwargs: {g: 1.62}, frame_stack: 2}",
    "buffer/replay": "{_target_: sheeprl_buffers.ReplayBuffer, mine: 1}",
}
_OVERRIDES = """
    env=atari env=moon env=cartpole algo=droq buffer=episode buffer=prioritized
    env.id=ALE/Breakout-v5 env.id=Other-v0 ~env.wrappers.0 ~env.wrappers.0 ~env.wrappers.-1
    env.wrappers.1.x=3 env.wrappers=[] ~env.kwargs.g ~env.kwargs.g=2 ~env.kwargs.pay.1
    env.kwargs.pay=5 env.kwargs.pay.2=3 env.kwargs={h:1} ~algo.compile ~algo.hidden_sizes.0
    algo.lr=0.5 algo.gamma=${algo.lr} ~buffer.mine buffer.sampler=null buffer.size=1e3 max_time=2h
    buffer._target_=sheeprl_buffers.EpisodeBuffer buffer._target_=sheeprl_buffers.ReplayBuffer
    buffer.memmap_dir=${seed}
"""
TOY = ["--config-dir=mine", "exp=toy", "buffer=sequential", *COUNTING]


@pytest.fixture(autouse=True)
def _files():
    for name, text in FILES.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", f"{name}.yaml").write_text(text)


@pytest.fixture(scope="module")
def compositions():
    return {}


@pytest.fixture(autouse=True)
def _composing_once(compositions, monkeypatch):
    """Composing would take most of the time, so it is done once for each state of the files."""
    load = ConfigFiles._load

    def load_once(files, root, overrides):
        texts = [path.read_text() for path in sorted(Path().glob("mine/*/*.yaml"))]
        if (key := (files._has_user_files, root, *overrides, *texts)) not in compositions:
            compositions[key] = load(files, root, overrides)
        return copy.deepcopy(compositions[key])

    monkeypatch.setattr(ConfigFiles, "_load", load_once)


def config(*words, saved=None):
    return Command(["--config-dir=mine", *words]).config(saved).to_stored()


def limits(config):
    return [wrapper["max_reward"] for wrapper in config["env"]["wrappers"]]


@pytest.mark.slow
def test_any_command_means_the_same_config_when_it_is_repeated():
    rng, checked = random.Random(0), 0
    while checked < 30:
        start = rng.choice([["exp=ppo_atari", AUTO], ["exp=mine", AUTO], ["exp=automatic"]])
        overrides = rng.sample(_OVERRIDES.split(), rng.randint(1, 6))
        words = [*start, *overrides]
        try:
            saved = config(*words)
        except ConfigError:  # such as a removal of what is not there
            continue
        assert config(*words, saved=saved) == saved, words
        assert config(*words, "seed=5", saved=saved) == saved | {"seed": 5}, words
        resume = Command(["--config-dir=mine", "checkpoint.resume_from=run", *overrides])
        assert resume.repeated().config(saved).to_stored() == saved, words
        checked += 1


@pytest.mark.parametrize(
    "words",
    [
        "exp=mine ~env.wrappers.0",
        "exp=mine ~env.kwargs.g",
        "exp=mine buffer=episode",
        "exp=ppo_atari env=atari env.id=ALE/Breakout-v5",
    ],
)
def test_known_traps(words):
    saved = config(*words.split(), AUTO)
    assert config(*words.split(), AUTO, saved=saved) == saved


def test_auto_takes_a_new_override_and_keeps_one_that_is_left_out():
    saved = config("exp=mine", "env.kwargs.h=1", "algo.gamma=0.5")
    now = config("exp=mine", AUTO, "~env.kwargs.g", "buffer=episode", saved=saved)
    assert (now["env"]["kwargs"].keys(), now["algo"]["gamma"]) == ({"pay", "h"}, 0.5)
    assert now["buffer"]["_target_"] == "sheeprl_buffers.EpisodeBuffer"


def test_a_requeue_ignores_edited_files_and_reads_variables_anew(monkeypatch):
    words = [*TOY, AUTO, "run_dir=run", "~env.wrappers.0", "seed=0"]
    words.append("algo.total_steps=${oc.decode:${oc.env:STEPS}}")
    monkeypatch.setenv("STEPS", "10")
    run = framework.train(words)
    Path("mine/exp/toy.yaml").write_text(FILES["exp/toy"].replace("reward: 2", "reward: 9"))
    monkeypatch.setenv("STEPS", "20")
    assert main(words) == 0
    assert (steps(run), limits(find_checkpoint(run).config())) == ([10, 20], [2, 3])


@pytest.mark.parametrize("where", ["run", "fork"])
def test_a_repeated_resume_or_fork_removes_once(where, capsys):
    framework.train([*TOY, "run_dir=run"])
    words = ["checkpoint.resume_from=run", f"run_dir={where}", "algo.total_steps=80"]
    words += ["~env.wrappers.0", "~env.kwargs.length", "~algo.compile", "max_time=1e-9"]
    assert main(words) == 0
    capsys.readouterr()
    assert main(words) == 0
    assert "->" not in capsys.readouterr().out
    assert (steps(Path(where))[-1], limits(find_checkpoint(where).config())) == (42, [2, 3])


def test_a_resume_that_died_before_its_checkpoint_is_applied_again():
    run = framework.train([*TOY, "run_dir=run"])
    words = ["checkpoint.resume_from=run", "~env.wrappers.0", "algo.total_steps=80"]
    provenance.record(run, 40, words)
    assert limits(plan_start(Command(words)).config.to_stored()) == [2, 3]


def test_a_released_run_resumes_with_no_change():
    command = Command([f"checkpoint.resume_from={ROOT}/tests/released/ppo"])
    assert plan_start(command).changes == {}


@pytest.mark.parametrize(
    ("removal", "wrong", "found"),
    [
        ("~env.kwargs.g=2", "~env.kwargs.g=3", "2.0"),
        ("~env.kwargs.pay.1=7", "~env.kwargs.pay.1='7'", "7"),
        ("~algo.tau=1e-3", "~algo.tau=0", "0.001"),
        ("~env.wrappers.1={_target_:a.B}", "~env.wrappers.1={_target_:a.A}", ".*a.B"),
    ],
)
def test_a_removal_checks_the_value_that_it_names(removal, wrong, found):
    saved, removed = config("exp=mine"), config("exp=mine", removal.partition("=")[0])
    assert config("exp=mine", removal) == config(removal, saved=saved) == removed != saved
    for words, base in [(["exp=mine", wrong], None), ([wrong], saved)]:
        with pytest.raises(ConfigError, match=f"Cannot remove .*: it is {found}"):
            config(*words, saved=base)


def test_a_removal_sees_the_value_that_was_given_before_it():
    words = ["exp=mine", "env.kwargs.g=5", "~env.kwargs.g=5", "env.kwargs.g=3"]
    assert config(*words)["env"]["kwargs"]["g"] == 3
    twice = config("exp=mine", "env.kwargs={a:1}", "env.kwargs={b:2}")
    assert twice == config("exp=mine", "env.kwargs={b:2}")


def test_removals_apply_in_their_order():
    env = config(
        "exp=mine", "~env.wrappers.0", "~env.wrappers.0", "~env.kwargs", "env.kwargs={h:1}"
    )
    assert (env["env"]["wrappers"], env["env"]["kwargs"]) == ([{"_target_": "a.C"}], {"h": 1})
