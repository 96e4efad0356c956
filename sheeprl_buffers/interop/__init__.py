"""Rows for other libraries: torch's tensors, datasets and loaders, and HDF5 files.

It may import every other folder. Torch and h5py are loaded only when a call needs them.
"""
