"""Pickles of buffers: a versioned state of plain values, and the reading of the first release's.

It works on a `Core`, and may import `interop` and whatever `core` does.
"""

from sheeprl_buffers.pickling.base import Picklable, adopt

__all__ = ["Picklable", "adopt"]
