"""Convolutions in one to three dims."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from burnjax import ops
from burnjax.onnx.importer.registry import Ints, op

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Pairs = list[tuple[int, int]]

_CONVS = {1: ops.conv1d, 2: ops.conv2d, 3: ops.conv3d}
_TRANSPOSED = {1: ops.conv_transpose1d, 2: ops.conv_transpose2d, 3: ops.conv_transpose3d}


def spans_of(kernel: Sequence[int], dilations: Ints) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def padding_of(
    lengths: Sequence[int], spans: Sequence[int], strides: Ints, pads: Ints, auto_pad: AutoPad
) -> Pairs:
    if auto_pad.startswith("SAME"):
        each = zip(lengths, spans, strides, strict=True)
        return _halves([max(span - 1 - (n - 1) % stride, 0) for n, span, stride in each], auto_pad)
    pads = pads or (0, 0) * len(lengths)
    return list(zip(pads[: len(lengths)], pads[len(lengths) :], strict=True))


def _halves(totals: Sequence[int], auto_pad: AutoPad) -> Pairs:
    befores = [n // 2 if auto_pad == "SAME_UPPER" else n - n // 2 for n in totals]
    return [(before, n - before) for before, n in zip(befores, totals, strict=True)]


def _ones(x: Array) -> Ints:
    if x.ndim - 2 not in _CONVS:
        raise ValueError(f"the input has shape {x.shape}, but expected 1 to 3 spatial dims.")
    return (1,) * (x.ndim - 2)


@op("Conv")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),  # That of the weight.
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    strides, dilations = strides or _ones(x), dilations or _ones(x)
    padding = padding_of(
        x.shape[2:], spans_of(weight.shape[2:], dilations), strides, pads, auto_pad
    )
    return _CONVS[len(_ones(x))](
        x, weight, bias, stride=strides, padding=padding, dilation=dilations, groups=group
    )


@op("ConvTranspose")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    dims, lengths = len(_ones(x)), x.shape[2:]
    strides, dilations = strides or _ones(x), dilations or _ones(x)
    spans = spans_of(weight.shape[2:], dilations)
    y = _TRANSPOSED[dims](
        x, weight, stride=strides, padding_out=output_padding or 0, dilation=dilations, groups=group
    )
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-dims:] or [
            n * step for n, step in zip(lengths, strides, strict=True)
        ]
        crops = _halves([n - m for n, m in zip(y.shape[2:], wanted, strict=True)], auto_pad)
    else:
        crops = padding_of(lengths, spans, strides, pads, auto_pad)
    y = lax.pad(y, jnp.zeros((), y.dtype), [(-a, -b, 0) for a, b in [(0, 0), (0, 0), *crops]])
    return y if bias is None else y + bias.reshape(-1, *[1] * dims)
