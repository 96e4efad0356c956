"""Exporting a buffer, and training from data."""

import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest

import framework
import sheeprl_buffers
from framework import ConfigError
from framework.cli import main
from framework.config.command import Command
from framework.envs.make import spec_as_json
from framework.spaces.actions import Actions
from framework.spaces.observations import walk
from tests.runs import ALGOS, COUNTING, ON_POLICY, TINY, differences, files, metrics, rows
from tests.toys import AWKWARD_SPACES, Counting

PENDULUM = [*TINY["sac"], "env.max_episode_steps=9", "buffer.size=400"]
ROW = ("actions", "rewards", "is_first", "terminated", "truncated")


@pytest.fixture(autouse=True)
def _own_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def export(run, to):
    assert main(["export", str(run), f"to={to}"]) == 0
    return to


def episodes(columns, keys):
    """In any order, and with an open one closed."""
    columns["truncated"] |= np.roll(columns["is_first"], -1) & ~columns["terminated"]
    columns["actions"][(columns["terminated"] | columns["truncated"])[:, 0]] = 0
    table = np.hstack([columns[key].reshape(len(columns[key]), -1) for key in (*keys, *ROW)])
    parts = np.split(table, columns["is_first"].nonzero()[0][1:])
    return np.concatenate(
        sorted((p for p in parts if len(p) > 1), key=lambda p: p.round(3).tolist())
    )


@pytest.mark.parametrize(
    ("to", "buffer"),  # every format is read into the same episodes before a buffer sees them
    [
        (None, "prioritized"),
        ("a, b=1.h5", "episode"),
        ("a.npz", "prioritized"),
        ("minari:pendulum/test-v0", "episode"),
    ],
)
def test_rows_arrive_whole_and_the_source_is_unchanged(to, buffer, tmp_path, trained):
    source = trained(*PENDULUM, "algo.total_steps=50")
    data = export(source, to) if to else source
    before = files(tmp_path)
    offline = f"buffer.load_from={data}", "offline=True", "algo.total_steps=3"
    run = framework.train([*PENDULUM, f"buffer={buffer}", "env.num_envs=3", *offline])
    np.testing.assert_allclose(*(episodes(rows(r), ["state"]) for r in (run, source)), atol=1e-6)
    assert before.items() <= files(tmp_path).items()


def test_minari_loads_the_environments_own_values():
    source = framework.train([*PENDULUM, "env.num_envs=1", "algo.total_steps=22"])
    export(source, "minari:pendulum/test-v0")
    dataset, stored = minari.load_dataset("pendulum/test-v0"), rows(source)
    env = gym.make("Pendulum-v1")
    assert (dataset.total_episodes, dataset.total_steps) == (3, 22)
    assert (dataset.observation_space, dataset.action_space) == (
        env.observation_space,
        env.action_space,
    )
    np.testing.assert_array_equal(dataset[0].observations, stored["state"][:10])
    np.testing.assert_allclose(dataset[0].actions, 2 * stored["actions"][:9], rtol=1e-6)
    np.testing.assert_array_equal(dataset[0].rewards, stored["rewards"][1:10, 0])
    assert dataset[2].truncations.tolist() == [False, False, False, True]


def test_minari_needs_more_than_one_letter_for_a_namespace(capsys, trained):
    run = trained(*COUNTING)
    assert main(["export", str(run), "to=minari:p/a-v0"]) == 2
    assert "two characters or more" in capsys.readouterr().err
    export(run, "minari:p/q/a-v0")


def test_minari_recovers_the_environment_with_its_settings():
    env = "env.id=tests.toys:Recall-v0", "env.kwargs.offset=3", "env.max_episode_steps=2"
    export(framework.train([*TINY["ppo"], *env, "algo.total_steps=20"]), "minari:a-v0")
    recovered = minari.load_dataset("a-v0").recover_environment()
    assert sorted(recovered.reset()[0]) == [3, 4]
    assert [recovered.step(0)[3] for _ in range(2)] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("env.action_repeat=2", "env.action_repeat"),
        ("env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:0.5}]", "env.wrappers"),
        ("env.kwargs.observe=image env.grayscale=True", "observation space"),
        ("env.kwargs.offset={_target_:builtins.float}", "JSON would change"),
    ],
)
def test_minari_is_not_told_of_an_environment_that_would_give_other_data(words, reason, capsys):
    command = [*TINY["ppo"], "env.id=tests.toys:Recall-v0", "algo.total_steps=20"]
    export(framework.train([*command, *words.split()]), "minari:a-v0")
    assert minari.load_dataset("a-v0").env_spec is None
    assert reason in capsys.readouterr().out.partition("cannot recover")[2]


