"""Grouped matrix products. `C` is a `grouped_matmul.Constants`.

The matrices' sides come in units of `C.unit`, from which Triton knows that it may load vectors.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def matmul(
    x: tensor,
    weight: tensor,
    tiles: tensor,
    groups: tensor,
    depth: tensor,
    width: tensor,
    y: tensor,
    C: constexpr,
) -> None:
    """A program makes some columns of one of `tiles`, each of which is a group, a start and an end.

    Neighbouring programs share their rows, and those of the next tile mostly share the matrix.
    """
    depth, width = depth * C.unit, width * C.unit
    column_blocks = tl.cdiv(width, C.columns)
    tiles += 3 * (tl.program_id(0) // column_blocks)
    group, start, end = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2)
    if start < end:
        row = start + tl.arange(0, C.rows)[:, None]
        column = tl.program_id(0) % column_blocks * C.columns + tl.arange(0, C.columns)[None, :]
        step = tl.arange(0, C.depth)
        inputs = x + row.to(tl.int64) * depth + step[None, :]
        cells = (
            column * depth + step[:, None] if C.is_transposed else step[:, None] * width + column
        )
        matrix = weight + group.to(tl.int64) * depth * width + cells

        total = tl.full([C.rows, C.columns], 0, tl.float32)
        for first in range(0, tl.where(group < groups, depth, 0), C.depth):
            inside = step < depth - first
            left = tl.load(inputs + first, (row < end) & inside[None, :], 0.0)
            at = first if C.is_transposed else first * width
            right = tl.load(matrix + at, inside[:, None] & (column < width), 0.0)
            total = tl.dot(left, right, total, input_precision=C.precision)
        places = y + row.to(tl.int64) * width + column
        tl.store(places, total.to(y.dtype.element_ty), (row < end) & (column < width))


@triton.jit
def matmul_tn(
    left: tensor,
    right: tensor,
    starts: tensor,
    height: tensor,
    width: tensor,
    y: tensor,
    C: constexpr,
) -> None:
    """A program sums one block of a group's matrix over all its rows, so none needs an atomic."""
    height, width = height * C.unit, width * C.unit
    column_blocks = tl.cdiv(width, C.columns)
    blocks = tl.cdiv(height, C.rows) * column_blocks
    group, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = block // column_blocks * C.rows + tl.arange(0, C.rows)
    column = block % column_blocks * C.columns + tl.arange(0, C.columns)[None, :]
    end = tl.load(starts + group + 1)

    total = tl.full([C.rows, C.columns], 0, tl.float32)
    for first in range(tl.load(starts + group), end, C.depth):
        step = (first + tl.arange(0, C.depth)[:, None]).to(tl.int64)
        a = tl.load(
            left + step * height + row[None, :], (step < end) & (row[None, :] < height), 0.0
        )
        b = tl.load(right + step * width + column, (step < end) & (column < width), 0.0)
        total = tl.dot(tl.trans(a), b, total, input_precision=C.precision)
    places = y + (group.to(tl.int64) * height + row[:, None]) * width + column
    tl.store(places, total.to(y.dtype.element_ty), (row[:, None] < height) & (column < width))
