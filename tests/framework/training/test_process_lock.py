"""Several runs in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import framework
from framework.collect.collector import Collector
from framework.training import process_lock
from tests.runs import TINY, differences

RUN = [*TINY["sac"], "algo.total_steps=60"]


def at_step(monkeypatch, step, action):
    advance, actions = Collector.advance, [action]

    def act_and_advance(collector):
        if collector.step >= step and actions:
            actions.pop()()
        return advance(collector)

    monkeypatch.setattr(Collector, "advance", act_and_advance)


@pytest.mark.slow
def test_runs_in_two_threads_are_the_runs_that_they_are_alone(monkeypatch):
    alone = [framework.train([*RUN, f"seed={seed}"]) for seed in (0, 1)]
    has_come, second = threading.Event(), []
    monkeypatch.setattr(process_lock.log, "warning", lambda message: has_come.set())

    def start_the_second():
        second.append(pool.submit(framework.train, [*RUN, "seed=1"]))
        second[0].add_done_callback(lambda _: has_come.set())
        has_come.wait()

    with ThreadPoolExecutor(2) as pool:
        at_step(monkeypatch, 30, start_the_second)
        runs = pool.submit(framework.train, RUN).result(), second[0].result()
    assert list(map(differences, alone, runs)) == [[], []]


def test_a_run_inside_a_run_changes_nothing_and_a_failed_one_gives_up_its_turn(monkeypatch):
    with pytest.raises(framework.ConfigError):
        framework.train(["exp=none"])
    alone = framework.train(RUN)
    at_step(monkeypatch, 30, lambda: framework.train([*RUN, "seed=1"]))
    assert differences(alone, framework.train(RUN)) == []
