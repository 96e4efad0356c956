"""The training loop, the learner and its sources of batches, and the run that holds them.

It may import everything but `cli`.
"""
