"""JAX's matrix products, convolutions and windows."""

import math
from typing import Any

import numpy as np

from burnjax.onnx.exporter.builder import UnsupportedError, Value
from burnjax.onnx.exporter.converter import OP_RULES, PRIMITIVE_RULES, Converter, rule
from burnjax.onnx.exporter.rules.shape import pad
from burnjax.ops._internal import group_bounds


@rule(PRIMITIVE_RULES, "dot_general")
def dot_general(g: Converter, a: Value, b: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    ((a_summed, b_summed), (a_batch, b_batch)), result = dimension_numbers, g.result
    a_free = [dim for dim in range(a.ndim) if dim not in (*a_summed, *a_batch)]
    b_free = [dim for dim in range(b.ndim) if dim not in (*b_summed, *b_batch)]

    def matrices(x: Value, batch: Any, *sides: Any) -> Value:
        order = [*batch, *sides[0], *sides[1]]
        moved = g.transpose(g.cast(x, result.dtype), order)
        moved = g.typed(moved, [x.shape[dim] for dim in order], result.dtype)
        sizes = (math.prod(x.shape[dim] for dim in side) for side in sides)
        return g.reshape(moved, [*moved.shape[: len(batch)], *sizes])

    y = g("MatMul", matrices(a, a_batch, a_free, a_summed), matrices(b, b_batch, b_summed, b_free))
    return y if len(a_free) == len(b_free) == 1 else g.reshape(y, result.shape)


@rule(OP_RULES, "grouped_matmul")
def grouped_matmul(
    g: Converter, x: Value, weight: Value, sizes: Value, *, is_transposed: bool
) -> Value:
    """A product for each group's own rows. The plain definition would give each all of them."""

    def with_rest(x: Any, sizes: Any) -> Any:
        starts, ends = group_bounds(sizes, x.shape[0])
        return ends - starts

    (counts,), groups = g.inline(with_rest, x, sizes), weight.shape[0]
    *parts, _ = g.nodes("Split", groups + 1, x, counts := g.cast(counts, np.int64), axis=0)
    matrices = (g("Gather", weight, g.scalar(group), axis=0) for group in range(groups))
    products = [
        g("Gemm", rows, matrix, transB=int(is_transposed))
        for rows, matrix in zip(parts, matrices, strict=True)
    ]
    shape = g("Concat", g("Gather", counts, g.ints([groups])), g.ints(g.result.shape[1:]), axis=0)
    return g("Concat", *products, g("Expand", g.constant(0, x.dtype), shape), axis=0)


def _padded(g: Converter, x: Value, fill: float, padding: Any, spacing: Any) -> Value:
    """Pad the last dims, and put gaps between their values."""
    config = [(*sides, step - 1) for sides, step in zip(padding, spacing, strict=True)]
    if all(entry == (0, 0, 0) for entry in config):
        return x
    config = [(0, 0, 0)] * (x.ndim - len(config)) + config
    return pad(g, x, g.constant(fill, x.dtype), padding_config=config)


@rule(PRIMITIVE_RULES, "conv_general_dilated")
def convolution(g: Converter, x: Value, weight: Value, **options: Any) -> Value:
    if options["batch_group_count"] != 1:
        raise UnsupportedError("a convolution with batch groups")
    x_order, weight_order, y_order = options["dimension_numbers"]
    x = g.typed(g.transpose(x, x_order), [x.shape[dim] for dim in x_order], x.dtype)
    x = _padded(g, x, 0, options["padding"], options["lhs_dilation"])
    y = g(
        "Conv",
        g.cast(x, g.result.dtype),
        g.transpose(g.cast(weight, g.result.dtype), weight_order),
        strides=options["window_strides"],
        dilations=options["rhs_dilation"],
        group=options["feature_group_count"],
    )
    return g.transpose(y, np.argsort(y_order))


def _pool(g: Converter, op: str, x: Value, fill: float, options: dict[str, Any]) -> Value:
    """The dims along which the window does not slide become the batch."""
    kernel, strides, dilations = (
        options[f"window_{x}"] for x in ("dimensions", "strides", "dilation")
    )
    moving = [dim for dim in range(x.ndim) if (kernel[dim], strides[dim]) != (1, 1)]
    if not 1 <= len(moving) <= 3 or not all(isinstance(size, int) for size in kernel):
        raise UnsupportedError(f"a reduce_window of size {kernel}")
    each = zip(x.shape, options["padding"], options["base_dilation"], strict=True)
    shape = [(size - 1) * step + 1 + sum(sides) for size, sides, step in each]
    order = [*(dim for dim in range(x.ndim) if dim not in moving), *moving]
    padded = g.transpose(_padded(g, x, fill, options["padding"], options["base_dilation"]), order)
    rows = math.prod(shape[dim] for dim in order[: -len(moving)])
    y = g(
        op,
        g.reshape(padded, [rows, 1, *(shape[dim] for dim in moving)]),
        kernel_shape=[kernel[dim] for dim in moving],
        strides=[strides[dim] for dim in moving],
        dilations=[dilations[dim] for dim in moving],
    )
    return g.transpose(g.reshape(y, [g.result.shape[dim] for dim in order]), np.argsort(order))


@rule(PRIMITIVE_RULES, "reduce_window_max")
def window_max(g: Converter, x: Value, **options: Any) -> Value:
    return _pool(g, "MaxPool", x, -np.inf, options)


@rule(PRIMITIVE_RULES, "reduce_window_sum")
def window_sum(g: Converter, x: Value, **options: Any) -> Value:
    means = _pool(g, "AveragePool", x, 0, options)
    return g("Mul", means, g.constant(math.prod(options["window_dimensions"]), x.dtype))
