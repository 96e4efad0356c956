"""Offline data, in and out: snapshots, HDF5, `.npz`, D4RL and Minari.

It may import `checkpoint` and what that may import.
"""
