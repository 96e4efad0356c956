"""The default command: trains a new run or resumes one. With `--cfg` it only prints the config."""

import gc

from framework.cli.flags import read_flags
from framework.cli.printing import print_configs
from framework.cli.spelling import check_spelling
from framework.config.command import Command

HELP = """\
Train     python -m framework exp=dreamer_v3 buffer.memmap=True
          python -m framework exp=sac buffer=episode seed=1 algo.total_steps=50_000
          python -m framework exp=ppo env.id=my_module:MyEnv-v0
Resume    python -m framework checkpoint.resume_from=PATH algo.total_steps=200_000
          python -m framework exp=sac run_dir=runs/a checkpoint.resume_from=auto
Offline   python -m framework exp=sac buffer.load_from=PATH offline=True"""


def run(arguments: list[str]) -> int:
    flags = read_flags(arguments)
    command = Command(flags.others)
    if flags.only_prints:
        print_configs([command], flags)
        return 0
    check_spelling(command)
    gc.disable()  # spares a second of searching torch's modules, on loading and on exit
    from framework.training.train import train

    gc.freeze()
    gc.enable()
    train(flags.others)
    return 0
