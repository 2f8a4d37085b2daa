"""The rules, a family in each file. Importing one enters it in the converter's tables."""

from burnjax.onnx.exporter.rules import (  # noqa: F401
    control_flow,
    elementwise,
    indexing,
    layers,
    products,
    recurrent,
    reduction,
    shape,
)
