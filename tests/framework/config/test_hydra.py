"""We compose as Hydra does, and leave alone the Hydra of a script that calls us."""

import json
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import OmegaConf

from framework.config.files import ConfigFiles
from tests.runs import COUNTING, python, steps

SCRIPT = """
import json, framework, hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    framework.train([*config.words, "--config-dir=mine", "exp=mine", "run_dir=run"])
    again = hydra.compose("config", ["theirs=2"])
    print(json.dumps([again.theirs, HydraConfig.get().job.name, str(hydra.version.getbase())]))

main()
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("choices", [{}, {"exp": "mine"}, {"exp": "ppo_atari", "algo": "a2c"}])
def test_our_use_of_its_internals_gives_what_its_public_loader_does(choices):
    write("mine/exp/mine.yaml", "defaults: [sac, {override /buffer: episode}, _self_]\nseed: 3")
    files = ConfigFiles("mine")
    overrides = [f"{group}={option}" for group, option in choices.items()]
    public = OmegaConf.to_container(
        files.loader.load_configuration("config", overrides, RunMode.RUN)
    )
    ours = files.compose(choices)
    assert ours.pop("choices").items() <= public.pop("hydra")["runtime"]["choices"].items()
    assert ours == public


@pytest.mark.slow
def test_a_users_hydra_script_can_train():
    write("conf/config.yaml", json.dumps({"theirs": 1, "words": COUNTING}))
    write("mine/exp/mine.yaml", "seed: 3")
    write("script.py", SCRIPT)
    out, error = python("-m", "script").communicate(timeout=300)
    assert out.splitlines()[-1:] == ['[2, "script", "1.3"]'], error
    assert steps(Path("run")) == [40]


def test_a_composition_is_never_stale(monkeypatch):
    for _ in range(3):  # what a caller does to its copy must not reach the next
        assert ConfigFiles().compose({"env": "cartpole"})["env"].pop("id") == "CartPole-v1"
    monkeypatch.setitem(ConfigStore.instance().repo, "env", {})
    for name in "A-v0", "B-v0":
        write("mine/env/cartpole.yaml", f"id: {name}")
        assert ConfigFiles("mine").compose({"env": "cartpole"})["env"]["id"] == name
        ConfigStore.instance().store("stored", {"id": name}, group="env")
        assert ConfigFiles().compose({"env": "stored"})["env"]["id"] == name
    assert ConfigFiles().compose({"env": "cartpole"})["env"]["id"] == "CartPole-v1"
