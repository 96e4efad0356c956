"""Other processes: the ranks of a run, what they tell each other, and child processes.

It may import `config` and what that may import.
"""
