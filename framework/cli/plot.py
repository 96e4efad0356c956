"""The `plot` command: draws the learning curves of runs, and prints the name of the figure."""

from framework.cli.console import explaining_read_errors, messages_on_stderr
from framework.config.options import PlotOptions, read_options
from framework.errors import ConfigError

HELP = "Plot      python -m framework plot PATH... metric=eval/return x=time to=curves.png"


def run(arguments: list[str]) -> int:
    options, paths, _ = read_options(PlotOptions, arguments)
    if not paths:
        raise ConfigError("One PATH or more is needed. See --help.")
    with messages_on_stderr():
        from framework.report.plot import plot

        with explaining_read_errors():
            file = plot(paths, options)
    print(file)
    return 0
