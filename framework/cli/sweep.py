"""The `-m` command: trains one run for each combination of the values that are listed."""

from framework.cli.spelling import check_spelling
from framework.cli.train import print_configs
from framework.config.command import Command
from framework.config.grid import Grid

HELP = """\
Sweep     python -m framework -m exp=ppo seed=0,1,2 algo.lr=1e-3,3e-4 run_dir=runs/lr
          with hydra/launcher=joblib, submitit_local or submitit_slurm, and hydra.launcher.KEY=VALUE
""".rstrip()


def run(arguments: list[str]) -> int:
    grid = Grid([word for word in arguments if word != "--cfg"])
    commands = [Command(grid.arguments(point)) for point in grid.points]
    for command in commands:
        check_spelling(command)
    if "--cfg" in arguments:
        print_configs(commands)
        return 0
    from framework.cli.sweep_jobs import run_jobs

    return run_jobs(grid)
