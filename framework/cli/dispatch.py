"""`python -m framework`."""

import gc
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path

import yaml

from framework.cli.spelling import check_spelling
from framework.config.command import COMMANDS, Command, take_config_dir, take_options
from framework.config.files import GROUPS, ConfigFiles
from framework.config.grid import Grid
from framework.config.options import EXPORT_TARGETS, ExportOptions, InspectOptions, PlotOptions
from framework.errors import ConfigError, FrameworkError

_HELP = """\
Train reinforcement-learning agents in runs that can be killed and resumed.

Train     python -m framework exp=dreamer_v3 buffer.memmap=True
          python -m framework exp=sac buffer=episode seed=1 algo.total_steps=50_000
          python -m framework exp=ppo env.id=my_module:MyEnv-v0
Resume    python -m framework checkpoint.resume_from=PATH algo.total_steps=200_000
          python -m framework exp=sac run_dir=runs/a checkpoint.resume_from=auto
Sweep     python -m framework -m exp=ppo seed=0,1,2 algo.lr=1e-3,3e-4 run_dir=runs/lr
          with hydra/launcher=joblib, submitit_local or submitit_slurm, and hydra.launcher.KEY=VALUE
Evaluate  python -m framework eval PATH episodes=20 seed=0
          with json=True, video=FILE.gif, deterministic=True or any env.KEY=VALUE
Plot      python -m framework plot PATH... metric=eval/return x=time to=curves.png
Inspect   python -m framework inspect PATH verify=True json=True
Export    python -m framework export PATH to=policy.onnx
          the policy to .onnx or .pt2, or the buffer to .h5, .npz or minari:NAME-v0
Offline   python -m framework exp=sac buffer.load_from=PATH offline=True

PATH is a run folder or one of its checkpoints; to plot, also a folder of runs.

--config-dir DIR  also look in DIR/exp, DIR/algo, DIR/env and DIR/buffer for your own files
-m, --multirun    run one job for each combination of the values that are listed
--cfg             print the config, with every key that you can override, and exit
--version         print the version
--help            print this

Choices for each group:"""


def main(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(list(arguments))
    except FrameworkError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("Interrupted. The last complete checkpoint is whole.", file=sys.stderr)
        return 128 + signal.SIGINT


def _dispatch(arguments: list[str]) -> int:
    """Importing torch takes seconds, which help and typos need not wait for."""
    flags = {"--help", "-h", "--cfg", "--multirun", "-m"}.intersection(arguments)
    words = [word for word in arguments if word not in flags]
    if flags & {"--help", "-h"} or not arguments:
        print(_help(words))
        return 0
    if words == ["--version"]:
        print(version("sheeprl-buffers"))
        return 0
    if words and (name := words[0]) in COMMANDS:
        if flags:
            raise ConfigError(f"{name} does not take {min(flags)}.")
        if len(words) == 1:
            raise ConfigError(f"Name a run or a checkpoint: python -m framework {name} PATH")
        from framework.system.display import showing_messages

        # What an environment prints must not get into the JSON.
        with showing_messages(), redirect_stdout(sys.stderr):
            text, status = _COMMANDS[name](words[1:])
        print(text)
        return status

    grid = Grid(words) if flags & {"--multirun", "-m"} else None
    jobs = [grid.arguments(point) for point in grid.points] if grid else [words]
    for job in jobs:
        check_spelling(Command(job))
    if "--cfg" in flags:
        from framework.training.start import check_config

        configs = [check_config(Command(job).config()).to_dict() for job in jobs]
        print(yaml.safe_dump_all(configs, sort_keys=False))
    elif grid:
        from framework.cli.sweep import sweep

        return sweep(grid)
    else:
        gc.disable()  # spares a second of searching torch's modules, on loading and on exit
        from framework.training.train import train

        gc.freeze()
        gc.enable()
        train(words)
    return 0


def _evaluate(words: list[str]) -> tuple[str, int]:
    path, *overrides = words
    command = Command(overrides)
    command.take_eval_options()
    check_spelling(command, path)
    from framework.training.evaluation import evaluate_checkpoint

    return evaluate_checkpoint(path, overrides), 0


def _plot(words: list[str]) -> tuple[str, int]:
    options, paths, _ = take_options(PlotOptions, words)
    from framework.report.plot import plot

    with _reading():
        return str(plot(paths or [_only(paths)], options)), 0


def _inspect(words: list[str]) -> tuple[str, int]:
    options, paths, _ = take_options(InspectOptions, words)
    from framework.cli.inspect import inspect

    with _reading():
        text, is_whole = inspect(_only(paths), options)
    return text, 0 if is_whole else 1


def _export(words: list[str]) -> tuple[str, int]:
    if not any(word.lstrip("-").partition("=")[0] == "to" for word in words):
        raise ConfigError(f"Say where to, as in to=policy.onnx: {EXPORT_TARGETS}.")
    options, paths, targets = take_options(ExportOptions, words)
    from framework.cli.export import export

    return export(_only(paths), options, targets), 0


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FrameworkError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _only(paths: list[Path]) -> Path:
    if len(paths) != 1:
        raise ConfigError(f"One PATH is needed, and there are {len(paths)}. See --help.")
    return paths[0]


_COMMANDS = dict(zip(COMMANDS, (_evaluate, _plot, _inspect, _export), strict=True))


def _help(words: list[str]) -> str:
    files = ConfigFiles(take_config_dir(words)[0])
    return "\n".join([_HELP, *(f"  {name}: {', '.join(files.options(name))}" for name in GROUPS)])
