"""Feeds, which let the agent act in environments and store the rows: here, or in actors.

It may import `report` and what that may import.
"""
