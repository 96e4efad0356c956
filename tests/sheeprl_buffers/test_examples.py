"""The Python in the library's pages runs as it is printed."""

import re

import pytest

from tests.sheeprl_buffers.builders import ROOT


def run(page):
    names = {"__name__": "example"}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, names)
    return names


@pytest.mark.parametrize("page", ["docs/buffers.md", "howto/move-from-other-buffers.md"])
def test_the_examples_run(page):
    run(page)


@pytest.mark.slow
def test_the_dqn_learns():
    returns = run("howto/library-alone.md")["returns"]
    assert returns[-20:].mean() > 3 * returns[:20].mean()
