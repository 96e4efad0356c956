"""One file for each implementation of `Envs`. A new simulator needs none: see `envs/suites`.

It may import all of `envs` but `factory`.
"""
