"""`fabric.precision=16-mixed`, with the CPU's float16."""

import math

import pytest
import torch
from torch import nn

import framework
from framework.algos.a2c import RMSprop
from framework.algos.dreamer.laprop import LaProp
from framework.algos.nets.adam import Adam
from framework.checkpoint.checkpoint_folder import find_checkpoint
from framework.device import loss_scaling
from tests import recording
from tests.runs import COUNTING, TINY, bits, changing, differences, halfway, metrics
from tests.toys import CountingAgent

HALF = "fabric.precision=16-mixed"


class InheritsTheFlag(Adam):
    def step_group(self, group, steps, rate, weights, gradients, *moments):
        torch._foreach_add_(weights, gradients)


OPTIMIZERS = {
    "Adam": lambda weights: Adam(weights, 0.1),
    "LaProp": lambda weights: LaProp(weights, 0.1),
    "RMSprop": lambda weights: RMSprop(weights, lr=0.1, alpha=0.9, eps=1e-5),
    "torch's": lambda weights: torch.optim.Adam(weights, 0.1),
    "a subclass": lambda weights: InheritsTheFlag(weights, 0.1),
}


def scaled_agent(make_optimizer):
    agent = framework.Agent(None, None)
    agent.weight = nn.Parameter(torch.tensor([[1.0, -2.0]]))
    agent.optimizer = make_optimizer([agent.weight])
    agent.loss_scalers = loss_scaling.LossScalers()
    return agent


def loss_of(agent, factor):
    with torch.autocast("cpu", torch.float16):
        return nn.functional.linear(torch.ones(2), agent.weight).float().sum() * factor


def scales(run):
    return find_checkpoint(run).state()["trainables"]["parts"]["loss_scalers"]


def test_a_gradient_too_small_for_float16_arrives():
    agent = scaled_agent(lambda weights: torch.optim.SGD(weights, 2.0**30))
    agent.optimize(agent.optimizer, loss_of(agent, 2.0**-30))
    assert agent.weight.tolist() == [[0, -3]]
    agent.loss_scalers = None
    agent.optimize(agent.optimizer, loss_of(agent, 2.0**-30))
    assert agent.weight.tolist() == [[0, -3]]


def test_steps_skips_clipping_and_scales_are_those_of_torchs_scaler(monkeypatch):
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 3)
    ours, theirs = (scaled_agent(lambda weights: torch.optim.SGD(weights, 0.1)) for _ in range(2))
    scaler, seen = torch.amp.GradScaler("cpu", growth_interval=3), []
    for factor in (4, 4, 4, 4, 0.25, 0.25, 0.25, 100, 1):
        ours.optimize(ours.optimizer, loss_of(ours, factor), max_grad_norm=1)
        scaler.scale(loss_of(theirs, factor)).backward()
        scaler.unscale_(theirs.optimizer)
        nn.utils.clip_grad_norm_(theirs.weight, 1)
        scaler.step(theirs.optimizer)
        scaler.update()
        theirs.zero_grad()
        torch.testing.assert_close(ours.weight, theirs.weight)
        seen.append(ours.loss_scalers.state_dict()["optimizer"]["scale"])
        assert seen[-1] == scaler.get_scale()
    assert list(map(math.log2, seen)) == [15, 14, 13, 13, 13, 14, 14, 13, 13]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflow_leaves_weights_and_moments_as_they_were(name):
    agent = scaled_agent(OPTIMIZERS[name])

    def after(factor):
        agent.optimize(agent.optimizer, loss_of(agent, factor), max_grad_norm=1)
        return bits([agent.weight.detach(), agent.optimizer.state_dict()["state"]])

    assert after(0.1) == after(1e6) != after(0.1)
    assert agent.weight.isfinite().all()


def test_gradients_that_no_scale_helps_are_reported(caplog):
    agent = scaled_agent(OPTIMIZERS["Adam"])
    for _ in range(200):
        agent.optimize(agent.optimizer, loss_of(agent, math.inf))
    assert agent.loss_scalers.state_dict()["optimizer"]["scale"] > 0
    assert "agent's optimizer are not finite at any scale" in caplog.text
    assert agent.weight.tolist() == [[1, -2]]


class TwoLosses(CountingAgent):
    """One gradient is 1/4. The other is 1/4 on rank 0, and 8 on the last rank."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.weights = nn.ParameterList(torch.zeros(1, 1) for _ in range(2))
        self.calm, self.wild = (torch.optim.SGD([weight], 2**-4) for weight in self.weights)

    def update(self, batch):
        outputs = [nn.functional.linear(torch.ones(1), weight) for weight in self.weights]
        assert outputs[0].dtype == torch.float16
        is_last = self.ranks.index == self.ranks.count - 1
        self.optimize(self.calm, outputs[0].float().sum() / 4)
        self.optimize(self.wild, outputs[1].float().sum() * (8 if is_last else 0.25))
        return {}, {}


@pytest.mark.parametrize(
    ("ranks", "mean"), [(1, 8), pytest.param(2, 4.125, marks=pytest.mark.slow)]
)
def test_each_optimizer_has_its_own_scale_which_ranks_share_and_a_resume_keeps(ranks, mean, capfd):
    agent = f"algo._target_={__name__}.TwoLosses", f"fabric.devices={ranks}"
    run = framework.train([*COUNTING, *agent, HALF, f"algo.total_steps={2 * ranks}"])
    framework.train([f"checkpoint.resume_from={run}", f"algo.total_steps={10 * ranks}"])
    # 8 * 2**13 is still beyond float16's 65,504, so four steps are skipped.
    assert scales(run) == {
        "calm": {"scale": 2**16, "good_steps": 10},
        "wild": {"scale": 2**12, "good_steps": 6},
    }
    weights = find_checkpoint(run).state()["agent"]
    assert (weights["weights.0"], weights["weights.1"]) == (-10 / 64, -6 * mean / 16)
    out, err = capfd.readouterr()
    assert ("on cpu in float16" in out, err) == (True, "")


_SLOW = "ppo", "a2c", "ppo_recurrent", "sac_ae", "dreamer_v2", "dreamer_v3", "p2e_dv1"


@pytest.mark.parametrize("algo", ["sac", *(pytest.param(a, marks=pytest.mark.slow) for a in _SLOW)])
def test_graphs_and_resumes_are_exact_while_the_scales_rise_and_fall(algo, monkeypatch, capsys):
    recording.as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 2)
    replayed = framework.train([*changing(algo), HALF])
    assert recording.Recorder.replays > metrics(replayed)[-1]["updates"] > 4
    assert all(each["scale"] != loss_scaling.FIRST_SCALE for each in scales(replayed).values())
    assert differences(replayed, framework.train([halfway(replayed), "algo.graphs=False"])) == []
    assert "Warning" not in capsys.readouterr().err


def test_a_resume_may_enter_and_leave_float16(capsys):
    run = framework.train([*TINY["sac"], "algo.total_steps=40"])
    for total, old, new in [(60, "32-true", "16-mixed"), (80, "16-mixed", "32-true")]:
        changes = f"fabric.precision={new}", f"algo.total_steps={total}"
        framework.train([f"checkpoint.resume_from={run}", *changes])
        assert f"fabric.precision was {old}, and is {new}" in capsys.readouterr().err
    assert "loss_scalers" not in find_checkpoint(run).state()["trainables"]["parts"]
