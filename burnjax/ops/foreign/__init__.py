"""Backends whose arithmetic another library does."""
