"""Kinds of state that an environment may keep, and how to draw a number from each."""

import array
import ctypes
import datetime
import enum
import functools
import itertools
import queue
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

Pair = namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "EARLY MIDDLE LATE")
Doors = enum.Flag("Doors", "LEFT RIGHT BACK")


@dataclass(slots=True)
class Result:
    score: float


class Table(dict):
    pass


class Book:
    def __init__(self):
        self.file = Path(__file__).open()  # noqa: SIM115

    def __del__(self):
        self.file.close()


@functools.cache
def level(number):
    return {"walls": [number, number + 1]}


def counter():
    count = 0

    def following():
        nonlocal count
        count += 1
        return count

    return following


def squares():
    for i in itertools.count():
        yield i * i


def shrunk():
    items = set(range(200))
    for item in set(range(200)) - {3, 40, 77, 130, 199}:
        items.discard(item)
    return items


def bump(box, change):
    box.value = change(box.value)
    return box.value


def rotate(table):
    table.move_to_end(key := next(iter(table)))
    return key


def rotate_dict(table):
    key = next(iter(table))
    table[key] = table.pop(key)
    return key


def grow(items, item):
    items.append(item)
    return len(items)


def tally(table):
    table[len(table) % 3] += 1
    return sum(key * count for key, count in table.items())


def next_row(box):
    box.row += 1
    box.row = box.grid[int(box.grid.sum()) // 2 % 3]
    return box.grid[:, 0] @ [1, 10, 100]


def next_level(box):
    box.level = level(box.level["walls"][1] % 3)
    return box.level["walls"][0]


def box(value):
    return SimpleNamespace(value=value)


def grid():
    cells = np.zeros((3, 2))
    return SimpleNamespace(grid=cells, row=cells[0])


def first_up(items):
    items[0] += 1
    return items[0]


def waiting():
    line = queue.Queue()
    for i in range(200):
        line.put(i)
    return line


def descend(box):
    with torch.enable_grad():
        (box.value**2).sum().backward()
    box.value = (box.value - 0.01 * box.value.grad).detach().requires_grad_()
    return box.value.item()


def next_record(box):
    box.value = box.value.copy()
    return first_up(box.value.x)


def next_slice(box):
    box.row += 1
    box.cells = box.cells + 1
    box.row = box.cells[:2]
    return box.cells.sum()


def windy():
    generator = np.random.RandomState()
    return SimpleNamespace(
        generator=generator, wind_dir=generator.rand(), goal_id=generator.randint(10**6)
    )


def from_c(number):
    number.value += 1
    return number.value


#: How to make each source, and how to draw a number from it.
RESTORABLE = {
    "random_state": (lambda: np.random.RandomState(1), lambda s: s.normal()),
    "unseeded": (np.random.default_rng, lambda s: s.random()),
    "philox": (lambda: np.random.Generator(np.random.Philox(1)), lambda s: s.random()),
    "modern_random_state": (lambda: np.random.RandomState(np.random.SFC64(1)), lambda s: s.rand()),
    "seeds": (lambda: np.random.SeedSequence(1), lambda s: s.spawn(1)[0].generate_state(1)[0] % 97),
    "python": (lambda: random.Random(1), lambda s: s.gauss()),
    "torch": (lambda: torch.Generator().manual_seed(1), lambda s: torch.rand((), generator=s)),
    "method": (lambda: np.random.RandomState(1).rand, lambda s: s()),
    "partial": (lambda: functools.partial(random.Random(1).uniform, 0, 5), lambda s: s()),
    "space": (
        lambda: gym.spaces.Dict(a=gym.spaces.Discrete(99), seed=1),
        lambda s: s.sample()["a"],
    ),
    "closure": (counter, lambda s: s()),
    "number": (lambda: box(7), lambda s: bump(s, lambda x: x * 31 % 101)),
    "scalar": (lambda: box(np.float32(1)), lambda s: bump(s, lambda x: x * np.float32(1.01))),
    "text": (lambda: box("a"), lambda s: len(bump(s, lambda x: x + "é"))),
    "date": (
        lambda: box(datetime.date(2020, 1, 1)),
        lambda s: bump(s, lambda x: x + datetime.timedelta(1)).day,
    ),
    "enum": (lambda: box(Phase(1)), lambda s: bump(s, lambda x: Phase(x.value % 3 + 1)).value),
    "tuple": (lambda: box(Pair(0, 1)), lambda s: bump(s, lambda x: Pair(x[1], sum(x) % 89)).left),
    "array": (lambda: np.zeros(3), lambda s: np.add(s, 1, out=s)[0]),
    "large_array": (lambda: np.zeros(20_000), lambda s: np.add(s, 1, out=s)[0]),
    "growing_array": (lambda: box(np.zeros(0)), lambda s: bump(s, lambda x: np.append(x, 1)).sum()),
    "frozenset": (lambda: box(frozenset()), lambda s: len(bump(s, lambda x: x | {len(x)}))),
    "view": (grid, next_row),
    "tensor": (lambda: torch.zeros(2), lambda s: s.add_(1)[0]),
    "objects": (list, lambda s: grow(s, Result(len(s))) + s[len(s) // 2].score),
    "deque": (lambda: deque([1], 4), lambda s: grow(s, sum(s) % 53) + s[0]),
    "ordered": (lambda: OrderedDict.fromkeys(range(7)), rotate),
    "subclass": (lambda: Table.fromkeys(range(7)), rotate_dict),
    "counter": (Counter, tally),
    "defaultdict": (lambda: defaultdict(lambda: 5), tally),
    "set": (set, lambda s: s.add((len(s), "seen")) or len(s)),
    "shrunk_set": (shrunk, lambda s: np.arange(5) @ list(s)),
    "cached_level": (lambda: SimpleNamespace(level=level(0)), next_level),
    "count": (itertools.count, next),
    "visits": (lambda: dict.fromkeys(range(600), 0), first_up),  # long, under the tests' limit
    "typed_array": (lambda: array.array("d", [0]), first_up),
    "queue": (waiting, lambda s: s.get()),
    "file": (Book, lambda s: len(s.file.readline())),
    "gradient": (lambda: box(torch.ones(1, requires_grad=True)), descend),
    "records": (lambda: box(np.rec.array([(1.0,)], [("x", "f8")])), next_record),
    "masked": (lambda: np.ma.masked_array([1, 2], [0, 1]), lambda s: first_up(s) + s.sum()),
    "tensor_view": (lambda: SimpleNamespace(cells=torch.zeros(3), row=torch.zeros(2)), next_slice),
    "flag": (lambda: box(Doors(0)), lambda s: bump(s, lambda x: Doors((x.value + 1) % 8)).value),
}
#: These cannot be put back.
SEALED = {
    "iterator": (lambda: iter(range(10**6)), next),
    "too_long": (lambda: [0] * 3000, first_up),
    "cycle": (lambda: itertools.cycle(range(101)), next),
    "generator": (squares, next),
    "system": (random.SystemRandom, lambda s: s.random()),
}
#: Nor can this be read, so only a number that was drawn from it gives it away.
UNREADABLE = {"c": (ctypes.c_int, from_c)}
#: Put back, unless its layer has a `state_dict`.
DRAWN = {"wind": (windy, lambda s: s.wind_dir + s.goal_id)}
SOURCES = RESTORABLE | SEALED | UNREADABLE | DRAWN
