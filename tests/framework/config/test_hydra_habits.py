"""Hydra's flags and keys, a user's own groups and primary config, and their own script."""

import itertools
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core import utils as hydra_utils
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import framework
from framework.cli import main
from framework.cli.sweep_jobs import _plan
from framework.config.command import Command
from framework.config.grid import Grid
from tests.runs import COUNTING, steps

FILES = {
    "length/short": "# @package _global_\nalgo: {total_steps: 20, lr: 0.5}",
    "length/long": "# @package _global_\nalgo: {total_steps: 60}",
    "planet/mars": "{gravity: 3.7, name: Mars}",
    "planet/moon": "{gravity: 1.6}",
    "sizes/a": "a: 1",
    "sizes/b": "b: 2",
    "env/kwargs/light": "g: 0.1",
    "experiment/big": "# @package _global_\ndefaults: [{override /exp: sac}, _self_]\nseed: 9",
    "exp/space": "defaults: [sac, /planet: mars, _self_]\nenv: {kwargs: {g: '${planet.gravity}'}}",
    "exp/filed": "defaults: [sac, _self_]\nhydra: {run: {dir: 'one/${seed}'}, sweep: {dir: many}}",
    "exp/timed": "defaults: [sac, {/length: short}, _self_]",
    "callbacks/listed": "- _target_: mine.A",
    "callbacks/named": "a: {_target_: mine.A}",
    "callbacks/one": "_target_: mine.A",
    "callbacks/nested": "defaults: [one]",
    "seed/readme": "a: 1",
    "base": "defaults: [config, {exp: sac}, _self_]\nnum_threads: 2",
}


@pytest.fixture(autouse=True)
def _files():
    for name, text in FILES.items():
        write(name, text)


def write(name, text):
    Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
    Path("mine", f"{name}.yaml").write_text(text)


def config(line, saved=None):
    return Command(["--config-dir=mine", *line.split()]).config(saved)


def printed(line, capsys):
    assert main(["--config-dir=mine", *line.split()]) == 0
    return capsys.readouterr().out


def test_cfg_job_keeps_references_until_they_are_resolved(capsys):
    words = "exp=space algo.tau=${algo.lr}"
    text = printed(f"--cfg job {words}", capsys)
    assert yaml.safe_load(text)["algo"]["tau"] == "${algo.lr}"
    resolved = printed(f"{words} -c job --resolve", capsys)
    assert resolved == printed(f"--cfg {words}", capsys)
    assert yaml.safe_load(resolved)["algo"]["tau"] == 1e-3
    write("again", text)
    assert printed("--config-name again --cfg", capsys) == resolved


@pytest.mark.slow
def test_cfg_prints_a_part_or_hydras_own_keys(capsys):
    assert printed("exp=space --cfg=job -p env.kwargs --resolve", capsys).splitlines() == [
        "# @package env.kwargs",
        "g: 3.7",
    ]
    assert printed("exp=sac --cfg job --package algo.lr", capsys) == "0.001\n"
    own = yaml.safe_load(printed("exp=filed --cfg hydra --resolve", capsys))
    assert (list(own), own["hydra"]["run"]["dir"]) == (["hydra"], "one/0")
    assert {"hydra", "algo"} < yaml.safe_load(printed("exp=sac --cfg all", capsys)).keys()


@pytest.mark.slow
def test_cfg_of_a_resume(trained, capsys):
    run = trained(*COUNTING)
    capsys.readouterr()
    found = yaml.safe_load(printed(f"checkpoint.resume_from={run} num_threads=2 --cfg job", capsys))
    assert (found["env"]["id"], found["num_threads"]) == ("tests.toys:Counting-v0", 2)


