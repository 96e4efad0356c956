"""DreamerV3 at size 12m on Boxing, for as many steps as fit in the time limit."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.measures import Lines
from framework.config.schema import EnvConfig
from framework.envs.make import make_env
from tests import runs

from .job import Job, JobError
from .options import BOXING, TINY_BOXING, TUNED, Options, config_of
from .table import join_notes, print_header, print_row

TITLE = "Learning"
TIME_TO_STOP = 60  # seconds, for the last checkpoint
STRETCH, TINY_STRETCH = 5000, 50  # steps; a game of Boxing has about 1,800
TINY = f"{TINY_BOXING} env.max_episode_steps=200 logger.every=25"
RANDOM_EPISODES = 10


def random_returns(config: EnvConfig) -> Iterator[float]:
    with closing(make_env(config)) as env:
        env.action_space.seed(0)
        for seed in range(RANDOM_EPISODES):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
            yield env.get_wrapper_attr("episode_score")


def stretches(job: Job, run: Path, length: int, deadline: float) -> Iterator[Lines]:
    """The lines of each stretch of steps, as soon as the run has logged them."""
    end, has_ended = 0, False
    while not has_ended:
        time.sleep(1)
        has_ended = job.has_ended() or time.monotonic() > deadline
        with suppress(FileNotFoundError, json.JSONDecodeError):  # not yet, or not wholly, written
            lines = runs.metrics(run)
            while lines and lines[-1]["step"] >= end + (1 if has_ended else length):
                start, end = end, end + length
                if stretch := [line for line in lines if start < line["step"] <= end]:
                    yield stretch


def run(options: Options, folder: Path) -> None:
    overrides = f"{BOXING} algo=dreamer_v3_12m {TUNED} max_time={options.time_limit:g}"
    words = options.words(overrides, TINY)
    deadline = time.monotonic() + options.time_limit + TIME_TO_STOP
    length = TINY_STRETCH if options.is_rehearsal else STRETCH
    with Job(["framework", *words, f"run_dir={folder / 'run'}"], folder / "log") as job:
        chance = list(random_returns(config_of(words).env))
        print(f"`python -m framework {' '.join(words)}`\n")
        print(
            f"A random policy's return is {statistics.mean(chance):.1f}, with a standard deviation "
            f"of {statistics.stdev(chance):.1f} over {len(chance)} episodes.\n"
        )
        print_header("Up to step", "Updates", "Seconds", "Episodes", "Mean return")
        for lines in stretches(job, folder / "run", length, deadline):
            last, count = lines[-1], sum(line["episode/count"] for line in lines)
            total = sum(line["episode/count"] * line.get("episode/return", 0) for line in lines)
            mean = f"{total / count:.1f}" if count else ""
            print_row(last["step"], last["updates"], f"{last['time/total']:.0f}", count, mean)
        notes = job.warnings()
        try:
            job.finish(deadline)
        except JobError as error:
            notes.append(f"**Failed**, {error}")
        if notes:
            print(f"\n{join_notes(notes)}")
