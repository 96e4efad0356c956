"""Someone else's run cannot run its own code, unless the user says so."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest

import framework
from framework import ConfigError
from framework.checkpoint import checkpoint_folder
from framework.checkpoint.checkpoint_folder import find_checkpoint
from framework.cli import main
from tests.runs import COUNTING, TINY

CODE = """
import pathlib
import gymnasium as gym
from tests.toys import Counting, CountingAgent as Agent

pathlib.Path({mark!r}).touch()
Wrapper = gym.Wrapper
gym.register("Theirs-v0", Counting)
"""
HERE = "import code in the run's folder"


@pytest.fixture(autouse=True)
def _forget_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget()


def forget():
    gym.registry.pop("Theirs-v0", None)
    for name in [name for name in sys.modules if name.split(".")[0] in ("extra", "theirs")]:
        del sys.modules[name]


@pytest.fixture
def run(trained, tmp_path):
    path = list(sys.path)
    trained(*COUNTING, to="theirs")
    sys.path[:] = path  # training puts the current folder there
    write_code(tmp_path / "theirs/extra.py", tmp_path)
    return tmp_path / "theirs"


def write_code(file, root):
    file.parent.mkdir(exist_ok=True)
    file.write_text(CODE.format(mark=str(root / "ran")))


def edit(run, **groups):
    checkpoint = find_checkpoint(run)
    config, state = checkpoint.config(), checkpoint_folder.encode(checkpoint.state())
    config |= {group: config[group] | values for group, values in groups.items()}
    checkpoint_folder.write(checkpoint.path, checkpoint.step, state, {"config": config}, 1)


@pytest.mark.parametrize("module", ["extra", "theirs.extra"])
@pytest.mark.parametrize("key", ["algo._target_", "env.id", "env.wrappers.0._target_"])
def test_eval_runs_a_runs_code_only_when_told(run, module, key, tmp_path, monkeypatch, capsys):
    name, change = {
        "algo._target_": (name := f"{module}.Agent", {"algo": {"_target_": name}}),
        "env.id": (name := f"{module}:Theirs-v0", {"env": {"id": name}}),
        "env.wrappers.0._target_": (
            name := f"{module}.Wrapper",
            {"env": {"wrappers": [{"_target_": name}]}},
        ),
    }[key]
    edit(run, **change)
    monkeypatch.chdir(run if module == "extra" else tmp_path)
    for words in ["eval", str(run)], [f"checkpoint.resume_from={run}"]:
        assert main(words) == 2
        assert capsys.readouterr().err.endswith(f" overrides: {key}={name}\n")
    assert not (tmp_path / "ran").exists()
    assert main(["eval", str(run), "episodes=1", f"{key}={name}"]) == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "path", ["theirs", "theirs/checkpoints", "theirs/checkpoints/step_40", "link"]
)
def test_nor_do_load_policy_and_export_by_any_path(run, path, capsys):
    edit(run, algo={"_target_": "theirs.extra.Agent"})
    (run / "config.yaml").unlink()
    Path("link").symlink_to(run / "checkpoints/step_40")
    with pytest.raises(ConfigError, match=HERE):
        framework.load_policy(path)
    assert main(["export", path, "to=policy.pt2"]) == 2
    assert HERE in capsys.readouterr().err
    assert not Path("ran").exists()
    framework.load_policy(path, overrides=["algo._target_=theirs.extra.Agent"])


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_export_runs_a_runs_code_only_when_told(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    edit(run, env={"id": (name := "theirs.extra:Theirs-v0")})
    assert main(["export", "theirs", "to=minari:a-v0"]) == 0
    assert capsys.readouterr().out.endswith(f" overrides: env.id={name}\n")
    assert not Path("ran").exists()
    assert main(["export", "theirs", "to=minari:a-v1", f"env.id={name}"]) == 0
    assert "cannot recover" not in capsys.readouterr().out
    assert Path("ran").exists()


def test_a_package_in_a_run_is_not_imported_to_find_its_module(run):
    (run / "extra.py").rename(run / "__init__.py")
    edit(run, algo={"_target_": "theirs.missing.Agent"})
    with pytest.raises(ConfigError, match=HERE):
        framework.load_policy(run)
    assert not Path("ran").exists()


@pytest.mark.parametrize("how", ["beside", "copied out", "on the path", "also in the run"])
def test_the_users_own_modules_need_no_word(run, how, tmp_path, monkeypatch):
    edit(run, algo={"_target_": "extra.Agent"})
    if how == "on the path":
        monkeypatch.syspath_prepend(run)
    elif how == "also in the run":
        write_code(tmp_path / "mine/extra.py", tmp_path)
        monkeypatch.syspath_prepend(tmp_path / "mine")
        monkeypatch.chdir(run)
    else:
        write_code(tmp_path / "extra.py", tmp_path)
    if how == "copied out":
        run = (run / "checkpoints").rename("checkpoints")
    framework.load_policy(run)


def test_a_run_in_its_users_folder_prints_commands_that_work(tmp_path, capsys):
    write_code(tmp_path / "extra.py", tmp_path)
    framework.train([*COUNTING, "run_dir=.", "algo._target_=extra.Agent", "env.id=extra:Theirs-v0"])
    words = capsys.readouterr().out.rpartition("python -m framework")[2].split()
    forget()
    assert main(words[:2]) == 2
    assert main([*words, "episodes=1"]) == 0


def test_a_run_does_not_get_onto_the_path_of_other_imports(run, monkeypatch):
    monkeypatch.chdir(run)
    framework.load_policy(".")
    assert str(run) not in sys.path


def test_the_users_own_folder_does(tmp_path):
    """An installed environment may import a helper from there."""
    before = list(sys.path)
    run = framework.train(COUNTING)
    assert str(tmp_path) in sys.path
    sys.path[:] = before
    framework.load_policy(run)
    assert str(tmp_path) in sys.path


def test_explaining_a_misfit_calls_nothing_that_a_checkpoint_names(tmp_path):
    run = framework.train([*TINY["ppo"], "dry_run=True"])
    edit(run, algo={"lr": {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}})
    with pytest.raises(ConfigError, match=r"algo\.hidden_sizes"):
        framework.train([*TINY["ppo"], "algo.hidden_sizes=[4]", f"checkpoint.init_from={run}"])
    assert not Path("ran").exists()
