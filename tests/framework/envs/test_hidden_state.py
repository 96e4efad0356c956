"""A resume is exact or says that it is not, whatever state the environment hides."""

import io
import json
import random
import sys
from collections import OrderedDict
from contextlib import closing
from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch

import framework
from framework import CheckpointError
from framework.config.command import Command
from framework.envs import stream
from framework.envs.restore import attributes, object_graph, replay_log
from framework.envs.restore.nodes import Node
from framework.envs.stream import Stream
from framework.state import plain
from tests import hidden, hidden_sources
from tests.framework.envs.test_suites import SUITES, play
from tests.runs import COUNTING, bits, differences, metrics, rows
from tests.toys import Counting


@cache
def config(words):
    return Command(["exp=ppo", *words.split()]).config().env


def toy(name="Prize", wrapper=None, **kwargs):
    wrappers = [{"_target_": "tests.hidden.Bonus", **wrapper}] if wrapper else []
    return replace(config(""), id=f"tests.hidden:{name}-v0", kwargs=kwargs, wrappers=wrappers)


def stored(state):
    torch.save(plain.encode(state), file := io.BytesIO())
    return plain.decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def resume(env, stop=47, more=40, edit=lambda state: None):
    """What the restore says, and whether the next rows are those of the unbroken stream.

    The default stops 5 steps into the third episode of 20.
    """
    with closing(Stream(env, 0, 10_000)) as first:
        play(first, stop)
        edit(state := stored(first.state_dict()))
        expected = bits(play(first, more))
    with closing(Stream(env, 0, 10_000)) as second:
        return second.load_state_dict(state), bits(play(second, more)) == expected


def check_exact(*arguments, **options):
    said, is_same = resume(*arguments, **options)
    assert said.exact, said.how
    assert is_same


@pytest.fixture
def short_replays(monkeypatch):
    """Only the open episode is replayed, as happens whenever episodes are long."""
    monkeypatch.setattr(replay_log, "_STEPS_PER_NODE", 0)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(object_graph, "MAX_ITEMS", 500)
    monkeypatch.setattr(object_graph, "MAX_FLAT_ITEMS", 2000)


@pytest.mark.usefixtures("short_replays", "low_limits")
@pytest.mark.parametrize("source", [*hidden_sources.RESTORABLE, *hidden.OWN])
@pytest.mark.parametrize(
    ("name", "made"),
    [("Prize", "at reset"), pytest.param("Forgetful", "at once", marks=pytest.mark.slow)],
)
def test_plain_state_is_put_back(source, name, made):
    check_exact(toy(name, sources=[source], made=made), stop=89)


@pytest.mark.usefixtures("short_replays", "low_limits")
@pytest.mark.parametrize("source", hidden_sources.SEALED)
@pytest.mark.parametrize("name", ["Prize", "Forgetful"])
def test_what_cannot_be_put_back_is_named(source, name):
    said, _ = resume(toy(name, sources=[source], drawn="at the end"), stop=89)
    assert not said.exact
    assert f"{name}.sources['{source}']" in said.how


@pytest.mark.usefixtures("short_replays")
def test_a_number_from_a_source_that_cannot_be_read_is_named():
    said, is_same = resume(toy(sources=["c"]))
    assert (said.exact, said.episode_lost, is_same) == (False, False, False)
    assert said.how.startswith("Prize.prize may differ")


@pytest.mark.slow
@pytest.mark.usefixtures("low_limits")
def test_no_resume_is_both_inexact_and_quiet(monkeypatch):
    rng, outcomes = random.Random(0), []
    restorable = [*hidden_sources.RESTORABLE, *hidden.OWN]

    def options():
        sources = rng.sample(restorable, rng.randint(0, 3))
        sources += rng.sample([*hidden_sources.SEALED, *hidden_sources.DRAWN], rng.random() < 0.2)
        made, drawn = rng.choice(["at once", "at reset"]), rng.choice(["at reset", "at the end"])
        return {"sources": sources, "made": made, "drawn": drawn}

    for _ in range(100):
        monkeypatch.setattr(replay_log, "_STEPS_PER_NODE", rng.choice([0, 0.2, 30]))
        own, wrapper = options(), options() if rng.random() < 0.4 else None
        env = toy(rng.choice(["Prize", "Forgetful"]), wrapper, length=rng.randint(1, 6), **own)
        said, is_same = resume(env, stop := rng.randint(1, 40), more=25)
        assert is_same or not said.exact, (env, stop)
        if {*own["sources"], *(wrapper or own)["sources"]}.issubset(restorable):
            assert said.exact, (env, stop, said.how)
        outcomes.append(is_same)
    assert 3 < outcomes.count(False) < 40