@pytest.mark.parametrize(
    ("registered", "reason"),
    [
        ({"kwargs": {"pay": {0: -1}}}, "JSON would change"),
        ({"kwargs": {"goal": (0, 0)}}, "JSON would change"),
        ({"kwargs": {"goal": np.zeros(2)}}, "JSON would change"),
        ({"entry_point": type("Unnamed", (Counting,), {})}, "could not import"),
    ],
)
def test_a_spec_is_refused_unless_another_program_gets_the_same(registered, reason, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Odd-v0", **{"entry_point": Counting} | registered)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(ConfigError, match=reason):
        spec_as_json(Command([*COUNTING, "env.id=Odd-v0"]).config().env)


@pytest.mark.parametrize("code", ["import not_installed", "raise OSError('no licence')"])
def test_rows_go_to_minari_though_the_environment_cannot_be_imported(code, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("simulator.py").touch()
    run = framework.train([*PENDULUM, "env.id=simulator:Pendulum-v1", "algo.total_steps=10"])
    Path("simulator.py").write_text(code)
    del sys.modules["simulator"]
    export(run, "minari:a-v0")
    assert minari.load_dataset("a-v0").total_steps == 10
    assert "cannot recover the environment" in capsys.readouterr().out


@pytest.mark.parametrize("observe", ["vector", "image"])
def test_minari_gets_the_newest_frame_of_a_rollouts_stacks(observe):
    env = "env.id=tests.toys:Recall-v0", f"env.kwargs.observe={observe}", "env.frame_stack=3"
    export(framework.train([*TINY["ppo"], *env, "algo.total_steps=20"]), "minari:a-v0")
    episode = minari.load_dataset("a-v0")[0]
    shown = (
        episode.observations[:-1] if observe == "vector" else episode.observations[:-1, 0, ::8, 0]
    )
    assert len(set(sides := shown.argmax(1))) == 2
    assert episode.rewards.tolist() == (episode.actions == sides).tolist()


def test_a_buffer_without_a_step_makes_no_dataset(capsys):
    run = framework.train([*TINY["ppo"], "algo.total_steps=30"])  # the rollout was just emptied
    assert main(["export", str(run), "to=minari:a-v0"]) == 2
    assert "no whole step" in capsys.readouterr().err
    assert not minari.list_local_datasets()


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "env.id=tests.toys:Recall-v0 env.kwargs.observe=both env.screen_size=8 env.frame_stack=2",
        "env.id=tests.toys:Recall-v0 env.kwargs.observe=image env.grayscale=True",
        *(f"env.id=tests.toys:Echo-v0 env.kwargs.space={name}" for name in AWKWARD_SPACES),
    ],
)
def test_any_space_goes_through_minari(env):
    command = [*TINY["dreamer_v3"], *env.split()]
    source = framework.train([*command, "algo.total_steps=20"])
    data = export(source, "minari:test-v0")
    run = framework.train([*command, f"buffer.load_from={data}", "offline=True", "dry_run=True"])
    sent, got = rows(source), rows(run)
    if "integers" in env:  # the environment got them rounded
        sent["actions"] = got["actions"] = 0 * sent["actions"]
    keys = sorted(sent.keys() - {*ROW, "latent_h", "latent_z"})
    if "half_open" in env:
        sent["actions"] = sent["actions"].clip(min=-1)
    np.testing.assert_allclose(episodes(got, keys), episodes(sent, keys), atol=1e-5)


@pytest.mark.parametrize("name", AWKWARD_SPACES)
def test_the_scale_turns_an_action_into_the_environments_numbers(name):
    actions = Actions(space := AWKWARD_SPACES[name])
    action = actions.from_uniform(np.random.default_rng(0).random(actions.size))
    action[: actions.n_continuous] = np.resize([1, -1], actions.n_continuous)  # none is rounded
    member, (zero, unit) = actions.decode(action), actions.scale()
    own = np.concatenate([np.ravel(reduce(getitem, path, member)) for path, _ in walk(space)])
    np.testing.assert_allclose(np.sort(zero + unit * action), np.sort(own), atol=1e-5)


def test_actions_with_other_bounds_are_refused_unless_only_the_weights_are_taken(capsys, trained):
    run = trained(*PENDULUM, "algo.total_steps=50")
    halved = "env.wrappers=[{_target_:gymnasium.wrappers.RescaleAction,min_action:-1,max_action:1}]"
    for data in (run, run / "checkpoints/step_50/buffer_0", export(run, "rows.h5")):
        with pytest.raises(ConfigError, match=r"'actions'.*another space.*radius \[2\.\]"):
            framework.train([*PENDULUM, halved, f"buffer.load_from={data}"])
    init = [*PENDULUM, halved, f"checkpoint.init_from={run}", "algo.total_steps=4"]
    resume = [f"checkpoint.resume_from={run}", halved, "algo.total_steps=60"]
    for words in ([*init, "checkpoint.init_buffer=True"], resume, ["eval", str(run), halved]):
        assert main(words) == 2
        assert "are for actions Box(-2.0, 2.0" in capsys.readouterr().err
    assert main(init) == 0


