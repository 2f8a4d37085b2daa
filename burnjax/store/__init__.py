"""Saving and loading models, in the formats of Burn, PyTorch and Flax."""

from burnjax.store.matching import LoadReport
from burnjax.store.models import load, read, save

__all__ = ["LoadReport", "load", "read", "save"]
