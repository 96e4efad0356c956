"""The ways out of a buffer: transitions, windows and episodes around the rows that a sampler drew.

It works on a `Core`, and may import whatever `core` does.
"""
