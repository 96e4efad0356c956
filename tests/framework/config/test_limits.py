"""A config that is too large, or is no config at all, is refused before any work."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import ConfigError
from framework.agent import read_settings
from framework.checkpoint import run_folder
from framework.cli import main
from framework.config import references
from framework.config.command import Command
from framework.config.grid import Grid
from tests.runs import COUNTING
from tests.toys import CountingAgent


def multiplied(name, levels=8):
    """Each level lists the one before it 9 times, as `name` refers to that."""
    rows = [f"l{i}: &l{i} [{', '.join([name(i - 1)] * 9)}]" for i in range(1, levels + 1)]
    return f"env: {{kwargs: {{l0: &l0 x, {', '.join(rows)}}}}}"


def write(name, text):
    Path("mine/exp").mkdir(parents=True, exist_ok=True)
    Path(f"mine/exp/{name}.yaml").write_text(text)


def config(text):
    write("mine", text)
    return Command(["--config-dir=mine", "exp=mine", "algo=sac", "env.id=Pendulum-v1"]).config()


ALIASES = multiplied("*l{}".format)


def test_aliases_are_counted_without_being_expanded():
    assert config(multiplied("*l{}".format, 2)).env.kwargs["l2"] == [["x"] * 9] * 9
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r"mine\.yaml stands for more than 100,000 values"):
            config(ALIASES)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_references_cannot_multiply_without_end(monkeypatch):
    monkeypatch.setattr(references, "_BUDGET", 40_000)
    assert config(multiplied("'${{env.kwargs.l{}}}'".format, 2)).env.kwargs["l2"][8] == ["x"] * 9
    texts = ", ".join(f"l{i + 1}: '{f'${{.l{i}}}' * 9}'" for i in range(12))
    for text in multiplied("'${{env.kwargs.l{}}}'".format), f"env: {{kwargs: {{l0: x, {texts}}}}}":
        with pytest.raises(ConfigError, match="references lead to too many"):
            config(text)


def test_files_cannot_include_each_other_without_end(monkeypatch):
    monkeypatch.setattr("framework.config.hydra_internals.MAX_INCLUDES", 40)
    write("l0", "{}")
    for i in range(9):
        write(f"l{i + 1}", f"defaults: [{', '.join(f'l{i}@p{j}' for j in range(9))}, _self_]")
    write("many", f"defaults: [{', '.join(f'l0@env.kwargs.p{j}' for j in range(28))}, _self_]")
    config("defaults: [many, _self_]")  # with the built-in ones, nearly 40
    with pytest.raises(ConfigError, match="include more than 40 files"):
        config("defaults: [l9, _self_]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("42", "must hold keys and values, such as seed: 1, not 42"),
        ("words", "must hold keys and values"),
        ("[1, 2]", "not a list"),
        ("seed: !!int x", "not valid YAML"),
        ("defaults: 42", "defaults"),
        ("defaults: [42]", "do not compose"),
        ("env: 42", "do not compose|must be a mapping"),
        ("env: {kwargs: {a: !!binary aGk=}}", "'env.kwargs.a' must be a number or text"),
        ("a: &a [*a]", "the anchor 'a' holds itself"),
        pytest.param("a: " + "[" * 40 + "]" * 40, "more than 32 levels", id="deep"),
        pytest.param("#" * 4_000_001, "larger than 4,000,000 bytes", id="long"),
    ],
)
def test_a_file_that_is_no_config(text, message):
    with pytest.raises(ConfigError, match=message):
        config(text)


@pytest.mark.parametrize("text", ["42", "choices: 42", f"choices: {{}}\n{ALIASES}"], ids=len)
def test_a_runs_copy_of_its_config_may_hold_anything(text):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(text)
    assert run_folder.read_config(Path("run")) == {}
    assert main(["inspect", "run"]) == 0


@pytest.mark.parametrize(
    "words",
    [
        "env.num_envs=10000000",
        "env.workers=600 env.num_envs=600 env.sync_env=False fabric.devices=2",
        "env.frame_stack=1e7",
        "env.screen_size=1e6",
        "fabric.devices=1e5",
        "actors.count=2000 env.num_envs=2000",
        "num_threads=1e6",
    ],
)
def test_a_count_beyond_its_limit(words, capsys):
    assert main(["exp=sac", *words.split()]) == 2
    error = capsys.readouterr().err
    assert f"'{words.partition('=')[0]}" in error
    assert "must be at most" in error
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "words",
    [
        "algo.hidden_sizes=[1e30] exp=sac",
        "algo.per_rank_batch_size=1e10 exp=sac",
        "algo.n_critics=1e8 exp=sac",
        "algo.cnn_layers=1e7 exp=sac_ae",
        "algo.horizon=1e8 exp=dreamer_v3",
    ],
)
def test_a_size_beyond_its_limit(words):
    with pytest.raises(ConfigError, match=f"'{words.partition('=')[0]}.* must be at most"):
        read_settings(Command(words.split()).config().algo)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty], ids=["numpy", "torch"])
def test_an_allocation_that_fails_is_explained(allocate, monkeypatch, capsys):
    monkeypatch.setattr(CountingAgent, "update", lambda *_: allocate(2**56))
    assert main(COUNTING) == 1
    assert "There is no memory for" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("seed=range(1000000000000)", "too many jobs"),
        ("seed=range(0,5,0)", "a step of 0"),
        ("seed=range(200) algo.n_step=range(1,201)", "40,000 jobs"),
        pytest.param("env.kwargs.a=" + "[" * 500 + "]" * 500, "32 levels", id="deep"),
    ],
)
def test_a_sweep_beyond_its_limit(words, message):
    with pytest.raises(ConfigError, match=message):
        Grid(["exp=sac", *words.split()])
