"""What only a GPU can measure. See `python -m benchmarks.gpu --help`."""
