"""What `buffer.load_from` makes of other programs' files, of exports, and of damage."""

import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array

import framework
from framework import ConfigError
from framework.cli import main
from framework.config.command import Command
from framework.data import loading, npz_files
from framework.distributed.ranks import Ranks
from framework.spaces import Spaces
from framework.spaces.observations import ROW_KEYS
from sheeprl_buffers import ReplayBuffer
from tests.runs import COUNTING, ROOT, TINY, files, rows
from tests.toys import AWKWARD_SPACES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

STATE, TORQUE = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Box(-2, 2, (1,))
ENV = Command(COUNTING).config().env


@pytest.fixture(autouse=True)
def _own_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


@pytest.fixture
def warnings(monkeypatch):
    said = []
    for module in ("checks", "d4rl_files", "npz_files"):
        monkeypatch.setattr(
            f"framework.data.{module}.log.warning", lambda text, *values: said.append(text % values)
        )
    return said


def load(source, observations=STATE, actions=TORQUE, env=ENV):
    """The rows that a run with these spaces would begin with."""
    config = SimpleNamespace(env=env, buffer=SimpleNamespace(load_from=source))
    agent = SimpleNamespace(spaces=Spaces(observations, actions, env), ranks=Ranks())
    buffer = ReplayBuffer(100)
    loading.fill(buffer, config, agent, {}, Path.cwd())
    return buffer.get_all_rows()


def story(columns):
    """Each episode as its observations, its rewards, and how it ends."""
    cuts = columns["is_first"].nonzero()[0][1:]
    keys = "state", "rewards", "terminated", "truncated"
    return [
        (seen.tolist(), paid[1:].tolist(), "terminated" if dead[-1] else cut[-1] and "truncated")
        for seen, paid, dead, cut in zip(
            *(np.split(columns[key][:, 0], cuts) for key in keys), strict=True
        )
    ]


def steps(terminals=(), timeouts=(), **changes):
    """Six steps in D4RL's layout. Step `i` sees `i`, and pays `10 + i`."""
    time = np.arange(6)
    arrays = {
        "observations": time[:, None] * 1.0,
        "actions": np.ones((6, 1)),
        "rewards": 10 + time,
        "terminals": np.isin(time, terminals),
        "timeouts": np.isin(time, timeouts),
    }
    return {name: array for name, array in (arrays | changes).items() if array is not None}


def write(kind, arrays, spaces=(STATE, TORQUE)):
    if kind == "npz":
        np.savez("data.npz", **arrays)
        return "data.npz"
    path, prefix = Path("data.h5"), ""
    if kind == "minari":
        empty = minari.create_dataset_from_buffers(
            "data-v0", [], observation_space=spaces[0], action_space=spaces[1]
        )
        path, prefix = empty.storage.data_path / "main_data.hdf5", "episode_0/"
        edit_metadata(total_episodes=1)
        renamed = {"terminals": "terminations", "timeouts": "truncations"}
        arrays = {renamed.get(name, name): array for name, array in arrays.items()}
    with h5py.File(path, "w") as file:
        file.update({prefix + name: array for name, array in arrays.items()})
    return "minari:data-v0" if kind == "minari" else "data.h5"


def edit_metadata(**changes):
    path = Path("datasets/data-v0/data/metadata.json")
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in metadata.items() if v is not None}))


KINDS = ["h5", "npz", "minari"]


