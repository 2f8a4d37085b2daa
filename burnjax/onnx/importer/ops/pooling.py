"""Pools in any number of dims."""

import dataclasses
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax import ops
from burnjax.core.dtypes import is_float, upcast
from burnjax.onnx.importer.ops.convolution import AutoPad, Pairs, padding_of, spans_of
from burnjax.onnx.importer.registry import Flag, Ints, arg_extreme, op


@dataclasses.dataclass(frozen=True)
class _Windows:
    kernel: Ints
    strides: Ints
    dilations: Ints
    padding: Pairs
    overhangs: list[int]  # Past the padding, for the last window of `ceil_mode`.

    @property
    def whole_padding(self) -> Pairs:
        return [(a, b + more) for (a, b), more in zip(self.padding, self.overhangs, strict=True)]

    def sums(self, x: Array, padding: Pairs) -> Array:
        kernel, strides, dilations = (
            (1, 1, *x) for x in (self.kernel, self.strides, self.dilations)
        )
        pads = [(0, 0), (0, 0), *padding]
        sums: Array = lax.reduce_window(x, 0.0, lax.add, kernel, strides, pads, None, dilations)
        return sums

    def taps(self, x: Array, fill: Any) -> Array:
        """Stack what each cell of the kernel sees."""
        x = jnp.pad(x, [(0, 0), (0, 0), *self.whole_padding], constant_values=fill)
        spans = spans_of(self.kernel, self.dilations)
        each = zip(x.shape[2:], spans, self.strides, self.dilations, strict=True)
        slices = [
            [slice(at, at + n - span + 1, stride) for at in range(0, span, dilation)]
            for n, span, stride, dilation in each
        ]
        return jnp.stack([x[..., *index] for index in itertools.product(*slices)])


def _windows(
    x: Array, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad, ceil: int
) -> _Windows:
    strides, dilations = strides or (1,) * len(kernel), dilations or (1,) * len(kernel)
    spans = spans_of(kernel, dilations)
    padding, overhangs = padding_of(x.shape[2:], spans, strides, pads, auto_pad), []
    for n, span, stride, (before, after) in zip(x.shape[2:], spans, strides, padding, strict=True):
        slack = before + n + after - span
        more = -slack % stride if ceil and auto_pad == "NOTSET" else 0
        overhangs.append(more if slack + more < before + n else 0)  # None starts in the padding.
    return _Windows(kernel, strides, dilations, padding, overhangs)


@op("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
    outputs: int,
) -> Array | tuple[Array, Array]:
    w = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if outputs == 1 and x.ndim <= 4 and is_float(x):
        pool = ops.max_pool2d if x.ndim == 4 else ops.max_pool1d
        return pool(x, w.kernel, w.strides, w.whole_padding, w.dilations)
    cells = jnp.arange(x.size).reshape(*x.shape[:2], *x.shape[2:][:: -1 if storage_order else 1])
    cells = cells.transpose(0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else cells
    values, cells = w.taps(x, -np.inf if is_float(x) else np.iinfo(x.dtype).min), w.taps(cells, -1)
    top = values.max(0)
    winners = arg_extreme("argmax", (cells >= 0) & ~(values < top), 0, keepdims=True)
    return top, jnp.take_along_axis(cells, winners, 0)[0]


@op("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    w = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and any(w.overhangs) and max(w.dilations) > 1:
        raise ValueError(
            "count_include_pad with ceil_mode and dilations is not supported, since runtimes "
            "disagree on it."
        )
    counted = jnp.pad(jnp.ones(x.shape[2:]), w.padding, constant_values=count_include_pad)
    counts = w.sums(counted[None, None], [(0, more) for more in w.overhangs])
    return (w.sums(upcast(x), w.whole_padding) / counts).astype(x.dtype)


@op("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    w = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return (w.sums(jnp.abs(upcast(x)) ** p, w.whole_padding) ** (1 / p)).astype(x.dtype)


@op("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(range(2, x.ndim), keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(range(2, x.ndim), keepdims=True)


@op("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    sums = (jnp.abs(upcast(x)) ** p).sum(range(2, x.ndim), keepdims=True)
    return (sums ** (1 / p)).astype(x.dtype)
