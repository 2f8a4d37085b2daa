"""A product with 8- or 4-bit weights, which become floats only in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _accumulated(
    total: tensor, levels: tensor, scale: tensor, x: tensor, inside: tensor, C: constexpr
) -> tensor:
    inputs = tl.load(x, inside, 0.0)
    weights = levels.to(inputs.dtype)
    if scale is not None:
        weights *= scale
    # With the weights on the left, the tensor cores take them from registers.
    return tl.dot(weights, tl.trans(inputs), total, input_precision=C.precision)


@triton.jit
def matmul(
    x: tensor, data: tensor, scales: tensor, rows: tensor, outputs: tensor, y: tensor, C: constexpr
) -> None:
    """A program reads the weights of some outputs. `C` is a `quantized.Constants`."""
    output = tl.program_id(0).to(tl.int64) * C.outputs + tl.arange(0, C.outputs)[:, None]
    row = tl.program_id(1) * C.rows + tl.arange(0, C.rows)
    data += output * C.row_bytes
    scales += output * C.blocks
    x += row[:, None].to(tl.int64) * (C.row_bytes * 8 // C.bits)

    total = tl.full([C.outputs, C.rows], 0, tl.float32)
    for first in range(0, C.row_bytes, C.tile_bytes):
        byte = first + tl.arange(0, C.tile_bytes)[None, :]
        levels = tl.load(data + byte, (output < outputs) & (byte < C.row_bytes), 0)
        levels = levels.to(tl.int8, bitcast=True)
        inside = (row[:, None] < rows) & (byte < C.row_bytes)
        if C.blocks == 1:
            scale: constexpr = None
        else:
            block = first // C.block_bytes + tl.arange(0, C.tile_bytes // C.block_bytes)[None, :]
            scale = tl.load(scales + block, (output < outputs) & (block < C.blocks), 0.0)
            scale = tl.broadcast_to(scale[:, :, None], C.outputs, block.shape[1], C.block_bytes)
            scale = tl.reshape(scale, C.outputs, C.tile_bytes)
        if C.bits == 8:
            total = _accumulated(total, levels, scale, x + byte, inside, C)
        else:  # A block's first half is in the low bits, and its second half in the high bits.
            low = x + (byte + byte // C.block_bytes * C.block_bytes)
            total = _accumulated(total, (levels << 4) >> 4, scale, low, inside, C)
            total = _accumulated(total, levels >> 4, scale, low + C.block_bytes, inside, C)

    if C.blocks == 1:
        total *= tl.load(scales, output < outputs, 0.0).to(tl.float32)
    places = y + row[None, :].to(tl.int64) * outputs + output
    tl.store(places, total.to(y.dtype.element_ty), (output < outputs) & (row[None, :] < rows))
