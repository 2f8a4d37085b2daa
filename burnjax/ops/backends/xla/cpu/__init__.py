"""Algorithms for the kernels that XLA runs slowly on a CPU."""
