"""What a run shows of itself: metrics, loggers, provenance and plots.

It may import `checkpoint` and what that may import.
"""
