"""For each public op, a way to draw a valid call of it."""

from burnjax.testing.cases import layers, tensors
from burnjax.testing.cases.strategies import CASES

__all__ = ["CASES", "layers", "tensors"]
