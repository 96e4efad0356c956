"""One file for each implementation of `Envs`. Add another here, and pick it in `envs/factory.py`.

It may import all of `envs` but `factory`.
"""
