"""Checkpoints: their format, their manager, and resuming from them."""
