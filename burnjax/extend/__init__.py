"""Adding ops, algorithms and backends, by the means with which the built-in ones are written."""

from burnjax.ops.backends.xla.backend import XlaBackend
from burnjax.ops.backends.xla.dispatch import Algorithm, Choice
from burnjax.ops.base import kernels
from burnjax.ops.base.elementwise import elementwise_op
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.shapes import unbroadcast

__all__ = [
    "Algorithm",
    "Choice",
    "Primitive",
    "XlaBackend",
    "elementwise_op",
    "kernels",
    "unbroadcast",
]
