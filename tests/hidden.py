"""Environments whose last step pays a prize that comes from state which no row has shown yet."""

import ctypes
import datetime
import logging
import os
import queue
import tempfile
import threading
import time
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.hidden_sources import SOURCES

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
        self.sim_secs, self.stats = 0.0, {"step_time": 0.0}
        self.beats, self.closed, self.mail = 0, threading.Event(), queue.Queue()
        self.thread = threading.Thread(target=self.beat)
        self.thread.start()

    def beat(self):
        while not self.closed.wait(0.001):
            self.beats += 1
            self.mail.put("alive")

    def reset(self, seed=None, options=None):
        self.began, self.elapsed, self.scribble = time.perf_counter(), 0.0, os.urandom(8)
        self.started_at, self.limit = datetime.datetime.now(), time.monotonic() + 3600
        self.episode_name = uuid.uuid4().hex
        self.marks = {id(mark): 1 for mark in [self.lock]}
        return super().reset(seed=seed)

    def step(self, action):
        self.elapsed, self.window = time.perf_counter() - self.began, self.data[self.t :][:4]
        self.last_info = {"step": self.t, "seconds": self.elapsed}
        self.sim_secs += self.elapsed
        self.stats["step_time"] += self.elapsed
        self.journal.write("step\n")
        return super().step(action)

    def close(self):
        self.journal.close()
        self.closed.set()
        self.thread.join()


class Loader(Prize):
    """Tells a simulator that cannot be read to load a level, unless it has loaded it already."""

    def __init__(self):
        super().__init__()
        self.simulator, self.loaded = ctypes.c_int(), None

    def reset(self, seed=None, options=None):
        if self.loaded != (wanted := 1 if seed is None else 2):
            self.simulator.value = self.loaded = wanted
        return np.float32([self.simulator.value / 2]), super().reset(seed=seed)[1]


class Placed(Forgetful):
    """Its constructor is given what differs from one job to the next."""

    def __init__(self, **settings):
        super().__init__()
        vars(self).update(settings, options={"steps": 0, **settings})

    def step(self, action):
        self.options["steps"] += 1
        return super().step(action)


class Lazy(Forgetful):
    """Opens its log in its second episode."""

    def __init__(self):
        super().__init__()
        self.log, self.is_logging = None, False

    def reset(self, seed=None, options=None):
        if seed is None and not self.is_logging:
            self.log = Path(os.devnull).open("w")  # noqa: SIM115
            self.is_logging = True
        return super().reset(seed=seed)

    def step(self, action):
        if self.is_logging:
            self.log.write("step")
        return super().step(action)

    def close(self):
        if self.log:
            self.log.close()


class Counted(Lazy):
    """Opens its log at its first episode's end, which only a count remembers."""

    def __init__(self):
        super().__init__()
        self.finished = 0

    def reset(self, seed=None, options=None):
        return Prize.reset(self, seed)

    def step(self, action):
        if self.t == self.length - 1:
            if self.finished == 0:
                self.log = Path(os.devnull).open("w")  # noqa: SIM115
            self.finished += 1
            self.log.write("end")
        return super().step(action)


class Unseeded(Prize):
    def __init__(self, when):
        super().__init__()
        self.when = when
        self.draw("at once")

    def draw(self, moment):
        if moment == self.when:
            self.goal_id = int(np.random.default_rng().integers(10**6))
        return getattr(self, "goal_id", 0)


for cls in (Prize, Forgetful, Thorough, Shared, Busy, Loader, Placed, Lazy, Counted, Unseeded):
    gym.register(f"{cls.__name__}-v0", cls)
