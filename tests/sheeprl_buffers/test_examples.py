"""The Python in the library's pages runs as it is printed."""

import re

import gymnasium as gym
import numpy as np

from tests.sheeprl_buffers.builders import ROOT


def run(page, changes=()):
    names = {"__name__": "example"}
    text = (ROOT / page).read_text()
    for printed, changed in changes:
        assert printed in text
        text = text.replace(printed, changed)
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, names)
    return names


def test_the_manuals_examples_give_what_it_says():
    names = run("docs/buffers.md")
    assert names["same"].n_stored == 40 and not names["same"].is_memmap
    held_out = set(names["held_out"]["goal"].tolist())
    assert len(held_out) == 2 and held_out.isdisjoint(names["batch"]["goal"].tolist())


def test_the_examples_for_other_libraries_store_their_steps():
    stored = run("howto/move-from-other-buffers.md")["buffer"].get_all_rows()
    assert stored["act"].tolist() == [1, 0, 1] and stored["rew"].tolist() == [[0.5], [0], [1]]


class Cues(gym.Env):
    """Two steps, each of which pays 1 for the action that its observation names."""

    def reset(self, *, seed=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.time = float(action == self.cue), self.time + 1
        return self.show(), reward, self.time == 2, False, {}

    def show(self):
        self.cue = self.np_random.integers(2)
        return np.float32([self.cue, 1 - self.cue, self.time, 0])


def test_the_dqn_learns_a_short_task(monkeypatch):
    monkeypatch.setattr(gym, "make", lambda name: Cues())
    returns = run("howto/library-alone.md", [("8_000", "250"), ("2_000", "100")])["returns"]
    assert returns[-40:].mean() > 1.6  # chance gets 1, and the best that still explores 1.95
