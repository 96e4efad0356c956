"""The `-m` command: trains one run for each combination of the values that are listed."""

from typing import Any

from framework.cli.flags import read_flags
from framework.cli.printing import print_configs
from framework.cli.spelling import check_spelling
from framework.config.command import Command
from framework.config.grid import Grid

HELP = """\
Sweep     python -m framework -m exp=ppo seed=0,1,2 algo.lr=1e-3,3e-4 run_dir=runs/lr
          with hydra/launcher=joblib, submitit_local or submitit_slurm, and hydra.launcher.KEY=VALUE
""".rstrip()


def run(arguments: list[str]) -> int:
    flags = read_flags(arguments)
    grid = Grid(flags.others)
    cache: dict[str, Any] = {}
    commands = [Command(grid.arguments(point)).in_sweep(cache) for point in grid.points]
    if flags.only_prints:
        print_configs(commands, flags)
        return 0
    for command in commands:
        check_spelling(command)
    from framework.cli.sweep_jobs import run_jobs

    return run_jobs(grid)
