"""A progress bar for Jupyter and its kin, which needs no widgets."""

import html
import os
import sys
from typing import Any


def is_kernel() -> bool:
    """Whether this process runs a notebook's cells."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def is_piped_to_notebook() -> bool:
    """Whether a kernel started this process. It asks for colours, but has no cursor to move."""
    return "JPY_PARENT_PID" in os.environ and not os.isatty(1)


class NotebookBar:
    """One output of the cell, which each `draw` replaces."""

    def __init__(self) -> None:
        self._output: Any = None

    def draw(self, done: int, total: int, text: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        self._show(text, f'{bar} <samp style="white-space: pre">{html.escape(text)}</samp>')

    def erase(self) -> None:
        if self._output:
            self._show("", "")

    def _show(self, text: str, markup: str) -> None:
        content = {"text/plain": text, "text/html": markup}
        if self._output:
            self._output.update(content, raw=True)
        else:
            display = sys.modules["IPython.display"].display
            self._output = display(content, raw=True, display_id=True)
