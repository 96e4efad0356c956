"""The public names of the plain layers. The code is in `nets/layers.py`."""

from .nets.layers import (
    Activation,
    Ensemble,
    LayerNorms,
    Linears,
    init_orthogonal,
    mlp,
    move_towards,
)

__all__ = [
    "Activation",
    "Ensemble",
    "LayerNorms",
    "Linears",
    "init_orthogonal",
    "mlp",
    "move_towards",
]

# So that a user's pickles name the module that is promised to stay.
mlp.__module__ = move_towards.__module__ = __name__
