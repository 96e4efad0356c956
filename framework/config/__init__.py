"""Turns a command line and YAML files into plain, checked objects.

It may import `state`, `system` and `errors`.
"""
