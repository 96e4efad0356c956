"""Every row of the benchmark, by the name that selects it."""

from . import actors, batched, frames, training, transitions

ROWS = transitions.ROWS | frames.ROWS | training.ROWS | batched.ROWS | actors.ROWS
