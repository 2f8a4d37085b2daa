"""ONNX's ops, a family in each file. Importing one enters it in the table."""

from burnjax.onnx.importer.ops import (  # noqa: F401
    activation,
    attention,
    control_flow,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
    resampling,
    shape,
)
from burnjax.onnx.importer.registry import OPS

MIN_OPSET, MAX_OPSET = 13, 29  # The functions follow each op's versions in this range.

__all__ = ["MAX_OPSET", "MIN_OPSET", "OPS"]