def test_info_shows_the_files_even_of_a_config_that_is_refused(capsys):
    everything = printed("exp=space sed=1 --info", capsys)
    parts = {
        "searchpath": str(Path("mine").resolve()),
        "defaults": "planet/mars",
        "defaults-tree": "\n  exp: space:\n    exp/sac:\n      _self_\n    planet: mars\n",
        "plugins": "BasicLauncher",
    }
    for subject, part in parts.items():
        text = printed(f"exp=space --info {subject}", capsys)
        assert part in text and text in everything and "sed: 1" not in text
    assert "sed: 1" in everything
    assert "exp: null" in printed("-i", capsys)
    assert "planet: mars, moon" in printed("--help", capsys)


def test_hydras_run_dir():
    assert config("exp=sac seed=4 hydra.run.dir=out/${seed}").run_dir == "out/4"
    assert config("exp=sac hydra.run.dir=2026_12_25").run_dir == "2026_12_25"
    assert config("exp=filed").run_dir == "one/0"
    assert config("exp=filed run_dir=b").run_dir == "b"
    named = "hydra.run.dir=${hydra.job.name}/${hydra:job.override_dirname} hydra.job.name=a"
    off = "hydra.job.chdir=False hydra.output_subdir=null hydra/job_logging=none"
    assert config(f"seed=1 exp=sac {named} {off}").run_dir == "a/exp=sac,seed=1"
    inside = config("exp=filed logger.uri=${hydra:runtime.output_dir}/${hydra:runtime.choices.exp}")
    assert inside.logger.uri == "one/0/filed"
    words = [*COUNTING, "hydra.run.dir=out", "checkpoint.resume_from=auto"]
    assert main(words) == main([*words, "algo.total_steps=60"]) == 0
    assert steps(Path("out")) == [40, 60]


@pytest.mark.slow
def test_a_sweeps_jobs_share_hydras_folder_and_its_time(monkeypatch):
    def folders(*words):
        return [job.folder for job, _ in _plan(Grid(["--config-dir=mine", *words]))]

    class Clock:
        ticks = itertools.count()
        now = classmethod(lambda cls: cls)
        strftime = classmethod(lambda cls, pattern: str(next(cls.ticks)))

    monkeypatch.setattr(hydra_utils, "datetime", Clock)
    first, second = map(Path, folders(*COUNTING, "seed=0,1", "hydra.sweep.dir=at${now:%S}"))
    assert first.parent == second.parent and first.parent.match("at[0-9]*")
    assert folders("exp=filed", "+length=short,long") == [
        "many/seed0_length-short",
        "many/seed0_length-long",
    ]


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("exp=sac +length=short", "algo.lr", 0.5),
        ("length=short exp=ppo algo=sac", "algo.lr", 0.5),
        ("exp=sac length=short algo.lr=0.1", "algo.lr", 0.1),
        ("exp=timed length=long", "algo.lr", 1e-3),
        ("exp=timed ~length", "algo.total_steps", 20_000),
        ("exp=space", "env.kwargs", {"g": 3.7}),
        ("exp=space +planet=moon", "env.kwargs", {"g": 1.6}),
        ("exp=space planet.gravity=5", "env.kwargs", {"g": 5}),
        ("exp=sac +sizes=[a,b] env.kwargs=${sizes}", "env.kwargs", {"a": 1, "b": 2}),
        ("exp=sac +sizes@env.kwargs=a", "env.kwargs", {"a": 1}),
        ("exp=sac env/kwargs=light", "env.kwargs", {"g": 0.1}),
        ("exp=sac +width=8 algo.hidden_sizes=[${width}]", "algo.hidden_sizes", [8]),
        ("+experiment=big", "env.id", "Pendulum-v1"),
        ("+experiment=big env=cartpole", "choices.experiment", "big"),
        ("exp=sac seed=3", "seed", 3),
        ("exp=sac callbacks=listed", "callbacks", [{"_target_": "mine.A"}]),
        ("exp=sac callbacks=named", "callbacks", [{"_target_": "mine.A"}]),
        ("exp=sac callbacks=one", "callbacks", [{"_target_": "mine.A"}]),
    ],
)
@pytest.mark.slow
def test_a_group_of_ones_own(line, key, value):
    assert OmegaConf.select(OmegaConf.create(config(line).to_dict()), key) == value


