"""Environments behind the `Envs` protocol, which turns a batch of actions into a batch of rows.

It may import `device`, `distributed` and what they may import.
"""
