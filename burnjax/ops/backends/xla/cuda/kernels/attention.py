"""Flash attention over ranges of keys.

A program owns a block of queries, or of keys, and loops over the other side. So no two write to one
place, and without atomics the bits repeat.

Queries and outputs are `[batch, steps, heads, width]`, and the statistics `[batch, heads, steps]`.
`C` is a `flash_attention.Constants`. The `sizes`, which are the heads, queries and keys, are not
compiled in, so all lengths share one binary. A `place` is a batch, a head, queries and keys.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _load(
    array: tensor, index: tensor, is_real: tensor, WIDTH: constexpr, PADDED: constexpr
) -> tensor:
    """Return those rows of an array, filled up with zeros."""
    columns, inside = tl.arange(0, PADDED)[None, :], is_real[:, None]
    if WIDTH != PADDED:
        inside &= columns < WIDTH
    return tl.load(array + index[:, None] * WIDTH + columns, inside, 0.0)


@triton.jit
def _store(array: tensor, index: tensor, is_real: tensor, rows: tensor, WIDTH: constexpr) -> None:
    columns, inside = tl.arange(0, rows.shape[1])[None, :], is_real[:, None]
    if rows.shape[1] != WIDTH:
        inside &= columns < WIDTH
    tl.store(array + index[:, None] * WIDTH + columns, rows.to(array.dtype.element_ty), inside)


@triton.jit
def _key_index(batch: tensor, head: tensor, at: tensor, sizes: tl.tuple, C: constexpr) -> tensor:
    """A KV cache has its heads before its steps, and is read where it lies."""
    key_heads, key_head, keys = sizes[0] // C.group, head // C.group, sizes[2]
    if C.has_heads_first:
        index = (batch * key_heads + key_head) * keys + at
    else:
        index = (batch * keys + at) * key_heads + key_head
    return index


@triton.jit
def _broadcast(array: tensor, DIMS: constexpr, place: tl.tuple, sizes: tl.tuple) -> tensor:
    """Read a mask or a bias. `DIMS` has a bit for each dim that is not broadcast."""
    offset = place[0] * (DIMS & 1)
    for dim in tl.static_range(3):
        if DIMS & (2 << dim):
            offset = offset * sizes[dim] + tl.minimum(place[dim + 1], sizes[dim] - 1)
    return tl.load(array + offset)


@triton.jit
def _tanh(x: tensor) -> tensor:
    """Near 0, the formula in `exp` would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, series, 1 - 2 * tl.fdiv(1.0, tl.exp(2 * x) + 1))


@triton.jit
def _scores(
    products: tensor, bias: tensor, softcap: tensor, place: tl.tuple, sizes: tl.tuple, C: constexpr
) -> tensor:
    scores = products * C.scale
    if softcap is not None:
        cap = tl.load(softcap)
        scores = cap * _tanh(scores * (1 / cap))
    if bias is not None:
        scores += _broadcast(bias, C.bias_dims, place, sizes)
    return scores


@triton.jit
def _masked(
    scores: tensor,
    start: tensor,
    end: tensor,
    mask: tensor,
    place: tl.tuple,
    sizes: tl.tuple,
    C: constexpr,
) -> tensor:
    is_seen = (place[3] >= start) & (place[3] < end)
    if mask is not None:
        is_seen &= _broadcast(mask, C.mask_dims, place, sizes) == 0
    return tl.where(is_seen, scores, float("-inf"))


