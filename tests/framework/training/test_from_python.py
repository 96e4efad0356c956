"""`framework.train` with a dict and a factory, `load_run`, and the example notebook."""

import random
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import framework
from framework.cli import main
from tests.levels import Levelled, StopFrom
from tests.runs import COUNTING, ROOT, TINY, bits, differences, files, halfway, metrics, rows

slow = pytest.mark.slow
CONFIG = {
    "algo": {"_target_": "tests.toys.CountingAgent", "total_steps": 20},
    "buffer.size": 100,
    "eval.episodes": 1,
    "logger": "none",
}


@pytest.mark.parametrize(
    ("env", "more"),
    [
        (lambda: Levelled(level=3), {}),
        (partial(Levelled, level=3), {"env.id": "CartPole-v1"}),
        (Levelled, {"env.kwargs.level": 3}),
    ],
)
def test_a_factory_makes_the_environments_of_training_and_evaluation(env, more):
    run = framework.train(OmegaConf.create(CONFIG) if not more else CONFIG | more, env=env)
    assert metrics(run)[-1]["episode/return"] == metrics(run)[-1]["eval/return"] == 21


def test_an_id_replaces_the_configs_factory():
    config = CONFIG | {"env.make._target_": Levelled}
    assert metrics(framework.train(config, env="tests.toys:Counting-v0"))[-1]["eval/return"] == 15


def test_an_environment_in_place_of_its_factory_is_refused():
    with pytest.raises(framework.ConfigError, match=r"not a Levelled.*env=lambda"):
        framework.train(CONFIG, env=Levelled())


def test_a_resume_needs_the_factory_again_and_says_so(capsys):
    command = [*TINY["ppo"], "algo.total_steps=80", "checkpoint.every=40"]
    run = framework.train(command, env=lambda: gym.make("Acrobot-v1"))
    before = files(Path("runs"))
    for config in [halfway(run)], {"checkpoint.resume_from": run, "algo.total_steps": 100}:
        with pytest.raises(framework.ConfigError, match=r"came from Python.*env=make_env"):
            framework.train(config)
    assert main(["eval", str(run)]) == 2
    assert "env.make._target_=module.make_env" in capsys.readouterr().err
    assert files(Path("runs")) == before
    resumed = framework.train([halfway(run)], env=partial(gym.make, "Acrobot-v1"))
    assert differences(run, resumed) == []
    assert (
        main(["eval", str(run), "env.id=Acrobot-v1", "episodes=1", "eval.max_episode_steps=2"]) == 0
    )


@slow
@pytest.mark.parametrize("place", [{"env.sync_env": False}, {"actors.count": 1}])
def test_a_lambda_reaches_other_processes(place):
    run = framework.train(CONFIG | place, env=lambda: Levelled(level=3))
    assert rows(run)["rewards"][:3, 0].tolist() == [0, 3, 3]


@slow
def test_what_cannot_reach_another_process_is_named():
    lock, stopping = threading.Lock(), StopFrom(threading.Lock())
    with pytest.raises(framework.ConfigError, match=r"'env' cannot be sent.*lock"):
        framework.train(CONFIG | {"actors.count": 1}, env=lambda: lock and Levelled())
    with pytest.raises(framework.ConfigError, match=r"'callbacks' cannot be sent.*lock"):
        framework.train(CONFIG | {"fabric.devices": 2}, env=Levelled, callbacks=[stopping])


@pytest.mark.parametrize("fault", ["null", "raise"])
def test_the_callers_process_is_left_as_it_was(fault):
    def state():
        handlers = [signal.getsignal(number) for number in signal.Signals]
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        return (
            handlers,
            torch.get_num_threads(),
            threading.enumerate(),
            bits(generators),
            sys.stdout,
        )

    handler = signal.signal(signal.SIGTERM, print)
    try:
        torch.manual_seed(77)
        before = state()
        with suppress(ZeroDivisionError):
            more = [f"env.kwargs.fault={fault}", f"num_threads={torch.get_num_threads() + 1}"]
            framework.train([*COUNTING, "logger=tensorboard", "checkpoint.every=2", *more])
        assert state() == before
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_load_run_gives_the_config_the_metrics_and_the_policy():
    folder = framework.train(CONFIG | {"logger.every": 5, "seed": 4}, env=Levelled)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "upd')  # as a run that still trains may have it
    run = framework.load_run(str(folder))
    assert (run.config["seed"], run.config["algo"]["total_steps"]) == (4, 20)
    assert run.metrics["step"].tolist() == [5, 10, 15, 20]
    np.testing.assert_equal(run.metrics["episode/return"], [np.nan, 7, 7, np.nan])
    np.testing.assert_equal(run.curve("eval/return"), ([20], [7]))
    assert run.policy(np.zeros(2)) == 1
    with pytest.raises(KeyError, match=r"not logged 'return'.*episode/return"):
        run.curve("return")
    for wrong in "nowhere", folder / "checkpoints":
        with pytest.raises(framework.CheckpointError, match="not a run's folder"):
            framework.load_run(wrong)


INTERRUPT = """
import signal

class Interrupting:
    def on_log(self, run, metrics):
        signal.raise_signal(signal.SIGINT)

try:
    framework.train(config, env=Corridor, callbacks=[Interrupting()])
except KeyboardInterrupt:
    print("interrupted")
"""


@slow
def test_the_example_notebook_runs_with_one_bar_for_each_run(monkeypatch, tmp_path):
    import nbclient
    import nbformat

    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # importing EnvPool sets it
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPT, id="interrupt"))
    nbclient.execute(notebook)  # the kernel listens on loopback alone
    outputs = {cell.id: cell.get("outputs", []) for cell in notebook.cells}
    text = {name: "".join(each.get("text", "") for each in outputs[name]) for name in outputs}
    for name, total in ("training", 6000), ("resuming", 7000):
        [bar] = [each.data["text/html"] for each in outputs[name] if "data" in each]
        assert f'max="{total}"' in bar and f"step {total // 1000},00" in bar
        assert "\x1b" not in text[name] and "Warning" not in text[name]
    assert "Success rate: 100%" in text["training"]
    assert any("image/png" in each.get("data", ()) for each in outputs["curves"])
    assert text["policy"].endswith("cell 16\n") and text["resuming"].endswith("is 16\n")
    assert "Stopped by SIGINT" in text["interrupt"] and text["interrupt"].endswith("interrupted\n")
