"""Runs a how-to's commands as they stand, where the manual's own test cuts training short."""

import re
import shlex
import sys
from pathlib import Path

from framework.cli import main
from tests.runs import ROOT


def run_in_full(name):
    page = (ROOT / "howto" / name).read_text()
    for text, module in re.findall(r"```python\n(# (\w+)\.py\n.*?)```", page, re.DOTALL):
        Path(f"{module}.py").write_text(text)
        sys.modules.pop(module, None)
    for line in re.findall(r"(?m)^python -m framework (.*)", page):
        assert main(shlex.split(line)) == 0, line