@pytest.mark.parametrize(("flag", "end"), [("terminals", "terminated"), ("timeouts", "truncated")])
def test_an_end_inside_a_minari_episode_is_kept(flag, end):
    source = write("minari", steps(**{flag: [1]}, observations=np.c_[0:7.0]))
    assert story(load(source)) == [
        ([0, 1, 2], [10, 11], end),
        ([2, 3, 4, 5, 6], [12, 13, 14, 15], "truncated"),
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_without_final_observations_only_a_truncated_step_is_dropped(kind):
    assert story(load(write(kind, steps(terminals=[1], timeouts=[1, 3])))) == [
        ([0, 1, 1], [10, 11], "terminated"),
        ([2, 3], [12], "truncated"),
        ([4, 5], [14], "truncated"),
    ]


@pytest.mark.parametrize("kind", ["h5", "npz"])
def test_next_observations_keep_every_step_and_show_unmarked_ends(kind, warnings):
    arrays = steps(terminals=[0], timeouts=[2], next_observations=np.c_[[7, 2, 8, 9, 5, 6]])
    assert story(load(write(kind, arrays | {"infos/qpos": np.zeros(2)}))) == [
        ([0, 7], [10], "terminated"),
        ([1, 2, 8], [11, 12], "truncated"),
        ([3, 9], [13], "truncated"),
        ([4, 5, 6], [14, 15], "truncated"),
    ]
    assert [text.partition(" in ")[0] for text in warnings] == ["In 1 of the 6 steps"]


@pytest.mark.parametrize("dtypes", [("f4", "f2"), ("f2", "f8")])
def test_rounded_observations_end_no_episode(dtypes, warnings):
    seen = np.c_[[0.1, 1 / 3, 1e-7, -700.7, 3e-5, 0.9, 2.2]]
    before, after = seen[:-1].astype(dtypes[0]), seen[1:].astype(dtypes[1])
    source = write("h5", steps(observations=before, next_observations=after))
    assert (len(story(load(source))), warnings) == (1, [])


def test_a_mistyped_minari_id_beside_a_damaged_dataset():
    write("minari", steps())
    Path("datasets/data-v0/data/metadata.json").write_text("{")
    Path("datasets/no version/data").mkdir(parents=True)
    with pytest.raises(ConfigError, match=r"There is no dataset .* 'data-v0'"):
        load("minari:dtaa-v0")


def test_without_timeouts_the_time_limit_ends_episodes(warnings):
    arrays = steps(terminals=[0])
    del arrays["timeouts"]
    env = Command([*COUNTING, "env.max_episode_steps=3"]).config().env
    episodes = story(load(write("h5", arrays), env=env))
    assert [seen for seen, _, _ in episodes] == [[0, 0], [1, 2, 3], [4, 5]]
    assert "time limit of 3 steps" in warnings[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("space", "given", "stored", "said"),
    [
        (TORQUE, [2, -2.001, 1], [1, -1, 0.5], None),
        (TORQUE, [-3, 5, 1], [-1, 1, 0.5], "in 2 steps, and were clipped. The farthest is 5,"),
        (gym.spaces.Box(0, np.inf, (1,)), [-4, 9, 0], [-1, 8, -1], "The farthest is -4,"),
    ],
)
def test_clipping_an_action_is_reported(kind, space, given, stored, said, warnings):
    source = write(kind, steps(actions=np.c_[given + [1] * 3]), (STATE, space))
    assert load(source, actions=space)["actions"][:3, 0].tolist() == stored
    assert [said in text for text in warnings] == ([True] if said else [])


@pytest.mark.parametrize("name", AWKWARD_SPACES)
def test_recorded_steps_become_the_rows_that_a_run_would_store(name):
    space = AWKWARD_SPACES[name]
    space.seed(0)
    members, spaces = [space.sample() for _ in range(6)], Spaces(space, space, ENV)
    values = concatenate(space, members, create_empty_array(space, 6))

    def flat(name, value):
        if not isinstance(value, dict | tuple):
            return {name: value}
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, part in parts for k, v in flat(f"{name}/{key}", part).items()}

    arrays = steps(observations=None, actions=None)
    arrays |= flat("observations", values) | flat("actions", values)
    got = load(write("h5", arrays), space, space)
    for i, member in enumerate(members[:-1]):
        pair = member, spaces.actions.decode(got["actions"][i])
        np.testing.assert_allclose(*(gym.spaces.flatten(space, m) for m in pair), atol=1e-5)
        for key, value in spaces.preprocess(member).items():
            np.testing.assert_allclose(got[key][i], value, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(4)}, r"'rewards': \[?4"),
        ({"rewards": np.full(6, np.nan)}, "'rewards' has NaN"),
        ({"rewards": np.zeros((6, 2))}, r"'rewards' has the shape \[2\]"),
        ({"actions": None}, "actions"),
        ({"observations": np.zeros((6, 3))}, r"'observations' has the shape \[3\]"),
        ({"observations": np.full((6, 1), b"a")}, "'observations'.*must hold numbers"),
    ],
)
def test_a_wrong_array_is_named(kind, change, message):
    with pytest.raises(ConfigError, match=message):
        load(write(kind, steps(**change)))


@pytest.mark.parametrize("value", [3, -1, 0.5])
@pytest.mark.parametrize("name", ["observations", "actions"])
def test_a_value_outside_a_discrete_space_is_refused(name, value):
    space = gym.spaces.MultiDiscrete([3, 3])
    arrays = steps(observations=np.zeros((6, 2)), actions=np.zeros((6, 2)))
    arrays[name][4, 0] = value
    with pytest.raises(ConfigError, match=f"'{name}' in data.h5 has {value}"):
        load(write("h5", arrays), space, space)


def own_rows(**changes):
    flags = {key: np.zeros((3, 1), int) for key in ("terminated", "truncated")}
    columns = {"state": np.c_[:3.0], "actions": np.c_[[0, 5, 0]], "rewards": np.c_[:3]}
    return write("npz", columns | flags | {"is_first": np.c_[[1, 0, 0]]} | changes)


def test_rows_of_other_dtypes_get_those_of_the_run(warnings):
    got = load(own_rows())
    assert [str(column.dtype) for column in got.values()] == ["float32"] * 3 + ["bool"] * 3
    assert got["actions"][:, 0].tolist() == [0, 1, 0]
    assert "is 10, or 5 in a buffer's rows" in warnings[0]


