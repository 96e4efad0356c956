"""Gymnasium spaces as an agent sees them: dicts of vectors and images, and flat actions.

It may import `config` and what that may import.
"""

from framework.spaces.spaces import Spaces

__all__ = ["Spaces"]
