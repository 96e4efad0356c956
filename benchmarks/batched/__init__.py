"""Benchmarks of batched simulators. `python -m benchmarks.batched --help` lists them."""
