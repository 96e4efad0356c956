"""The algorithms, each in one file or folder, over the networks and maths that `nets` holds.

They may import `framework`, which reaches them only through a config's `_target_`.
"""
