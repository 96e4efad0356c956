"""Saves an environment's state and restores it exactly. Start reading at `layer_state`.

It may import `envs.wrappers`, `state` and what they may import.
"""