@pytest.mark.parametrize(
    ("space", "change", "message"),
    [
        (STATE, {"state": np.full((3, 1), 1e300)}, "is no float32"),
        (STATE, {"state": np.zeros((2, 1))}, "differ in length"),
        (STATE, {"state": np.full((3, 1), None)}, "not the array of numbers"),
        (gym.spaces.Discrete(2), {"state": np.ones((3, 2))}, "not the one-hot code"),
        (gym.spaces.Box(0, 255, (5, 5), np.uint8), {"rgb": np.full((3, 5, 5, 1), 0.5)}, "no uint8"),
    ],
)
def test_rows_that_a_run_could_not_have_stored_are_refused(space, change, message):
    with pytest.raises(ConfigError, match=message):
        load(own_rows(**change), space)


def export_open_episodes():
    """Each of two environments holds the middle of an episode, so no flag parts them."""
    buffer = ReplayBuffer(3, 2)
    state = np.array([[0, 10], [1, 11], [2, 12.0]])[..., None]
    buffer.add({"state": state} | dict.fromkeys(ROW_KEYS, 0 * state))
    npz_files.write(buffer, Path("data.npz"), Spaces(STATE, TORQUE, ENV).actions.scale())
    return "data.npz"


def test_an_npz_export_keeps_environments_apart_and_knows_its_bounds(warnings):
    source = export_open_episodes()
    assert [seen for seen, _, _ in story(load(source))] == [[0, 1, 2], [10, 11, 12]]
    assert not warnings
    with pytest.raises(ConfigError, match="another space"):
        load(source, actions=gym.spaces.Box(-1, 1, (1,)))
    with zipfile.ZipFile(source, "a") as archive:
        archive.comment = b""
    load(source)
    assert "does not record where" in warnings[0]


def test_the_releases_exports_load_whole():
    folder, space = ROOT / "tests/released/exports", gym.spaces.Box(-8, 8, (3,))
    from_npz, from_hdf5 = (load(str(folder / f"rows.{kind}"), space) for kind in ("npz", "h5"))
    assert sorted(story(from_npz)) == sorted(story(from_hdf5))
    with np.load(folder / "rows.npz") as archive:
        assert from_npz["state"].tolist() == archive["state"].tolist()
    assert [len(seen) for seen, _, _ in story(from_npz)] == [7, 7, 8, 8, 5, 5]


def test_a_changed_byte_in_an_npz_export_is_refused_or_changes_no_row():
    path = Path(export_open_episodes())
    whole, right, refused = path.read_bytes(), load(path.name), 0
    for place in np.random.default_rng(0).choice(len(whole), 100):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            assert story(load(path.name)) == story(right)
        except ConfigError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_refused(kind, share):
    source = write(kind, steps())
    for path in [p for p in Path().rglob("*data.*") if "namespace" not in p.name]:
        whole = path.read_bytes()
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(ConfigError, match=f"Cannot read {source}"):
            load(source)
        path.write_bytes(whole)
    load(source)


@pytest.mark.parametrize("kind", ["h5", "minari"])
def test_an_array_that_declares_terabytes_is_not_read(kind):
    source = write(kind, steps(rewards=None))
    with h5py.File(next(Path().rglob("*data.h*5")), "r+") as file:
        file.get("episode_0", file).create_dataset("rewards", (10**12,), float, chunks=(9,))
    with pytest.raises(ConfigError, match="rewards' declares"):
        load(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"total_episodes": 10**12}, "declares 1000000000000 episodes, and holds 1"),
        ({"total_episodes": 0}, "declares 0 episodes"),
        ({"action_space": "{}"}, "may be damaged"),
        ({"data_format": None}, "data_format"),
    ],
)
def test_wrong_minari_metadata_is_refused(change, message):
    source = write("minari", steps())
    edit_metadata(**change)
    with pytest.raises(ConfigError, match=message):
        load(source)


def test_a_minari_dataset_without_spaces_runs_no_code_of_its_choice():
    source = write("minari", steps())
    spec = gym.envs.registration.EnvSpec("Theirs-v0", "no_such_module:Env")
    edit_metadata(observation_space=None, action_space=None, env_spec=spec.to_json())
    assert len(load(source)["state"]) == 6


def test_a_run_goes_on_from_a_d4rl_file_and_damage_leaves_no_run(capsys):
    source = write("h5", steps(terminals=[5], observations=np.ones((6, 3))))
    command, before = [*TINY["sac"], f"buffer.load_from={source}"], files(Path.cwd())
    run = framework.train([*command, "algo.total_steps=30", "env.num_envs=1", "run_dir=run"])
    assert rows(run)["rewards"][:7, 0].tolist() == [0, 10, 11, 12, 13, 14, 15]
    shutil.rmtree(run)
    assert files(Path.cwd()) == before
    Path(source).write_bytes(before[Path(source)][:-9])
    assert main([*command, "run_dir=run"]) == 2
    assert "Cannot read data.h5" in capsys.readouterr().err
    assert not run.exists()
