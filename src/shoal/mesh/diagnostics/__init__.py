"""The self-tests and benchmarks behind `shoal mesh check` and `shoal mesh bench`."""
