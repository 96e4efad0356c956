"""Environments whose last step pays a prize that comes from state which no row has shown yet."""

import ctypes
import datetime
import enum
import functools
import itertools
import logging
import os
import random
import tempfile
import threading
import time
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

Pair = namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "EARLY MIDDLE LATE")


@dataclass(slots=True)
class Result:
    score: float


class Table(dict):
    pass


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
}
#: These cannot be put back.
SEALED = {
    "iterator": (lambda: iter(range(10**6)), next),
    "count": (itertools.count, next),
    "cycle": (lambda: itertools.cycle(range(101)), next),
    "generator": (squares, next),
    "system": (random.SystemRandom, lambda s: s.random()),
}
#: Nor can this be read, so only a number that was drawn from it gives it away.
UNREADABLE = {"c": (ctypes.c_int, from_c)}
SOURCES = RESTORABLE | SEALED | UNREADABLE
OWN = {
    "spawn": lambda env: env.np_random.spawn(1)[0].random(),
    "action_space": lambda env: env.action_space.sample(),
    "observation_space": lambda env: env.observation_space.sample()[0],
}


class Prizes:
    """Makes its sources `made` "at once" or "at reset", and draws "at reset" or "at the end"."""

    def prepare(self, sources, made, drawn):
        self.names, self.drawn, self.sources, self.prize = list(sources), drawn, None, 0.0
        if made == "at once":
            self.make_sources()

    def make_sources(self):
        self.sources = {name: SOURCES[name][0]() for name in self.names if name in SOURCES}

    def draw(self, moment):
        if self.sources is None:
            self.make_sources()
        if moment == self.drawn:
            self.prize = sum(float(OWN[name](self)) for name in self.names if name in OWN)
            self.prize += sum(float(SOURCES[k][1](source)) for k, source in self.sources.items())
        return self.prize


class Prize(Prizes, gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(1000)

    def __init__(self, sources=(), made="at once", drawn="at reset", length=20):
        self.length = length
        self.prepare(sources, made, drawn)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.draw("at reset")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        ended = self.t == self.length
        reward = self.draw("at the end") if ended else 0.0
        return np.float32([self.t / self.length]), reward, ended, False, {}


class Forgetful(Prize):
    """Its `state_dict` leaves the sources out."""

    def state_dict(self):
        return {"t": self.t, "prize": self.prize}

    def load_state_dict(self, state):
        vars(self).update(state)


class Thorough(Forgetful):
    def state_dict(self):
        return super().state_dict() | {"sources": self.sources}


class Bonus(Prizes, gym.Wrapper):
    def __init__(self, env, sources=(), made="at once", drawn="at reset"):
        super().__init__(env)
        self.prepare(sources, made, drawn)

    def reset(self, **options):
        result = self.env.reset(**options)
        self.draw("at reset")
        return result

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward += self.draw("at the end") if terminated or truncated else 0
        return observation, reward, terminated, truncated, info


GLOBAL = np.random.default_rng(0)


def add_noise(reward):
    return reward + GLOBAL.random()


class Shared(Prize):
    episodes = 0

    def draw(self, moment):
        Shared.episodes += 1
        return Shared.episodes + GLOBAL.random()


class Busy(Prize):
    """Holds much that is another in each process, and that bears on no row."""

    not_saved = ("scribble",)

    def __init__(self):
        super().__init__(["random_state"])
        self.born, self.token, self.me = time.time(), uuid.uuid4().hex, id(self)
        self.lock, self.log = threading.Lock(), logging.getLogger("busy")
        self.workspace = tempfile.mkdtemp(dir=".")
        self.journal = Path(self.workspace, "journal").open("w")  # noqa: SIM115
        self.server_port = int.from_bytes(os.urandom(3))
        self.data = np.arange(1_000_000)

    def reset(self, seed=None, options=None):
        self.began, self.elapsed, self.scribble = time.perf_counter(), 0.0, os.urandom(8)
        self.marks = {id(mark): 1 for mark in [self.lock]}
        return super().reset(seed=seed)

    def step(self, action):
        self.elapsed, self.window = time.perf_counter() - self.began, self.data[self.t :][:4]
        self.last_info = {"step": self.t, "seconds": self.elapsed}
        self.journal.write("step\n")
        return super().step(action)

    def close(self):
        self.journal.close()


class Loader(Prize):
    """Tells a simulator that cannot be read to load a level, unless it has loaded it already."""

    def __init__(self):
        super().__init__()
        self.simulator, self.loaded = ctypes.c_int(), None

    def reset(self, seed=None, options=None):
        if self.loaded != (wanted := 1 if seed is None else 2):
            self.simulator.value = self.loaded = wanted
        return np.float32([self.simulator.value / 2]), super().reset(seed=seed)[1]


for cls in (Prize, Forgetful, Thorough, Shared, Busy, Loader):
    gym.register(f"{cls.__name__}-v0", cls)
