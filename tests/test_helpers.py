"""The tests' own tools."""

import json
import multiprocessing
import os
import signal
from itertools import combinations, product

import pytest

import framework
from tests import runs
from tests.pairwise import pairwise

REPORT = """
import json, os, signal, sys
facts = [os.getppid(), os.getsid(0) == os.getpid(), os.getcwd(), os.environ["MARK"], sys.argv]
handlers = [str(signal.getsignal(number)) for number in signal.Signals]
print(json.dumps([*facts, sys.path, handlers, list(signal.pthread_sigmask(signal.SIG_BLOCK, []))]))
print("torch" in sys.modules, file=sys.stderr)
sys.exit(3)
"""


def test_pairwise_has_every_allowed_pair_in_few_cases():
    def pairs(cases):
        return {pair for case in cases for pair in combinations(enumerate(case), 2)}

    def allowed(letter, number, flag, sign):
        return (letter, number) != ("a", 1)

    options = "abc", (1, 2, 3), (True, False), "+-*"
    everything = [case for case in product(*options) if allowed(*case)]
    cases = pairwise(*options, allowed=allowed)
    assert pairs(cases) == pairs(everything)
    assert set(cases) <= set(everything)
    assert len(cases) <= len(everything) / 4


def test_a_run_is_trained_once_and_each_copy_is_the_tests_own(trained, monkeypatch):
    first = trained(*runs.COUNTING)
    original = runs.files(first)
    (first / "metrics.jsonl").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(framework, "train", None)
        second = trained(*runs.COUNTING, to="second")
    assert runs.files(second) == original
    resumed = framework.train([f"checkpoint.resume_from={second}", "algo.total_steps=50"])
    assert (resumed, runs.steps(second)[-1]) == (second, 50)


def test_a_warm_start_is_like_a_real_one(request, monkeypatch):
    def report():
        process = runs.python("-c", REPORT, "word", start_new_session=True)
        out, err = process.communicate(timeout=120)
        return (json.loads(out), process.returncode), err

    monkeypatch.setenv("MARK", "set by the test")
    warm, has_torch = report()
    request.getfixturevalue("cold_start")
    assert report() == (warm, "False\n")
    assert (warm[0][0], warm[1], has_torch) == (os.getpid(), 3, "True\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_warm_spawn_is_a_child_that_signals_reach(number):
    child = multiprocessing.get_context("spawn").Process(target=signal.pause)
    child.start()
    os.kill(child.pid, number)
    child.join(timeout=120)
    assert child.exitcode == -number
