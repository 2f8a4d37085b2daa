"""Saving and loading models, in the formats of Burn, PyTorch and Flax."""

from burnjax.store.api import load, read, save
from burnjax.store.load_plan import LoadReport

__all__ = ["LoadReport", "load", "read", "save"]
