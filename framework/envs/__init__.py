"""Environments behind the `Envs` protocol, which turns a batch of actions into a batch of rows.

It may import `spaces`, `distributed` and what they may import.
"""
