"""The public names of the observation encoders. The code is in `nets/encoders.py`."""

from .nets.encoders import Encoder, Network, Shape, bounded_cnn, small_cnn, split_keys, unchanged

__all__ = ["Encoder", "Network", "Shape", "bounded_cnn", "small_cnn", "split_keys", "unchanged"]

Encoder.__module__ = __name__  # so that a user's pickles name the module that is promised to stay
