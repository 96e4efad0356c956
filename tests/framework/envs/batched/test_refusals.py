"""Bad batched simulators and settings are refused by name, before a row is stored."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import VectorEnv

import framework
from framework import ConfigError, FrameworkError
from framework.device import transfer
from tests import simulators
from tests.runs import TINY, rows, steps
from tests.simulators import NOTING, Many, made_by

CARTPOLE = [*TINY["ppo"], "env.vector=True"]
WRAPPER = "env.wrappers=[{_target_:gymnasium.wrappers.%s}]"


def use(monkeypatch, change):
    """The words for a `Many` that `change` has altered."""

    def factory(num_envs):
        change(simulator := Many(num_envs, arrays="numpy"))
        return simulator

    monkeypatch.setattr(simulators, "altered", factory, raising=False)
    return [*NOTING, *made_by("altered"), "algo.total_steps=30", "run_dir=run"]


def returning(place, change):
    def alter(simulator):
        step = simulator.step
        simulator.step = lambda actions: tuple(
            change(value) if i == place else value for i, value in enumerate(step(actions))
        )

    return alter


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["env.id=Acrobot-v1"], "Acrobot-v1 has no batched simulator"),
        ([WRAPPER % "ClipReward"], "wraps one environment.*gymnasium.wrappers.vector.ClipReward"),
        ([WRAPPER % "TimeAwareObservation"], "wraps one environment.*Use a VectorWrapper"),
        (["env.sync_env=False"], "sync_env=False' cannot go with a batched"),
        (["env.action_repeat=2"], "action_repeat' cannot go with a batched"),
        (["env.pixels=True"], "pixels' cannot go with a batched"),
        (["actors.count=1"], "actors.count' cannot go with a batched"),
        (["env.autoreset_mode=later"], "cannot be 'later'.*next_step"),
        (["env.kwargs.gravity=1"], "Nothing reads the key 'env.kwargs.gravity'"),
        (["env.vector=False", "env.autoreset_mode=disabled"], "is for a batched simulator"),
        (["env.action_bounds=[-1,1]"], "is for continuous actions"),
        (["env.make.size=3"], "'env.make' needs a _target_"),
        (made_by("One"), "must take num_envs"),
        (made_by("Many", num_envs=3), "differs from env.num_envs"),
        (made_by("Many", mood=1), "'env.make.mood'. Did you mean 'mode'"),
        ([*made_by("Many"), "env.max_episode_steps=9"], "keeps its own time limit"),
        ([*made_by("Many"), "buffer._target_=tests.toys.TaggedBuffer"], "use buffer=replay"),
    ],
)
def test_settings(tmp_path, words, message):
    with pytest.raises(ConfigError, match=message):
        framework.train([*CARTPOLE, *words, "run_dir=run"])
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: setattr(s, "num_envs", 4), "'env.num_envs' is 5, .* of 4 members"),
        (lambda s: s.metadata.update(autoreset_mode="Often"), "unknown autoreset mode 'Often'"),
        (lambda s: s.metadata.clear(), "no autoreset mode.*env.autoreset_mode"),
        (returning(0, lambda x: x[1:]), r"observation 'state' of shape \[4, 3\].* needs \[5, 3\]"),
        (returning(1, lambda x: x[:1]), r"rewards of shape \[1\], and a batch of 5"),
        (returning(2, lambda x: False), r"terminated of shape \[1?\]"),
        (returning(3, lambda x: None), "The truncated of .* is no array"),
        (lambda s: setattr(s, "step", lambda a: (0, 0, 0, {})), r"step of .* must return \(obs"),
    ],
)
def test_simulators(tmp_path, monkeypatch, change, message):
    with pytest.raises(FrameworkError, match=message):
        framework.train(use(monkeypatch, change))
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_mode_that_another_simulator_left_in_the_base_class_is_not_trusted(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", gym.vector.AutoresetMode.NEXT_STEP)
    words = use(monkeypatch, lambda simulator: delattr(simulator, "metadata"))
    with pytest.raises(ConfigError, match="no autoreset mode"):
        framework.train(words)
    assert steps(framework.train([*words, "env.autoreset_mode=same_step"])) == [30]


def test_a_factory_of_the_other_kind(monkeypatch):
    monkeypatch.setattr(simulators, "batch", lambda: Many(5), raising=False)
    monkeypatch.setattr(simulators, "one", lambda num_envs: simulators.One(), raising=False)
    with pytest.raises(ConfigError, match=r"made a Many.*must take num_envs"):
        framework.train([*NOTING, *made_by("batch")])
    with pytest.raises(ConfigError, match="made a One, which lacks num_envs"):
        framework.train([*NOTING, *made_by("one")])


@pytest.mark.parametrize("lags", [False, True])
@pytest.mark.parametrize("rollout_steps", [0, 3, 8])
def test_nan_names_its_member_and_is_neither_learnt_nor_saved(
    noted, monkeypatch, tmp_path, lags, rollout_steps
):
    monkeypatch.setattr(transfer, "is_asynchronous", lambda device: lags)
    words = [f"algo.rollout_steps={rollout_steps}", "checkpoint.every=10", "run_dir=run"]
    with pytest.raises(FrameworkError, match=r"Environment 2 returned NaN .* 'rewards' at step 15"):
        framework.train([*NOTING, *made_by("Many", nan_at=2), *words])
    assert all(batch["rewards"].isfinite().all() for batch in noted)
    if not rollout_steps:
        assert np.isfinite(rows(tmp_path / "run")["rewards"]).all()


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
@pytest.mark.parametrize("scale", [1, 255])
def test_an_image_of_floats_must_hold_whole_numbers(monkeypatch, arrays, scale):
    def factory(num_envs):
        simulator = simulators.Coloured(num_envs, arrays=arrays)
        colour = simulator.give
        simulator.give = lambda x: Many.give(simulator, colour(x) / scale if x.ndim > 1 else x)
        return simulator

    monkeypatch.setattr(simulators, "altered", factory, raising=False)
    words = [*TINY["sac"], *made_by("altered"), "env.action_bounds=[-1,1]", "algo.total_steps=10"]
    if scale == 1:
        assert rows(framework.train(words))["rgb"].max() > 1
    else:
        with pytest.raises(FrameworkError, match=r"image 'rgb' as .*float32, whose values are not"):
            framework.train(words)


@pytest.mark.parametrize(
    ("words", "warns"),
    [
        (["env.autoreset_mode=next_step"], False),
        (["env.autoreset_mode=disabled"], True),
        (made_by("Many", mode="disabled"), False),
    ],
)
def test_a_mode_that_the_simulator_does_not_follow_is_warned_of(words, warns, capsys):
    framework.train([*CARTPOLE, *words, "algo.total_steps=100"])
    printed = " ".join(capsys.readouterr().err.split())
    assert ("declares the autoreset mode" in printed) == ("reset_mask" in printed) == warns
