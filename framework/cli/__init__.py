"""The command line. A command is one file here, and one row of the table in `dispatch`.

It may import every other folder, and does so late, as torch takes seconds to load.
"""

from framework.cli.dispatch import main

__all__ = ["main"]
