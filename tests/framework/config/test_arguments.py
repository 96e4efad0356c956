"""How the values in a config reach the class that it names."""

from collections.abc import Iterable, Sequence

import pytest

import framework
from framework import ConfigError
from framework.cli import main
from framework.config.targets import instantiate
from tests.runs import COUNTING

RESHAPE = "_target_:gymnasium.wrappers.ReshapeObservation"


def annotated(
    pair: "tuple[int, int] | None" = None,
    pairs: list[tuple[int, ...]] | None = None,
    named: dict[str, tuple] | None = None,
    either: tuple | Sequence = (),
    unknown: "tuple[Unknown, ...]" = (),  # noqa: F821
    any_kind: tuple | Iterable[int] = (),
    unknown_or_list: "tuple[Unknown] | list[Unknown]" = (),  # noqa: F821
    by_default=(1, 1),
    plain=None,
):
    return locals()


def positional(count: int, shape: tuple = (), *more, flag: bool = False):
    return count, shape, more, flag


def fixed(first, second):
    return first, second


def call(name, *args, **values):
    return instantiate({"_target_": f"{__name__}.{name}", **values}, "key", *args)


@pytest.mark.parametrize(
    "argument", ["shape:[3,1]", "_args_:[[3,1]]", "shape:{_target_:builtins.tuple,_args_:[[3,1]]}"]
)
def test_a_wrapper_that_needs_a_tuple(argument):
    wrappers = f"env.wrappers=[{{{RESHAPE},{argument}}}]"
    run = framework.train([*COUNTING, "env.id=Pendulum-v1", wrappers, "dry_run=True"])
    assert framework.load_policy(run).observation_space.shape == (3, 1)
    assert main(["eval", str(run), "episodes=1", "eval.max_episode_steps=2"]) == 0


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("pair", [1, 2], (1, 2)),
        ("pairs", [[1, 2], [3]], [(1, 2), (3,)]),
        ("named", {"a": [1]}, {"a": (1,)}),
        ("either", [1], [1]),
        ("unknown", [1], (1,)),
        ("any_kind", [1], [1]),
        ("unknown_or_list", [1], [1]),
        ("by_default", [2, 2], [2, 2]),
        ("plain", [2, 2], [2, 2]),
    ],
)
def test_a_list_becomes_a_tuple_only_where_one_is_asked_for(name, given, taken):
    assert call("annotated", **{name: given})[name] == taken


def test_positional_arguments():
    found = call("positional", _args_=[1e3, [1], [2], 3, 4], flag=True)
    assert repr(found) == "(1000, (1,), ([2], 3, 4), True)"
    assert call("fixed", "env", _args_=[2]) == ("env", 2)
    assert call("fixed", _args_=[1], _partial_=True)(2) == (1, 2)
    for values, message in [
        ({"_args_": [2, 3]}, "'key._args_' has 2 values, and the most is 1"),
        ({"_args_": 2}, "'key._args_' must be a list"),
        ({"_args_": [2], "second": 3}, "'key.second' is given twice"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call("fixed", "env", **values)
