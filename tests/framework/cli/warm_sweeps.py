"""Has a sweep start its launcher and its jobs warm, as `tests.warm_start` does for a run.

It reaches the jobs of the basic launcher only, as the others start processes of their own.
"""

import subprocess
import types

from framework.cli import sweep_launcher
from tests import warm_start

ENABLE = f"import {__name__} as warm; warm.enable()\n"


def enable(patch=setattr):
    def popen(command, **options):
        python, flag, code, *arguments = command
        return warm_start.Popen([python, flag, ENABLE + code, *arguments], **options)

    patch(
        sweep_launcher, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    )