@pytest.mark.slow
def test_a_resume_with_a_group_of_ones_own():
    saved, auto = config("exp=space +length=short").to_stored(), "checkpoint.resume_from=auto"
    assert config(f"exp=space +length=short {auto}", saved).to_stored() == saved
    assert config("+length=long", saved).algo["total_steps"] == 60
    assert config(f"exp=space planet.gravity=2 {auto}", saved).env.kwargs == {"g": 2}
    for line in "planet=moon", f"exp=space planet=moon {auto}", "planet.gravity=2":
        with pytest.raises(framework.ConfigError, match="planet"):
            config(line, saved)


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [config, _self_, {override exp: sac}]\nhydra: {searchpath: [pkg://framework.configs]}",
        "defaults: [{exp: sac}, {logger: tensorboard}, _self_, {override hydra/job_logging: none}]",
        "defaults: [{exp: sac}]",
        "defaults: [base, _self_]\nnum_threads: 1",
        "exp: sac",
    ],
)
@pytest.mark.slow
def test_a_primary_config_in_any_style(text):
    write("train", f"{text}\nalgo: {{lr: 0.25}}")
    assert config("--config-name train") == config("exp=sac algo.lr=0.25")
    assert config("-cn train.yaml exp=ppo seed=2") == config("exp=ppo algo.lr=0.25 seed=2")


@pytest.mark.parametrize(
    ("defaults", "line", "lr"),
    [
        ("{exp: ppo}, _self_", "algo=ppo", 0.25),
        ("_self_, {exp: ppo}", "algo=ppo", 3e-4),
        ("{exp: ppo}, {length: short}, _self_", "length=short", 0.25),
        ("{exp: ppo}, _self_, {length: short}", "algo=ppo", 0.5),
        ("{exp: ppo}, _self_", "+length=short", 0.5),
    ],
)
@pytest.mark.slow
def test_naming_a_group_keeps_the_order_of_a_primary_config(defaults, line, lr):
    write("train", f"defaults: [{defaults}]\nalgo: {{lr: 0.25}}")
    assert config(f"-cn train {line}").algo["lr"] == lr


@pytest.mark.slow
def test_a_named_group_replaces_a_primary_configs_environment_and_a_runs_logger(trained):
    write("train", "exp: ppo\nenv: {id: Acrobot-v1}")
    assert config("-cn train env=cartpole").env.id == "CartPole-v1"
    assert config(f"--config-path={trained(*COUNTING)} logger=csv").logger.name == "csv"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("", "checkpoint.resume_from=run"),
        ("", "checkpoint.resume_from=auto"),
        ("checkpoint: {resume_from: run}", ""),
    ],
)
@pytest.mark.slow
def test_a_resume_takes_what_a_primary_config_sets(text, line, caplog):
    saved = config("exp=sac algo.tau=0.5").to_stored()
    defaults = "defaults: [{exp: space}, {logger: csv}, {length: long}, _self_]"
    write("train", f"{defaults}\nalgo: {{lr: 0.25, gamma: '${{rate}}'}}\nrate: 0.5\n{text}")
    command = Command(f"-cd mine -cn train {line}".split())
    found = command.config(saved)
    assert [found.algo[key] for key in ("total_steps", "lr", "gamma")] == [60, 0.25, 0.5]
    assert (found.algo["tau"], found.logger.name, found.choices["exp"]) == (0.5, "csv", "space")
    for _ in range(2):
        assert command.repeated().config(saved).algo == saved["algo"]
    assert caplog.text.count("algo.lr=0.25 algo.total_steps=60") == 1


@pytest.mark.slow
def test_a_repeated_resume_may_have_removed_what_its_primary_config_lacks():
    saved = config("exp=sac").to_stored()
    words = "-cd mine -cn base checkpoint.resume_from=run ~env.wrappers.0"
    assert Command(words.split()).repeated().config(saved).to_stored() == saved


