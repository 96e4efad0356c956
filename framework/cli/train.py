"""The default command: trains a new run or resumes one. With `--cfg` it only prints the config."""

import gc

import yaml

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
    overrides = [word for word in arguments if word != "--cfg"]
    check_spelling(command := Command(overrides))
    if "--cfg" in arguments:
        print_configs([command])
        return 0
    gc.disable()  # spares a second of searching torch's modules, on loading and on exit
    from framework.training.train import train

    gc.freeze()
    gc.enable()
    train(overrides)
    return 0


def print_configs(commands: list[Command]) -> None:
    """Prints each command's checked config as a YAML document."""
    from framework.training.start import check_config

    configs = [check_config(command.config()).to_dict() for command in commands]
    print(yaml.safe_dump_all(configs, sort_keys=False))
