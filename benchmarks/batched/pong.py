"""Steps a second in 16 games of Pong, with random actions. Needs the atari and envpool extras."""

import io
import statistics
import time
from argparse import Namespace
from contextlib import closing, redirect_stderr

import numpy as np
import torch

import framework
from benchmarks.speed.rows import outcome
from framework.config.command import Command
from framework.envs.batched.make import make_simulator

from .runs import Table, metrics_of, steps_a_second

PRESETS = "atari_batched", "envpool_atari"
MEMBERS, STEPS, ROUNDS = 16, 6400, 7


class Idle(framework.Agent):
    """It never starts to learn, so the run acts at random and stores the rows."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.learns_from = framework.Transitions(
            batch_size=1, learning_starts=settings.total_steps + 2 * MEMBERS, random_start=True
        )

    def act(self, observation, state, explore):
        return torch.zeros(len(observation["is_first"]), 1), state, {}


def _own_rate(overrides: str) -> float:
    """Over the same steps as `steps_a_second`: the second half."""
    config = Command(overrides.split()).config().env
    with closing(make_simulator(config, 0, torch.device("cpu"), render=False)) as simulator:
        simulator.reset(seed=0)
        shape = 2, STEPS // MEMBERS // 2, MEMBERS
        for half in np.random.default_rng(0).integers(simulator.single_action_space.n, size=shape):
            start = time.perf_counter()
            for actions in half:
                simulator.step(actions)
        return half.size / (time.perf_counter() - start)


def table(options: Namespace) -> Table:
    yield ["Simulator", "Alone", "With rows stored", "Target"]
    for preset in PRESETS:
        run = (
            f"env={preset} env.num_envs={MEMBERS} +algo._target_={__name__}.Idle eval.episodes=0 "
            f"algo.total_steps={STEPS} logger.every={STEPS // 4} buffer.size={2 * STEPS}"
        )
        with redirect_stderr(io.StringIO()):  # each run warns that it has made no update
            rounds = [(_own_rate(run), steps_a_second(metrics_of(run))) for _ in range(ROUNDS)]
        own, ours = map(statistics.median, zip(*rounds, strict=True))
        target = f"80%: {ours / own:.0%}, {outcome(ours >= 0.8 * own)}"
        yield [f"`env={preset}`", f"{own:,.0f}", f"{ours:,.0f}", target]
