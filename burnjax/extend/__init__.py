"""Adding ops, algorithms and backends, by the means with which the built-in ones are written."""

from burnjax.ops._internal import (
    Algorithm,
    Choice,
    Primitive,
    XlaBackend,
    elementwise_op,
    kernels,
    unbroadcast,
)

__all__ = [
    "Algorithm",
    "Choice",
    "Primitive",
    "XlaBackend",
    "elementwise_op",
    "kernels",
    "unbroadcast",
]
