"""Saving and loading models."""

from burnjax.store.models import load, read, save

__all__ = ["load", "read", "save"]
