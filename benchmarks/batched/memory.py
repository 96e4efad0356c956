"""The peak memory of a rollout of batched CartPoles, its update and a checkpoint."""

import itertools
import multiprocessing
from argparse import Namespace

from benchmarks.speed.batched import RUN
from benchmarks.speed.worker import peak_memory

from .runs import Table, metrics_of

MEMBERS, LENGTHS = (1024, 10_240), (32, 128)
ONE_UPDATE = "dry_run=True algo.total_steps=10_000_000 checkpoint.every=0"


def _growth(members: int, length: int) -> int:
    """Bytes above the peak of a run with one member, which has loaded all the code."""
    peaks = []
    for size in (1, members):
        metrics_of(f"{RUN} env.num_envs={size} algo.rollout_steps={length} {ONE_UPDATE}")
        peaks.append(peak_memory())
    return peaks[1] - peaks[0]


def table(options: Namespace) -> Table:
    context = multiprocessing.get_context("forkserver")  # each case needs a peak of its own
    context.set_forkserver_preload(["framework.training.train", __name__])
    yield ["Members", "Rollout", "Above the start", "For each step"]
    with context.Pool(1, maxtasksperchild=1) as pool:
        for members, length in itertools.product(MEMBERS, LENGTHS):
            size = pool.apply(_growth, (members, length))
            each = size / (members * length)
            yield [f"{members:,}", f"{length}", f"{size / 1e6:.0f} MB", f"{each:.0f} bytes"]
