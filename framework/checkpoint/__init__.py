"""Run folders and the checkpoints in them: writing, finding, verifying and trusting them.

It may import `agent` and what that may import.
"""
