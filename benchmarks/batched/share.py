"""Where PPO's CPU time goes on 1,024 batched CartPoles, after the first rollouts."""

import time
from argparse import Namespace
from contextlib import ExitStack
from functools import wraps
from unittest.mock import patch

from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from benchmarks.speed.batched import RUN, STEPS
from benchmarks.speed.rows import outcome
from framework.algos.ppo import PPO

from .runs import Table, metrics_of

# The run's own `time/env` and `time/act` include our conversions, which belong to the rest.
TIMED = {"Simulator": (CartPoleVectorEnv, "step"), "act": (PPO, "act"), "update": (PPO, "update")}
WARM_UP, ROLLOUTS = 3, 40

Spans = list[tuple[float, float]]


def _timed(method, spans: Spans):
    @wraps(method)
    def call(*arguments):
        start = time.process_time()
        result = method(*arguments)
        spans.append((start, time.process_time()))
        return result

    return call


def table(options: Namespace) -> Table:
    spans: dict[str, Spans] = {name: [] for name in TIMED}
    with ExitStack() as stack:
        for name, (cls, method) in TIMED.items():
            stack.enter_context(
                patch.object(cls, method, _timed(getattr(cls, method), spans[name]))
            )
        metrics_of(f"{RUN} algo.total_steps={ROLLOUTS * STEPS}")
    ends = [end for _, end in spans["update"][WARM_UP:]]
    total, count = ends[-1] - ends[0], len(ends) - 1
    seconds = {
        name: sum(end - start for start, end in each if ends[0] <= start < ends[-1])
        for name, each in spans.items()
    }
    rest = total - sum(seconds.values())
    yield ["Part", "In a rollout", "Share", "Target"]
    for name, part in (seconds | {"The rest": rest}).items():
        target = "" if name in TIMED else f"under 10%: {outcome(rest < total / 10)}"
        yield [name, f"{1e3 * part / count:.1f} ms", f"{part / total:.1%}", target]
