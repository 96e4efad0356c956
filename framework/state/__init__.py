"""State as plain data that loads without pickle: random generators, sets and optimizers.

It may import only `errors`.
"""