@pytest.mark.parametrize("workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_on_private_generators_and_spaces_is_the_same_run(capsys, workers):
    sources = "env.kwargs.sources=[random_state,spawn,action_space,shrunk_set]"
    env = "env.id=tests.hidden:Prize-v0", sources, "env.num_envs=2", f"env.sync_env={not workers}"
    command = [*COUNTING, *env, "algo.replay_ratio=0.1", "eval.episodes=2"]
    straight = framework.train([*command, "algo.total_steps=200"])
    run = framework.train([*command, "algo.total_steps=90"])
    for total in (100, 200):
        framework.train([f"checkpoint.resume_from={run}", f"algo.total_steps={total}"])
    assert "not exact" not in capsys.readouterr().err
    assert [key for key in differences(straight, run) if "metrics" not in key] == []
    assert metrics(straight)[-1]["eval/return"] == metrics(run)[-1]["eval/return"]


def test_a_run_names_the_attribute_and_keeps_its_episode(capsys):
    run = framework.train(
        [
            *COUNTING,
            "env.id=tests.hidden:Forgetful-v0",
            "algo.total_steps=45",
            "env.kwargs.sources=[cycle]",
        ]
    )
    framework.train([f"checkpoint.resume_from={run}", "algo.total_steps=60"])
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("not exact") == 1
    assert "Forgetful.sources['cycle']" in said
    assert not rows(run)["truncated"].any()


def test_attributes_of_the_class_and_globals_of_the_module_are_put_back():
    check_exact(toy("Shared"))
    noise = {"_target_": "tests.hidden.add_noise", "_partial_": True}
    noisy = {"_target_": "gymnasium.wrappers.TransformReward", "func": noise}
    check_exact(replace(config("env=cartpole"), wrappers=[noisy]))


@pytest.mark.parametrize("stop", [5, 47])
def test_clocks_and_handles_stay_the_new_processs_own(stop):
    with closing(Stream(toy("Busy"), 0, 100)) as old, closing(Stream(toy("Busy"), 0, 100)) as new:
        play(old, stop)
        env, state = new.env.unwrapped, stored(old.state_dict())
        own = env.workspace, env.server_port, env.me, env.journal
        said = new.load_state_dict(state)
        assert said.exact, said.how
        assert own == (env.workspace, env.server_port, env.me, env.journal)
        assert (env.data == np.arange(1_000_000)).all()
        assert bits(play(new, 50)) == bits(play(old, 50))
    assert len(json.dumps(state["now"]["attributes"])) < 50_000  # the data set is not in it


@pytest.mark.parametrize("stop", [5, 47])
@pytest.mark.parametrize("wrapper", [None, {"sources": ["python"]}])
def test_settings_stay_as_the_new_constructor_has_them(stop, wrapper):
    before = {"node": "a", "scale": 1, "rate": 0.1, "verbose": False, "hosts": ["a"]}
    after = {"node": "b", "scale": 10, "rate": 0.25, "verbose": True, "hosts": ["b", "c"]}
    old, new = (Stream(toy("Placed", wrapper, **settings), 0, 100) for settings in (before, after))
    play(old, stop)
    said, env = new.load_state_dict(stored(old.state_dict())), new.env.unwrapped
    assert said.exact, said.how
    assert {name: getattr(env, name) for name in after} == after
    assert env.options == after | {"steps": old.env.unwrapped.options["steps"]}


@pytest.mark.parametrize("stop", [5, 26, 47])
def test_what_a_constructor_draws_without_a_seed_is_put_back_or_named(stop):
    check_exact(toy(sources=["wind"]), stop)
    check_exact(toy("Unseeded", when="at once"), stop)
    said, _ = resume(toy("Forgetful", sources=["wind"], drawn="at the end"), stop)
    assert "wind_dir" in said.how


@pytest.mark.parametrize("stop", [5, 26])
def test_a_name_does_not_excuse_a_number(stop):
    said, _ = resume(toy("Unseeded", when="at reset"), stop)
    assert said.how.startswith("Unseeded.goal_id may differ")


@pytest.mark.parametrize("wrapper", [None, {"sources": ["python"]}])
def test_a_flag_is_not_put_back_without_its_file(wrapper):
    check_exact(toy("Lazy", wrapper), stop=26)
    said, is_same = resume(toy("Counted", wrapper), stop=26)
    assert is_same
    assert said.how.startswith("Counted.finished may differ")


class Marker:
    calls = 0

    def __new__(cls, *_):
        Marker.calls += 1


@pytest.mark.parametrize(
    "forged",
    [
        ["enum", f"{__name__}:Marker", 1],
        ["enum", "tests.hidden_sources:Phase", 99],
        ["tuple", "os:terminal_size", [1, 2]],
        Node("object", "gymnasium.spaces.box:gym.wrappers.TimeLimit", None, {}),
        Node("object", "gymnasium.spaces.box:gym.Env", None, {}),
        Node("list", "tests.hidden_sources:Result", {"items": []}, {}),
        Node("array", "torch:Tensor", {"dtype": "torch.onnx", "device": "cpu"}, {}),
    ],
)
def test_a_checkpoint_calls_no_class_and_imports_nothing(forged, monkeypatch):
    old, new = Stream(toy("Forgetful"), 0, 100), Stream(toy("Forgetful"), 0, 100)
    play(old, 5)
    record = (state := old.state_dict())["now"]["attributes"]
    node = Node(*json.loads(record["nodes"]["Forgetful"]))
    node.attributes["forged"] = ["@", "forged"] if isinstance(forged, Node) else forged
    record["nodes"]["Forgetful"], record["arrays"]["forged"] = json.dumps(node), ""
    if isinstance(forged, Node):
        record["nodes"]["forged"] = json.dumps(forged)
    modules = set(sys.modules)
    assert not new.load_state_dict(state).exact
    assert not hasattr(new.env.unwrapped, "forged")
    assert (Marker.calls, set(sys.modules)) == (0, modules)


def test_a_checkpoint_writes_to_no_object_that_is_left_unread():
    old, new = Stream(toy("Busy"), 0, 100), Stream(toy("Busy"), 0, 100)
    with closing(old), closing(new):
        play(old, 5)
        state = stored(old.state_dict())
        for record in (state["made"], state["now"]["attributes"]):
            content = {"kind": "seeds", "state": {"name": "forged"}}
            node = Node("generator", "logging:Logger", content, {"forged": 1})
            record["nodes"]["Busy.log"] = json.dumps(node)
        new.load_state_dict(state)
    assert new.env.unwrapped.log.name == "busy"
    assert not hasattr(new.env.unwrapped.log, "forged")


@pytest.mark.usefixtures("short_replays")
def test_attributes_that_mislead_a_simulator_are_not_used_for_the_replay():
    check_exact(toy("Loader"))


@pytest.mark.usefixtures("short_replays")
def test_a_cache_of_levels_is_not_written_to():
    check_exact(toy(sources=["cached_level"]), stop=68)
    assert [hidden_sources.level(i)["walls"] for i in range(3)] == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.usefixtures("short_replays")
def test_a_checkpoint_makes_no_object_of_a_foreign_class():
    def forge(state):
        nodes = state["now"]["attributes"]["nodes"]
        path = "Forgetful.sources['objects'][2]"
        nodes[path] = nodes[path].replace(
            "tests.hidden_sources:Result", "tempfile:TemporaryDirectory"
        )

    said, _ = resume(toy("Forgetful", sources=["objects"]), edit=forge)
    assert "Forgetful.sources['objects']" in said.how


@pytest.mark.usefixtures("short_replays")
@pytest.mark.parametrize("stop", [5, 47])
def test_a_checkpoint_without_attributes_is_replayed_as_it_was(stop):
    def as_released(state):
        del state["made"], state["earlier_steps"], state["now"]["attributes"]
        (state["start"] or {}).pop("attributes", None)

    check_exact(config("env.id=tests.toys:GlobalNoise-v0"), stop, edit=as_released)


def test_short_episodes_share_the_cost_of_reading_attributes(monkeypatch):
    reads, read = [], object_graph.ObjectGraph.__init__
    monkeypatch.setattr(
        object_graph.ObjectGraph, "__init__", lambda *a: reads.append(1) or read(*a)
    )
    monkeypatch.setattr(stream.time, "perf_counter", float)
    for env, expected in ((config("env=cartpole"), 0), (toy(length=2), 4)):
        with closing(Stream(env, 0, 100)) as steps:
            play(steps, 300)
        assert len(reads) == expected


def test_an_endless_or_huge_graph_is_read_up_to_a_limit():
    env = hidden.Prize()
    env.log, env.cells, env.chain = (
        [0.0] * 10**6,
        [[{} for _ in range(200)] for _ in range(200)],
        [],
    )
    for _ in range(5000):
        env.chain = [env.chain, env]
    nodes = object_graph.ObjectGraph([env]).nodes
    assert nodes["Prize.log"].kind == "sealed"
    assert sum(node.kind != "unread" for node in nodes.values()) < object_graph.MAX_VALUES / 10


@pytest.mark.parametrize("source", ["ordered", "shrunk_set", "philox", "python", "torch", "seeds"])
def test_a_state_dict_keeps_types_and_behaviour(source):
    make, draw = hidden_sources.SOURCES[source]
    draw(value := make())
    loaded = stored(value)
    assert type(loaded) is type(value)
    assert [draw(loaded) for _ in range(9)] == [draw(value) for _ in range(9)]
    check_exact(toy("Thorough", sources=[source]))


def test_other_values_come_back_as_they_were_or_are_refused_by_key():
    values = [bytearray(b"a"), frozenset({1}), OrderedDict({(1, 2): 3, np.int8(1): 4})]
    assert repr(stored(values)) == repr(values)
    assert repr(plain.decode(plain.map_tensors(plain.encode(values), torch.clone))) == repr(values)
    (generator := np.random.default_rng(0)).spawn(2)
    assert stored(generator).spawn(1)[0].random() == generator.spawn(1)[0].random()
    for value in (hidden_sources.Table(), np.ma.masked_array([1], [True])):
        with pytest.raises(CheckpointError, match=rf"'state\.a', a {type(value).__name__}"):
            plain.encode({"a": value})


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_minatar_resumes_exactly(game, monkeypatch):
    import minatar.gym

    if "MinAtar/Breakout-v1" not in gymnasium.registry:
        minatar.gym.register_envs()
    env = config(f"env.id=MinAtar/{game}-v1 env.max_episode_steps=60")
    for stop, steps_per_node in ((1, 30), (9, 30), (150, 0), (187, 0), (333, 30)):
        monkeypatch.setattr(replay_log, "_STEPS_PER_NODE", steps_per_node)
        check_exact(env, stop, more=150)


@pytest.mark.slow
@pytest.mark.usefixtures("short_replays")
@pytest.mark.parametrize("suite", [*(name for name in SUITES if name != "atari100k"), "walker"])
def test_a_suite_beneath_a_users_wrapper_stays_quiet(suite):
    env = config(SUITES.get(suite, "env.id=BipedalWalker-v3 env.max_episode_steps=10"))
    wrapper = {"_target_": "tests.hidden.Bonus", "sources": ["random_state"]}
    check_exact(replace(env, wrappers=[*env.wrappers, wrapper]), stop=27, more=14)


def test_a_record_does_not_depend_on_which_addresses_are_used_again(monkeypatch):
    monkeypatch.setattr(attributes, "id", lambda value: 0, raising=False)
    record = attributes.AttributeRecorder([Counting()], []).record()
    assert "Counting" in record["kept"]
    assert "Counting::started" in record["nodes"].keys() - record["kept"]
