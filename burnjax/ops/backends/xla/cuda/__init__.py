"""Algorithms for NVIDIA GPUs."""
