"""The networks, distributions, returns and optimizers that several algorithms share.

They may import `framework`, but no algorithm.
"""