@triton.jit
def _dropped(x: tensor, hashes: tensor, prob: tensor) -> tensor:
    """Apply the mask of `drop_by_row`, but not its gain, which can wait for the loop's end."""
    bits = (hashes ^ (hashes >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    threshold = tl.ceil(tl.load(prob) * 16777216.0).to(tl.uint32)
    return tl.where((bits ^ (bits >> 16)) >> 8 >= threshold, x, 0.0)


@triton.jit
def _gain(prob: tensor) -> tensor:
    return 1.0 if prob is None else 1 / tl.where(tl.load(prob) < 1, 1 - tl.load(prob), 1.0)


@triton.jit
def _query_block(sizes: tl.tuple, C: constexpr) -> tl.tuple:
    """Return a program's batch and first head, and the head and step of each of its rows."""
    blocks, groups = (sizes[1] * C.packed + C.queries - 1) // C.queries, sizes[0] // C.packed
    block = blocks - 1 - tl.program_id(0) % blocks  # Under a causal mask, the last take longest.
    rest, rows = tl.program_id(0) // blocks, block * C.queries + tl.arange(0, C.queries)
    head = rest % groups * C.packed
    return (rest // groups).to(tl.int64), head, head + rows % C.packed, rows // C.packed


@triton.jit
def _key_span(
    start: tensor, end: tensor, unmasked: tensor, batch: tensor, keys: tensor, C: constexpr
) -> tl.tuple:
    """Return the keys to visit, and where a block may start that every query sees whole."""
    low = tl.min(tl.where(start < end, start, keys)) // C.keys * C.keys
    whole_from, whole_to = tl.max(start), tl.min(end)
    if unmasked is not None:
        whole_from = tl.maximum(whole_from, tl.load(unmasked + 2 * batch))
        whole_to = tl.minimum(whole_to, tl.load(unmasked + 2 * batch + 1))
    return low, tl.max(tl.where(start < end, end, 0)), whole_from, whole_to - C.keys


@triton.jit
def forward(
    query: tensor, key: tensor, value: tensor, bias: tensor, softcap: tensor,
    mask: tensor, unmasked: tensor, starts: tensor, ends: tensor,
    row_hashes: tensor, column_hashes: tensor, prob: tensor,
    batches: tensor, heads: tensor, queries: tensor, keys: tensor,
    y: tensor, row_max: tensor, row_sum: tensor, C: constexpr,
) -> None:  # fmt: skip
    """With `C.is_split`, the grid's second dim shares the keys, and the caller joins the parts."""
    sizes = (heads, queries, keys)
    batch, first_head, head, at = _query_block(sizes, C)
    is_real = at < queries
    q = _load(query, (batch * queries + at) * heads + head, is_real, C.d_key, C.padded_key)
    start = tl.load(starts + batch * queries + at, is_real, 0)
    end = tl.load(ends + batch * queries + at, is_real, 0)
    low, high, whole_from, whole_to = _key_span(start, end, unmasked, batch, keys, C)
    if C.is_split:
        share = tl.cdiv(tl.maximum(high - low, 0), tl.num_programs(1) * C.keys) * C.keys
        low += tl.program_id(1) * share
        high = tl.minimum(high, low + share)
    if prob is not None:
        row_hash = tl.load(row_hashes + (batch * heads + head) * queries + at, is_real, 0)

    # The quiet softmax starts as if it had seen a score of 0.
    maximum = tl.full([C.queries], 0 if C.quiet else float("-inf"), tl.float32)
    total = tl.full([C.queries], 1 if C.quiet else 0, tl.float32)
    context = tl.full([C.queries, C.padded_value], 0, tl.float32)
    for first in range(low, high, C.keys):
        column = first + tl.arange(0, C.keys)
        index = _key_index(batch, first_head, column, sizes, C)
        k = _load(key, index, column < keys, C.d_key, C.padded_key)
        place = (batch, head[:, None], at[:, None], column[None, :])
        products = tl.dot(q, tl.trans(k), input_precision=C.precision)
        scores = _scores(products, bias, softcap, place, sizes, C)
        if (first < whole_from) | (first > whole_to):
            scores = _masked(scores, start[:, None], end[:, None], mask, place, sizes, C)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        shift = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        weights, rescale = tl.exp(scores - shift[:, None]), tl.exp(maximum - shift)
        maximum, total = new_maximum, total * rescale + tl.sum(weights, 1)
        if prob is not None:
            column_hash = tl.load(column_hashes + column, column < keys, 0)
            weights = _dropped(weights, row_hash[:, None] + column_hash[None, :], prob)
        v = _load(value, index, column < keys, C.d_value, C.padded_value)
        context *= rescale[:, None]
        context = tl.dot(weights.to(v.dtype), v, context, input_precision=C.precision)

    if C.is_split:
        batch += tl.program_id(1) * batches
    else:
        maximum = tl.where(maximum == float("-inf"), 0.0, maximum)
        total = tl.where(total == 0, 1.0, total)
        context /= total[:, None]
    _store(y, (batch * queries + at) * heads + head, is_real, context * _gain(prob), C.d_value)
    tl.store(row_max + (batch * heads + head) * queries + at, maximum, is_real)
    tl.store(row_sum + (batch * heads + head) * queries + at, total, is_real)


@triton.jit
def _uncapped(dscores: tensor, products: tensor, softcap: tensor, C: constexpr) -> tl.tuple:
    """Return the gradient of the scores before the cap, and the terms of the cap's own."""
    ratio = products * C.scale * (1 / tl.load(softcap))
    tanh = _tanh(ratio)
    slope = 1 - tanh * tanh
    return dscores * slope, dscores * (tanh - slope * ratio)


@triton.jit
def query_grad(
    query: tensor, key: tensor, value: tensor, bias: tensor, softcap: tensor,
    mask: tensor, unmasked: tensor, starts: tensor, ends: tensor,
    row_hashes: tensor, column_hashes: tensor, prob: tensor,
    y: tensor, row_max: tensor, row_scale: tensor, dy: tensor,
    heads: tensor, queries: tensor, keys: tensor,
    dquery: tensor, deltas: tensor, dsoftcap: tensor, C: constexpr,
) -> None:  # fmt: skip
    """`row_scale` is `1 / row_sum`. `deltas` gets each row's `dy · y`, for the other gradients."""
    sizes = (heads, queries, keys)
    batch, head, _, at = _query_block(sizes, C)
    is_real, own = at < queries, (batch * queries + at) * heads + head
    row = (batch * heads + head) * queries + at
    q = _load(query, own, is_real, C.d_key, C.padded_key)
    g = _load(dy, own, is_real, C.d_value, C.padded_value)
    context = _load(y, own, is_real, C.d_value, C.padded_value)
    delta = tl.sum(g.to(tl.float32) * context.to(tl.float32), 1) / _gain(prob)
    tl.store(deltas + row, delta, is_real)
    maximum, scale = tl.load(row_max + row, is_real, 0), tl.load(row_scale + row, is_real, 0)
    start = tl.load(starts + batch * queries + at, is_real, 0)
    end = tl.load(ends + batch * queries + at, is_real, 0)
    low, high, whole_from, whole_to = _key_span(start, end, unmasked, batch, keys, C)
    if prob is not None:
        row_hash = tl.load(row_hashes + row, is_real, 0)

    dq, dcap = (
        tl.full([C.queries, C.padded_key], 0, tl.float32),
        tl.full([C.queries], 0, tl.float32),
    )
    for first in range(low, high, C.keys):
        column = first + tl.arange(0, C.keys)
        index = _key_index(batch, head, column, sizes, C)
        k = _load(key, index, column < keys, C.d_key, C.padded_key)
        v = _load(value, index, column < keys, C.d_value, C.padded_value)
        place = (batch, head, at[:, None], column[None, :])
        products = tl.dot(q, tl.trans(k), input_precision=C.precision)
        dweights = tl.dot(g, tl.trans(v), input_precision=C.precision)
        scores = _scores(products, bias, softcap, place, sizes, C)
        if (first < whole_from) | (first > whole_to):
            scores = _masked(scores, start[:, None], end[:, None], mask, place, sizes, C)
        if prob is not None:
            column_hash = tl.load(column_hashes + column, column < keys, 0)
            dweights = _dropped(dweights, row_hash[:, None] + column_hash[None, :], prob)
        dscores = tl.exp(scores - maximum[:, None]) * scale[:, None] * (dweights - delta[:, None])
        if softcap is not None:
            dscores, terms = _uncapped(dscores, products, softcap, C)
            dcap += tl.sum(terms, 1)
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=C.precision)

    _store(dquery, own, is_real, dq * (C.scale * _gain(prob)), C.d_key)
    if softcap is not None:
        tl.store(dsoftcap + row, dcap * _gain(prob), is_real)


@triton.jit
def key_value_grads(
    query: tensor, key: tensor, value: tensor, bias: tensor, softcap: tensor,
    mask: tensor, spans: tensor, starts: tensor, ends: tensor,
    row_hashes: tensor, column_hashes: tensor, prob: tensor,
    row_max: tensor, row_scale: tensor, deltas: tensor, dy: tensor,
    heads: tensor, queries: tensor, keys: tensor,
    dkey: tensor, dvalue: tensor, C: constexpr,
) -> None:  # fmt: skip
    """A program sums over all the query heads of its key head. Its scores are transposed.

    For each block of keys, `spans` has the blocks of queries to visit, and those that see it whole.
    """
    sizes, blocks, key_heads = (
        (heads, queries, keys),
        (keys + C.keys - 1) // C.keys,
        heads // C.group,
    )
    block, rest = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    batch, first_head = (rest // key_heads).to(tl.int64), rest % key_heads * C.group
    column = block * C.keys + tl.arange(0, C.keys)
    own = _key_index(batch, first_head, column, sizes, C)
    k = _load(key, own, column < keys, C.d_key, C.padded_key)
    v = _load(value, own, column < keys, C.d_value, C.padded_value)
    span = spans + 4 * (batch * blocks + block)
    low, high, whole_from, whole_to = (
        tl.load(span),
        tl.load(span + 1),
        tl.load(span + 2),
        tl.load(span + 3),
    )
    if prob is not None:
        column_hash = tl.load(column_hashes + column, column < keys, 0)

    dk = tl.full([C.keys, C.padded_key], 0, tl.float32)
    dv = tl.full([C.keys, C.padded_value], 0, tl.float32)
    for visit in range(low * C.group, high * C.group):
        query_block, head = visit // C.group, first_head + visit % C.group
        at = query_block * C.queries + tl.arange(0, C.queries)
        is_real, index = at < queries, (batch * queries + at) * heads + head
        row = (batch * heads + head) * queries + at
        q = _load(query, index, is_real, C.d_key, C.padded_key)
        g = _load(dy, index, is_real, C.d_value, C.padded_value)
        place = (batch, head, at[None, :], column[:, None])
        products = tl.dot(k, tl.trans(q), input_precision=C.precision)
        dweights = tl.dot(v, tl.trans(g), input_precision=C.precision)
        scores = _scores(products, bias, softcap, place, sizes, C)
        if (query_block < whole_from) | (query_block >= whole_to):
            start = tl.load(starts + batch * queries + at, is_real, 0)
            end = tl.load(ends + batch * queries + at, is_real, 0)
            scores = _masked(scores, start[None, :], end[None, :], mask, place, sizes, C)
        weights = tl.exp(scores - tl.load(row_max + row, is_real, 0)[None, :])
        weights *= tl.load(row_scale + row, is_real, 0)[None, :]
        kept = weights
        if prob is not None:
            hashes = tl.load(row_hashes + row, is_real, 0)[None, :] + column_hash[:, None]
            kept = _dropped(weights, hashes, prob)
        dv = tl.dot(kept.to(g.dtype), g, dv, input_precision=C.precision)
        dscores = kept * dweights - weights * tl.load(deltas + row, is_real, 0)[None, :]
        if softcap is not None:
            dscores = _uncapped(dscores, products, softcap, C)[0]
        dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=C.precision)

    _store(dkey, own, column < keys, dk * (C.scale * _gain(prob)), C.d_key)
    _store(dvalue, own, column < keys, dv * _gain(prob), C.d_value)


@triton.jit
def bias_grad(
    query: tensor, key: tensor, value: tensor, bias: tensor, softcap: tensor,
    mask: tensor, starts: tensor, ends: tensor,
    row_hashes: tensor, column_hashes: tensor, prob: tensor,
    row_max: tensor, row_scale: tensor, deltas: tensor, dy: tensor,
    batches: tensor, heads: tensor, queries: tensor, keys: tensor,
    dbias: tensor, C: constexpr,
) -> None:  # fmt: skip
    """A program owns a block of the bias, and loops over the batches and heads that share it.

    Where the bias has one row or column, each block gives its own sum, which the caller adds up.
    """
    sizes = (heads, queries, keys)
    query_blocks, key_blocks = (queries + C.queries - 1) // C.queries, (keys + C.keys - 1) // C.keys
    key_block, rest = tl.program_id(0) % key_blocks, tl.program_id(0) // key_blocks
    query_block, matrix = rest % query_blocks, rest // query_blocks
    at = query_block * C.queries + tl.arange(0, C.queries)
    column, is_real = key_block * C.keys + tl.arange(0, C.keys), at < queries
    own_heads = heads if C.bias_dims & 2 else 1
    sharing_batches, sharing_heads = 1 if C.bias_dims & 1 else batches, heads // own_heads

    total = tl.full([C.queries, C.keys], 0, tl.float32)
    for visit in range(sharing_batches * sharing_heads):
        batch = (matrix // own_heads + visit // sharing_heads).to(tl.int64)
        head = matrix % own_heads + visit % sharing_heads
        index, row = (batch * queries + at) * heads + head, (batch * heads + head) * queries + at
        key_index = _key_index(batch, head, column, sizes, C)
        q = _load(query, index, is_real, C.d_key, C.padded_key)
        k = _load(key, key_index, column < keys, C.d_key, C.padded_key)
        place = (batch, head, at[:, None], column[None, :])
        products = tl.dot(q, tl.trans(k), input_precision=C.precision)
        scores = _scores(products, bias, softcap, place, sizes, C)
        start = tl.load(starts + batch * queries + at, is_real, 0)
        end = tl.load(ends + batch * queries + at, is_real, 0)
        scores = _masked(scores, start[:, None], end[:, None], mask, place, sizes, C)
        g = _load(dy, index, is_real, C.d_value, C.padded_value)
        v = _load(value, key_index, column < keys, C.d_value, C.padded_value)
        dweights = tl.dot(g, tl.trans(v), input_precision=C.precision)
        if prob is not None:
            row_hash = tl.load(row_hashes + row, is_real, 0)
            column_hash = tl.load(column_hashes + column, column < keys, 0)
            dweights = _dropped(dweights, row_hash[:, None] + column_hash[None, :], prob)
        weights = tl.exp(scores - tl.load(row_max + row, is_real, 0)[:, None])
        weights *= tl.load(row_scale + row, is_real, 0)[:, None]
        total += weights * (dweights - tl.load(deltas + row, is_real, 0)[:, None])

    rows, columns, height, width = at[:, None], column[None, :], queries, keys
    if not C.bias_dims & 4:
        total, height = tl.sum(total, 0)[None, :], query_blocks
        rows = tl.full([1, 1], query_block, tl.int32)
    if not C.bias_dims & 8:
        total, width = tl.sum(total, 1)[:, None], key_blocks
        columns = tl.full([1, 1], key_block, tl.int32)
    offsets = (matrix.to(tl.int64) * height + rows) * width + columns
    tl.store(dbias + offsets, total * _gain(prob), (rows < height) & (columns < width))