@pytest.mark.slow
def test_where_a_primary_config_is_found(trained):
    expected = config("exp=sac num_threads=2")
    for line in "--config-name mine/base", "--config-path mine --config-name=base":
        assert Command(line.split()).config() == expected
    assert config("--config-name config exp=sac num_threads=2") == expected  # it is ours
    write("config", "defaults: [_self_, {exp: sac}]\nnum_threads: 2\nalgo: {lr: 0.25}")
    write("train", "defaults: [config, _self_]\nalgo: {lr: 1e-3}")
    assert config("--config-name config") == config("--config-name train") == expected
    assert Command([f"--config-path={trained(*COUNTING)}"]).config() == Command(COUNTING).config()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("exp=sac --cfg jobs", "Did you mean 'job'?"),
        ("exp=sac --resolve", "needs --cfg job"),
        ("exp=sac --cfg job --info", "not both"),
        ("exp=sac --cfg job -p algos", "no key 'algos'"),
        ("exp=sac algo.lrr=1 --cfg job", "Did you mean 'lr'?"),
        ("--config-name bas", "Did you mean 'base'?"),
        ("--config-path nowhere", "no folder 'nowhere'"),
        ("--config-name base sed=1", "Did you mean 'seed'?"),
        ("exp=sac hydra.run.dri=a", "Nothing reads the key 'hydra.run.dri'"),
        ("exp=sac hydra.job.chdir=True", "never changes the current folder"),
        ("exp=sac hydra.searchpath=[a]", "--config-dir"),
        ("exp=sac ~choices", "'choices' needs a value"),
        ("exp=sac hydra.sweep.dir=a", "add -m"),
        ("exp=sac length=shrot", "Did you mean 'short'?"),
        ("exp=sac length=short,long", "add -m"),
        ("exp=sac +planet=mars", "# @package _global_"),
        ("exp=space planet.gravty=1", "Nothing reads the key 'planet.gravty'"),
        ("exp=sac callbacks=[one,named]", "in one file"),
        ("exp=sac callbacks=nested", "- _target_: module.Class"),
        ("exp=sac lenght=short", "Nothing reads the key 'lenght'"),
    ],
)
@pytest.mark.slow
def test_a_mistake(line, message, capsys):
    assert main(["--config-dir=mine", "max_time=1", *line.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "name", "words"),
    [
        ("pkg://framework.configs", "config", ["exp=sac", "algo.lr=0.25"]),
        ("mine", "ours", ["rate=0.25"]),
        ("mine", "overrides", ["rate=0.25"]),
    ],
)
def test_a_scripts_config_is_that_of_the_command_line(place, name, words, monkeypatch):
    own = "rate: 1\nalgo: {lr: '${rate}'}\n"
    write("overrides", f"{own}exp: sac")
    on_ours = "defaults: [config, _self_, {override exp: sac}]\n"
    write("ours", on_ours + own + "hydra: {searchpath: [pkg://framework.configs]}")
    assert scripts_command(place, name, words, monkeypatch).config() == config(
        "exp=sac algo.lr=0.25"
    )


@pytest.mark.parametrize("words", ["", "exp=sac", "exp=sac logger=csv logger.every=7"])
@pytest.mark.slow
def test_a_script_resumes_with_only_what_its_user_sets(words, monkeypatch):
    saved = config("exp=sac algo.lr=0.25 dry_run=True").to_stored()
    line = f"{words} checkpoint.resume_from=run dry_run=False"
    command = scripts_command("pkg://framework.configs", "config", line.split(), monkeypatch)
    assert command.config(saved) == config(line, saved)


@pytest.mark.slow
def test_hydras_run_dir_places_a_scripts_run(monkeypatch):
    words = ["exp=sac", "hydra.run.dir=out"]
    command = scripts_command("pkg://framework.configs", "config", words, monkeypatch)
    assert command.config().run_dir == str(Path("out").resolve())


def scripts_command(place, name, words, monkeypatch):
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", ["script", *words, *quiet])
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    found = []

    @hydra.main(place if "//" in place else str(Path(place).resolve()), name, version_base="1.3")
    def script(config):
        found.append(Command(config))

    script()
    return found[0]
