"""Has a sweep start its launcher and its jobs warm, as `tests.warm_start` does for a run.

It reaches the jobs of the basic launcher only, as the others start processes of their own.
"""

import os
import socket
import subprocess
import sys
import types

from framework.cli import sweep_launcher
from tests import warm_start

ENABLE = f"import {__name__} as warm; warm.enable()\n"


def enable(patch=setattr):
    if warm_start.server is None and sys.platform == "linux":
        fork_server()
    patch(
        sweep_launcher, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    )


def popen(command, **options):
    python, flag, code, *arguments = command
    prefix = ENABLE if "host_launcher" in code else ""
    return warm_start.Popen([python, flag, prefix + code, *arguments], **options)


def fork_server():
    """`warm_start` serves a test's children and theirs. A sweep's jobs are one level deeper."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        sys.exit(warm_start.main(theirs.detach()))
    theirs.close()
    ours.recv(32)  # it is ready
    warm_start.enable(ours)
