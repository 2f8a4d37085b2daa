"""Ops that read a shape, or move values without choosing among them."""

import math
from typing import Any, Literal

import numpy as np

from burnjax.onnx.importer.registry import Flag, Ints, Static, Tensor, ints, namespace, op


@op("Shape", is_foldable=False)
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Static:
    return np.array(x.shape[start:end], np.int64)


@op("Size", is_foldable=False)
def size(x: Any) -> Static:
    return np.array(x.size, np.int64)


@op("Reshape")
def reshape(x: Tensor, shape: Static, *, allowzero: Flag = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(ints(shape))])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Static | None = None) -> Tensor:
    return x.squeeze(None if axes is None else ints(axes))


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Static) -> Tensor:
    return namespace(x).expand_dims(x, ints(axes))


@op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return namespace(x).transpose(x, perm)


@op("Expand")
def expand(x: Tensor, shape: Static) -> Tensor:
    return namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape)))


@op("Tile")
def tile(x: Tensor, repeats: Static) -> Tensor:
    return namespace(x).tile(x, ints(repeats))


@op("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    return namespace(*xs).concatenate(xs, axis)


@op("Split")
def split(
    x: Tensor, sizes: Static | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    length, count = x.shape[axis], num_outputs or outputs
    if sizes is not None and sizes.sum() != length:
        raise ValueError(f"the sizes {ints(sizes)} do not add up to {length}.")
    even = np.minimum(np.arange(1, count) * -(-length // count), length)
    return list(namespace(x).split(x, ints(even if sizes is None else sizes.cumsum()[:-1]), axis))


@op("Slice")
def slice_(
    x: Tensor, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        range(starts.size) if axes is None else ints(axes),
        ints(starts),
        ints(ends),
        [1] * starts.size if steps is None else ints(steps),
        strict=True,
    ):
        length = x.shape[axis]  # Going backwards from before the first value, ONNX takes the first.
        kept = range(length)[max(start, -length) : end : step]
        index[axis] = (
            slice(kept[0], kept.stop if kept.stop >= 0 else None, step) if kept else slice(0)
        )
    return x[tuple(index)]


@op("Pad")
def pad(
    x: Tensor,
    pads: Static,
    value: Tensor | None = None,
    axes: Static | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    xp, added, cuts = namespace(x), np.maximum(widths, 0), np.maximum(-widths, 0).tolist()
    crop = tuple(slice(before, -after or None) for before, after in cuts)
    if mode != "constant":
        return xp.pad(x[crop], added, mode)
    fill = value.reshape(()) if value is not None and value.size else 0
    return xp.pad(x, added, constant_values=fill)[crop]


@op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: Flag = 1) -> Tensor:
    xp = namespace(x)
    above = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    above = above if k is None else above - k.reshape(())
    return xp.where(above >= 0 if upper else above <= 0, x, xp.zeros((), x.dtype))


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(batch, n, n, channels // n**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels // n**2, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels // n**2, height * n, width * n)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    x = x.reshape(batch, channels, height // n, n, width // n, n)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * n**2, height // n, width // n)


@op("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Tensor:
    xp = namespace(x)
    steps, lengths = xp.arange(x.shape[time_axis])[:, None], lengths[None]
    source = xp.where(steps < lengths, lengths - 1 - steps, steps)
    source = source if batch_axis else source.T
    return xp.take_along_axis(x, source.reshape(source.shape + (1,) * (x.ndim - 2)), time_axis)
