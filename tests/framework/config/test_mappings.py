"""Overrides from Python: a dict, or a Hydra config."""

import enum
import json
import pickle
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from omegaconf import OmegaConf

import framework
from framework import ConfigError
from framework.config.command import Command
from tests.runs import steps

WORDS = ["exp=sac", "buffer=episode", "algo.total_steps=50_000", "algo.hidden_sizes=[8,8]"]
TEXTS = ["007", "1e3", "null", "True", "a,b", "[x", "é=1", "it's", "${seed}", r"a\${b}", "\\", ""]


class Level(str, enum.Enum):  # noqa: UP042 - its `str` is not its value
    HARD = "hard"


def kwargs(overrides):
    return Command({"exp": "sac"} | overrides).config().env.kwargs


@pytest.mark.parametrize("make", [dict, OmegaConf.create])
@pytest.mark.parametrize(
    "values",
    [
        {"algo.total_steps": 50_000, "algo.hidden_sizes": (8, 8)},
        {"algo": {"total_steps": 50_000, "hidden_sizes": [8, 8]}, "env": {}},
    ],
)
def test_a_mapping_means_what_its_words_do(make, values):
    command = Command(make({"exp": "sac", "buffer": "episode"} | values))
    assert command.config() == Command(WORDS).config()
    assert command.arguments == [word.replace("50_000", "50000") for word in WORDS]


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text_also_in_the_recorded_command(text):
    path = text or "''"
    command = Command({"exp": "sac", "env.kwargs": {"a": text, "b": [text]}, "run_dir": path})
    typed = shlex.split(shlex.join(command.arguments))
    for again in command, Command(typed), Command(pickle.loads(pickle.dumps(command.arguments))):
        assert again.config().env.kwargs == {"a": text, "b": [text]}
        assert again.config().run_dir == path


def test_values_become_plain_and_keys_below_a_section_stay_as_they_are():
    given = {"a.b": np.float32(0.5), 1: np.arange(2), "2": Path("x"), "é": Level.HARD, "c": None}
    found = kwargs({"env": {"kwargs": given}})
    assert repr(found) == repr({"a.b": 0.5, 1: [0, 1], "2": "x", "é": "hard", "c": None})


def test_removals_flags_and_classes():
    Path("mine/env").mkdir(parents=True)
    Path("mine/env/moon.yaml").write_text("{id: Pendulum-v1, kwargs: {g: 1, h: 2}}")
    given = {"--config-dir": Path("mine"), "env": "moon", "~env.kwargs.g": None}
    assert kwargs(given | {"env.kwargs.like": {"_target_": gym.Env}}) == {
        "h": 2,
        "like": {"_target_": "gymnasium.core.Env"},
    }


def test_a_hydra_config_is_resolved_where_it_stands():
    script = OmegaConf.create(
        {"rate": 0.5, "part": {"exp": "sac", "g": 2, "algo": {"lr": "${rate}", "tau": "${..g}"}}}
    )
    algo = Command(script.part).config().algo
    assert (algo["lr"], algo["tau"]) == (0.5, 2)


def test_a_whole_config_can_be_given_again():
    config = Command(WORDS).config()
    assert Command(config.to_dict()).config() == config


def test_a_dict_that_is_given_again_is_a_repeated_command():
    overrides = {
        "algo": {"_target_": "tests.toys.CountingAgent", "total_steps": 20},
        "env": {"id": "tests.toys:Counting-v0", "kwargs": {"length": 4}},
        "logger": "none",
        "run_dir": "run",
        "eval.episodes": 0,
        "checkpoint.resume_from": "auto",
    }
    for _ in range(2):
        assert steps(framework.train(overrides)) == [20]
    command = json.loads(Path("run/provenance.jsonl").read_text())["command"]
    assert Command(shlex.split(command)[3:]).config() == Command(overrides).config()


def holding_itself():
    values = {}
    values["env"] = values
    return values


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"exp": "sac", "sed": 1}, "Did you mean 'seed'"),
        (OmegaConf.create({"exp": "sac", "env": {"num_env": 1}}), "Did you mean 'num_envs'"),
        (OmegaConf.create({"exp": "sac", "sed": 1}), "Did you mean 'seed'"),
        (OmegaConf.create({"exp": "sac", "seed": "???"}), "'seed' has no usable value"),
        (OmegaConf.create({"exp": "sac", "seed": "${no}"}), "'seed' has no usable value"),
        ({"exp": "sac", "seed": "1"}, "'seed' must be a whole number, not '1'"),
        ({"exp": "sack"}, "Did you mean 'sac'"),
        ({"exp": "sac", "env.kwargs": {"a": [object()]}}, "'env.kwargs.a.0' must be a number"),
        ({"env.make._target_": lambda: None}, "top level of a module"),
        ({"checkpoint.resume_from": 5}, "must be text"),
        ({1: 2}, "1 is not a key"),
        (holding_itself(), "levels deep"),
        (["exp=sac", 3], "is text"),
        ("exp=sac", "as a list"),
    ],
)
def test_a_mistake(overrides, message):
    with pytest.raises(ConfigError, match=message):
        Command(overrides).config()
