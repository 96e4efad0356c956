"""What a user of SheepRL types either works, or is answered with what to type here."""

import pickle
import re
from pathlib import Path

import pytest

import framework
from framework.cli import main
from framework.config import sheeprl
from framework.config.command import Command
from framework.config.files import ConfigFiles
from framework.config.nested import flatten
from tests.runs import ROOT

PAGE = (ROOT / "howto" / "from-sheeprl.md").read_text()


def config(line):
    return Command(line.split()).config().to_dict() | {"choices": None}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("exp=ppo env=gym env.id=Acrobot-v1", "exp=ppo env.id=Acrobot-v1"),
        ("exp=sac env=gym", "exp=sac"),
        ("exp=ppo metric.log_every=100", "exp=ppo logger.every=100"),
        ("exp=ppo fabric=ddp-cpu", "exp=ppo fabric.devices=2 fabric.strategy=ddp"),
        ("exp=ppo fabric=ddp-cpu fabric.devices=3", "exp=ppo fabric.devices=3 fabric.strategy=ddp"),
        ("exp=dreamer_v2 buffer.type=episode", "exp=dreamer_v2 buffer=episode"),
        ("exp=dreamer_v2 buffer.type=sequential", "exp=dreamer_v2 buffer=sequential"),
    ],
)
def test_a_spelling_with_the_same_meaning(theirs, ours):
    assert config(theirs) == config(ours)


def test_gym_leaves_a_suites_wrappers_behind():
    assert config("exp=ppo_atari env=gym env.id=Acrobot-v1")["env"]["frame_stack"] == 1


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("exp=ppo run_name=a", "run_dir"),
        ("exp=ppo logger@metric.logger=mlflow", "logger=mlflow"),
        ("exp=ppo metric.log_level=0", "logger=none"),
        ("exp=ppo algo.cnn_keys.encoder=[rgb]", "env.obs_keys"),
        ("exp=ppo algo.optimizer.lr=1e-3", "write algo.lr"),
        ("exp=ppo algo.compile.enabled=True", "write algo.compile"),
        ("exp=ppo algo.dense_units=8 algo.run_test=False", "hidden_sizes.*eval.episodes=0"),
        ("exp=ppo algo.optimizer.eps=1e-4", "subclass"),
        ("exp=ppo algo.loss_reduction=sum", "means"),
        ("exp=ppo algo.encoder.dense_units=8", "algo.hidden_sizes"),
        ("exp=dreamer_v3 algo.world_model.encoder.mlp_layers=2", "algo.hidden_size "),
        ("exp=sac buffer.validate_args=False", "leave it out"),
        ("exp=ppo checkpoint.save_last=True", "always saves"),
        ("exp=sac algo.critic.n=3", "algo.n_critics"),
        ("exp=sac algo.actor.optimizer.lr=1", "write algo.lr"),
        ("exp=dreamer_v3 algo.world_model.discrete_size=4", "algo.classes"),
        ("exp=dreamer_v3 buffer.online=True", "algo.online"),
        ("exp=dreamer_v3 buffer.type=other", "buffer=episode"),
        ("exp=sac env=dmc env.wrapper.task_name=walk", "dmc/walker_walk"),
        ("exp=ppo checkpoint.exploration_ckpt_path=a", "checkpoint.init_from"),
        ("exp=ppo model_manager.disabled=True", "export"),
        ("exp=dreamer_v3_5", "exp=dreamer_v3,"),
        ("exp=dreamer_v3_XL_crafter", "exp=dreamer_v3_crafter"),
        ("exp=dreamer_v3 algo=dreamer_v3_5_12M", "dreamer_v3_1m"),
        ("exp=dreamer_v3 algo=dreamer_v3_XS", "2023"),
        ("exp=ppo env=minedojo", "no counterpart"),
        ("eval checkpoint_path=runs/a", "eval RUN_FOLDER"),
    ],
)
@pytest.mark.slow
def test_any_other_is_answered(line, answer, capsys):
    assert main(line.split()) == 2
    assert re.search(f"SheepRL's.*{answer}", capsys.readouterr().err)


def test_the_answers_cover_the_manuals_keys_and_name_real_ones():
    renamed = PAGE.split("## Keys with another name")[1].split("\n## ")[0]
    theirs = " ".join(re.findall(r"(?m)^\|(.*?)\|", renamed)) + PAGE.split("no counterpart\n")[1]
    files = ConfigFiles()
    ours = {key for exp in ("ppo", "sac", "dreamer_v3") for key in flatten(config(f"exp={exp}"))}
    ours |= {"env.kwargs", *flatten(files.own("config"))}
    keys = set(re.findall(r"`((?:algo|env|buffer|checkpoint|metric)\.[\w.]+)", theirs)) - ours
    assert len(keys) > 20
    assert [key for key in keys if not sheeprl.explain_keys({key: 1})] == []
    advice = " ".join(sheeprl._KEYS.values())
    assert set(re.findall(r"\b(?:algo|env|eval|logger|checkpoint)\.\w+", advice)) <= ours


def test_a_users_own_class_may_have_sheeprls_keys():
    mine = config("exp=ppo algo._target_=mine.Agent algo.optimizer.lr=1 +buffer.type=episode")
    assert (mine["algo"]["optimizer"], mine["buffer"]["type"]) == ({"lr": 1}, "episode")


def test_its_search_path_is_pointed_to_ours(monkeypatch, capsys):
    monkeypatch.setenv("SHEEPRL_SEARCH_PATH", "file://mine")
    assert main(["exp=mine"]) == 2
    assert "--config-dir" in capsys.readouterr().err


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "line",
    [
        "exp=ppo checkpoint.resume_from={file}",
        "checkpoint.resume_from=old/version_0",
        "exp=ppo checkpoint.init_from={file}",
        "exp=ppo checkpoint.init_from=old",
        "exp=sac buffer.load_from={file}",
        "eval {file}",
        "eval checkpoint_path={file}",
        "inspect old/version_0",
        "inspect old/version_0/checkpoint",
        "export {file} to=a.pt2",
    ],
)
def test_its_checkpoint_is_recognized_by_name(line, capsys):
    file = Path("old/version_0/checkpoint/ckpt_1000_0.ckpt")
    file.parent.mkdir(parents=True)
    file.write_bytes(pickle.dumps(Marker()))
    Path("old/version_0/config.yaml").write_text("seed: 42")
    assert main(line.format(file=file).split()) == 1
    assert re.search("SheepRL's.*train again", capsys.readouterr().err)
    with pytest.raises(framework.CheckpointError, match="SheepRL's"):
        framework.load_policy(file)
    assert [path.name for path in Path().iterdir()] == ["old"]
