"""The command line: `dispatch` reads it, and each command has a file of its own.

It may import every other folder, and does so late, as torch takes seconds to load.
"""

from framework.cli.dispatch import main

__all__ = ["main"]
