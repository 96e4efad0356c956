"""Agents that learn a world model, and learn to act inside it."""

from .v3 import DreamerV3

__all__ = ["DreamerV3"]
