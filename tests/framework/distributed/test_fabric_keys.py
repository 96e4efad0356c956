"""The `fabric` keys: devices, strategies and callbacks."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from lightning_fabric import accelerators, connector
from lightning_fabric.strategies import DDPStrategy, SingleDeviceStrategy
from torch import distributed

import framework
from framework import ConfigError
from framework.config.command import Command
from framework.distributed import cluster, fabrics, groups
from tests.runs import COUNTING, TINY, differences
from tests.toys import CountingAgent


def fabric_config(*words):
    return Command([*COUNTING, *(f"fabric.{word}" for word in words)]).config().fabric


@pytest.fixture
def _four_gpus(monkeypatch):
    """Enough for Fabric to hand them out. Nothing can be put on them."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(accelerators.cuda, "num_cuda_devices", lambda: 4)
    monkeypatch.setattr(accelerators.mps.MPSAccelerator, "is_available", lambda: False)


@pytest.mark.usefixtures("_four_gpus")
@pytest.mark.parametrize(
    ("devices", "expected"),
    [("[2]", [2]), ("[3,1]", [3, 1]), ("2", [0, 1]), ("auto", [0, 1, 2, 3]), ("-1", [0, 1, 2, 3])],
)
def test_each_rank_is_given_its_gpu(devices, expected, monkeypatch):
    monkeypatch.setattr("lightning_fabric.utilities.rank_zero_only.rank", 0)  # Fabric sets it
    config = fabric_config("accelerator=cuda", f"devices={devices}")
    assert config.world_size == len(expected)
    for rank, gpu in enumerate(expected):
        with groups.setting_variables(groups.rank_variables(rank, rank, len(expected))):
            fabric = fabrics.make_fabric(config, has_group=len(expected) > 1)
            assert fabric.device == torch.device("cuda", gpu)


@pytest.mark.usefixtures("_four_gpus")
def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ConfigError, match=r"needs the GPUs \[4\], and this process sees 4"):
        framework.train([*COUNTING, "fabric.accelerator=cuda", "fabric.devices=[4]"])


@pytest.mark.usefixtures("_four_gpus")
def test_all_devices_of_a_cpu_are_one():
    assert fabric_config("devices=auto").world_size == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("devices=[0]", "lists GPUs, and this run is on the CPU"),
        ("devices=[0,0]", "must list different GPUs"),
        ("devices=[-1]", "must list different GPUs"),
        ("devices=[]", "must list different GPUs"),
        ("devices=0", "must be at least 1"),
        ("strategy=fsdp", "must be auto, ddp, ddp_spawn or single_device, .* not 'fsdp'"),
        ("strategy=single_device devices=2", "ask for 2 ranks"),
        ("precision=16-true", "Did you mean"),
        ("callbacks=[{name:x}]", "'fabric.callbacks.0' must be of the form {_target_"),
        ("callbacks=[{_target_:nowhere.Mine}]", "'fabric.callbacks.0._target_': there is no"),
    ],
)
def test_what_cannot_be_honoured_is_refused(words, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        framework.train([*COUNTING, *(f"fabric.{word}" for word in words.split())])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [("auto", SingleDeviceStrategy), ("single_device", SingleDeviceStrategy), ("ddp", DDPStrategy)],
)
def test_one_rank_gets_the_strategy_that_is_named_even_in_a_notebook(name, kind, monkeypatch):
    monkeypatch.setattr(connector, "_IS_INTERACTIVE", True)
    before = dict(os.environ)
    with ExitStack() as stack:
        fabric = cluster.join_ranks(fabric_config(f"strategy={name}"), stack)
        assert isinstance(fabric.strategy, kind)
        assert distributed.is_initialized() == (name == "ddp")
        assert fabric.all_reduce(torch.ones(())) == 1
    assert (distributed.is_initialized(), dict(os.environ)) == (False, before)


class NotesItsProcess(CountingAgent):
    def update(self, batch):
        Path("process").write_text(json.dumps([os.getpid(), distributed.get_world_size()]))
        return super().update(batch)


@pytest.mark.slow
def test_ddp_spawn_starts_even_one_rank_as_a_new_process():
    agent = f"algo._target_={__name__}.NotesItsProcess"
    framework.train([*COUNTING, agent, "fabric.strategy=ddp_spawn"])
    pid, world_size = json.loads(Path("process").read_text())
    assert (pid != os.getpid(), world_size) == (True, 1)


def test_ddp_spawn_is_refused_under_a_launcher():
    launched = groups.setting_variables(groups.rank_variables(0, 0, 2))
    with launched, pytest.raises(ConfigError, match="a launcher has started them already"):
        framework.train([*COUNTING, "fabric.devices=2", "fabric.strategy=ddp_spawn"])


def test_ddp_on_one_rank_changes_no_bit():
    command = [*TINY["sac"], "algo.total_steps=40"]
    assert differences(*map(framework.train, (command, [*command, "fabric.strategy=ddp"]))) == []


class Notes:
    def __init__(self, path):
        self.path = Path(path)

    def on_anything(self, text):
        self.path.write_text(text)

    def on_log(self, metrics):
        self.path.write_text(f"{metrics['updates']} updates")


NOTES = f"callbacks=[{{_target_:{__name__}.Notes,path:notes}}]"


def test_callbacks_get_what_goes_through_fabric_call():
    with ExitStack() as stack:
        cluster.join_ranks(fabric_config(NOTES), stack).call("on_anything", text="heard")
    assert Path("notes").read_text() == "heard"


def test_they_get_a_runs_hooks_and_a_resume_must_name_them_again(capsys):
    run = framework.train([*COUNTING, f"fabric.{NOTES}"])
    assert Path("notes").read_text() == "40 updates"
    named = f"fabric.callbacks.0._target_={__name__}.Notes"
    assert named in capsys.readouterr().out
    resume = [f"checkpoint.resume_from={run}", "algo.total_steps=50"]
    with pytest.raises(ConfigError, match=named):
        framework.train(resume)
    assert framework.train([*resume, named]) == run
    framework.load_policy(run)  # which builds none


class OfLightning:
    def on_train_end(self, trainer, pl_module): ...


def test_a_callback_that_fabric_could_not_call_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"OfLightning.on_train_end must take \(run\)"):
        framework.train([*COUNTING, f"fabric.callbacks=[{{_target_:{__name__}.OfLightning}}]"])
