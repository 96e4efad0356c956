"""The public name of our `Adam`. The code is in `nets/adam.py`."""

from .nets.adam import Adam

__all__ = ["Adam"]
