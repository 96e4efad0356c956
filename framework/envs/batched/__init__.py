"""Batched simulators, which step all their members in one call: building, reading and saving one.

It may import `make`, `suites` and what they may import.
"""
