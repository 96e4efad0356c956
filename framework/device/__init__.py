"""The agent's device: copies to and from it, CUDA graphs, compiling and repeatable kernels.

It may import `spaces` and what that may import.
"""