def test_hdf5_and_npz_hold_the_rows_and_replace_nothing_unasked(capsys, trained):
    run = trained(*COUNTING)
    with h5py.File(export(run, "new/a.h5")) as file, np.load(export(run, "a.npz")) as archive:
        for key, column in rows(run).items():
            assert file["rows"][key][:].tolist() == archive[key].tolist() == column.tolist()
    export(run, "minari:a-v0")
    for to in ("a.npz", "minari:a-v0"):
        assert main(["export", str(run), f"to={to}"]) == 2
        assert "exists already" in capsys.readouterr().err
    assert main(["export", str(run), "to=a.npz", "overwrite=True"]) == 0
    assert main(["export", str(run), "to=minari:../escape-v0"]) == 2
    assert not Path("escape-v0").exists()


@pytest.mark.slow
def test_the_rows_of_two_ranks_go_out_and_are_shared_out():
    source = framework.train([*COUNTING, "fabric.devices=2"])
    data = f"buffer.load_from={export(source, 'a.h5')}"
    run = framework.train([*COUNTING, "fabric.devices=2", data, "offline=True"])
    assert [len(rows(run, rank)["state"]) for rank in (0, 1)] == [24, 24]
    assert metrics(run)[-1]["updates"] == 40


def test_an_offline_run_counts_updates_and_evaluates_only_if_asked(monkeypatch):
    source = framework.train([*COUNTING, "algo.total_steps=50"])
    command = [word for word in COUNTING if not word.startswith("eval")]
    command += [f"buffer.load_from={source}", "offline=True", "algo.total_steps=50"]
    command += ["algo.replay_ratio=0.1", "algo.learning_starts=999"]
    with monkeypatch.context() as patch:
        patch.setattr(Counting, "step", None), patch.setattr(Counting, "reset", None)
        line = metrics(framework.train(command))[-1]
    assert (line["step"], line["updates"], "eval/return" in line) == (50, 50, False)
    for asked in ("eval.episodes=1", "eval.every=25"):
        assert metrics(framework.train([*command, asked]))[-1]["eval/return"] == 15


@pytest.mark.parametrize("algo", [each for each in ALGOS if each.values[0] not in ON_POLICY])
def test_every_off_policy_algorithm_trains_offline_and_resumes_exactly(algo):
    source = framework.train([*TINY[algo], "algo.total_steps=30"])
    command = [*TINY[algo], f"buffer.load_from={source}", "offline=True", "algo.total_steps=6"]
    whole = framework.train([*command, "checkpoint.every=3"])
    source.rename("gone")
    resumed = framework.train([f"checkpoint.resume_from={whole}/checkpoints/step_3"])
    assert differences(whole, resumed) == []
    assert metrics(whole)[-1]["updates"] == 6


def test_loaded_rows_count_towards_the_warm_up_and_an_overflow_is_reported(capsys, trained):
    data = f"buffer.load_from={trained(*COUNTING)}"
    run = framework.train([*COUNTING, data, "algo.learning_starts=50", "algo.total_steps=10"])
    assert (metrics(run)[-1]["updates"], len(rows(run)["state"])) == (8, 48 + 12)
    framework.train([*COUNTING, data, "buffer.size=30", "dry_run=True"])
    assert "18 rows did not fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": np.zeros((2, 1, 3))}, r"'state' has the shape \[3\].*has \[1\]"),
        ({"state": None}, "no column 'state'"),
        ({"rewards": np.full((2, 1, 1), np.nan)}, "'rewards' has NaN"),
        ({"actions": np.full((2, 1, 1), 2)}, "'actions'.*not choices of Discrete"),
        ({"truncated": np.ones((2, 1, 1))}, "holds no whole step"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_key(change, message, capsys):
    columns = dict.fromkeys(("state", *ROW), np.zeros((2, 1, 1))) | change
    buffer = sheeprl_buffers.ReplayBuffer(4)
    buffer.add({key: value for key, value in columns.items() if value is not None})
    buffer.save("data")
    with pytest.raises(ConfigError, match=message):
        framework.train([*COUNTING, "buffer.load_from=data", "run_dir=run"])
    assert not Path("run").exists()
    assert "Run folder" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("offline=True", "needs data"),
        ("buffer.load_from=nowhere", "There is no 'nowhere'"),
        ("buffer.load_from=minari:a-v1", "Did you mean 'a-v0'.*minari download a-v1"),
        ("buffer.load_from=source/config.yaml", "buffer.load_from"),
        ("buffer.load_from=minari:a-v0 env.id=Acrobot-v1", "'actions' are Discrete.2."),
        ("buffer.load_from=source algo.source=rollouts", "needs fresh rows"),
        (
            "buffer.load_from=source offline=True algo.source=sequences algo.length=99",
            "make a batch",
        ),
        ("checkpoint.resume_from=source buffer.load_from=source", "a resume cannot set it"),
    ],
)
def test_other_mistakes_are_named(words, message, trained):
    source = trained(*COUNTING, to="source")
    if "minari:" in words:
        export(source, "minari:a-v0")
    with pytest.raises(ConfigError, match=message):
        framework.train([*COUNTING, *words.split()])
