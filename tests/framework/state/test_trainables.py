"""Every optimizer is saved, wherever the agent holds it, and a network without one is named."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import framework
from framework.state.trainables import Trainables
from tests.runs import COUNTING, differences
from tests.toys import CountingAgent


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Part(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.activation, self.options = nn.ReLU, Dotted(width=1)
        self.loose = [nn.Parameter(torch.zeros(1))]
        self.optimizer = torch.optim.Adam([*self.parameters(), *self.loose], 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)


class Modular(CountingAgent):
    @dataclass(frozen=True, kw_only=True)
    class Settings(CountingAgent.Settings):
        mistake: str = ""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.parts = nn.ModuleList([Part()])
        self.net, self.target = nn.Linear(1, 1), nn.Linear(1, 1)
        self.helper = SimpleNamespace(optimizer=torch.optim.Adam(self.net.parameters()), agent=self)
        if settings.mistake == "swapped":
            self.net = nn.Linear(1, 1)
        if settings.mistake == "extended":
            self.net = nn.Sequential(self.net, nn.Linear(1, 1))

    def update(self, batch):
        self.updates += 1
        if self.settings.mistake == "swapped_later" and self.updates == 5:
            self.net = nn.Linear(1, 1)
        if self.settings.mistake == "late" and not hasattr(self, "extra"):
            self.extra = torch.optim.SGD(self.target.parameters())
        part = self.parts[0]
        self.optimize(part.optimizer, part(batch["rewards"]).square().mean())
        part.schedule.step()
        self.optimize(self.helper.optimizer, self.net(batch["rewards"]).square().mean())
        return {}, {}


MODULAR = [*COUNTING, "algo._target_=tests.framework.state.test_trainables.Modular"]


def test_the_optimizers_of_submodules_and_helpers_are_resumed(capsys):
    command = [*MODULAR, "env.id=tests.toys:Saveable-v0"]
    half = framework.train([*command, "algo.total_steps=20"])
    framework.train([f"checkpoint.resume_from={half}", "algo.total_steps=40"])
    assert [
        key for key in differences(framework.train(command), half) if "metrics" not in key
    ] == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("mistake", "name"),
    [("swapped", "net.weight"), ("extended", "net.1.weight"), ("swapped_later", "net.weight")],
)
def test_a_network_that_no_optimizer_holds_is_named_once(capsys, mistake, name):
    framework.train([*MODULAR, f"algo.mistake={mistake}", "checkpoint.every=10"])
    said = capsys.readouterr().err
    assert said.count("No optimizer holds") == said.count(name) == 1


def test_an_optimizer_that_an_update_made_is_named_on_a_resume(capsys):
    run = framework.train([*MODULAR, "algo.mistake=late"])
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=45"])
    assert "not exact: the agent's __init__ does not make extra" in capsys.readouterr().err


def test_a_checkpoint_that_lacks_an_optimizer_loads_and_says_so(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(Trainables, "state_dict", lambda _: {"parts": {}, "configured": {}})
        run = framework.train(MODULAR)
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=45"])
    assert "parts.0.optimizer" in capsys.readouterr().err
