"""Flash attention in Triton: both passes, and decoding over the filled part of a KV cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from burnjax.core import Backend
from burnjax.ops.backends.xla.cuda import attention_tiles
from burnjax.ops.backends.xla.cuda.launch import (
    blocks,
    can_run,
    dot_precision,
    launch,
    power_of_two,
)
from burnjax.ops.backends.xla.partitioning import Split
from burnjax.ops.base.dropout_mask import row_and_column_hashes
from burnjax.ops.base.kernels.attention import AttentionGrads, AttentionInputs, AttentionOutputs
from burnjax.ops.base.kernels.kernel import block_size
from burnjax.ops.base.shapes import unbroadcast

SPLIT = Split("rh..", "rh..")
MAX_DECODING_QUERIES = 4
_MAX_WIDTH, _MAX_DECODING_ROWS = 256, 16
_PROGRAMS_TO_FILL_A_CARD, _MIN_KEYS_PER_SPLIT = 256, 128


@dataclasses.dataclass(frozen=True)
class Constants:
    """What the kernels are compiled for."""

    queries: int  # In a block, as are the keys.
    keys: int
    d_key: int
    d_value: int
    padded_key: int  # To a power of two.
    padded_value: int
    group: int  # Query heads for each key head.
    scale: float
    quiet: bool
    precision: str
    has_heads_first: bool
    mask_dims: int  # A bit for each dim that is not broadcast.
    bias_dims: int
    packed: int = 1  # Query heads in one block, which then read their keys once.
    is_split: bool = False


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    if not can_run(inputs.query, inputs.key, inputs.value):
        return False
    return max(inputs.key.shape[3], inputs.value.shape[3]) <= _MAX_WIDTH


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    """Exact float32 products cannot use the tensor cores, and cuBLAS is better at those."""
    return dot_precision(inputs.query) == "tf32"


def supports_decoding(inputs: AttentionInputs) -> bool:
    is_short = supports(inputs) and inputs.query.shape[2] <= MAX_DECODING_QUERIES
    return is_short and not inputs.options.quiet


def fwd(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    constants, options = _constants(backend, "forward", inputs)
    y, row_max, row_sum = _forward(inputs, constants, 1, inputs.query.dtype, options)
    return AttentionOutputs(y[0], row_max[0], row_sum[0])


def decode(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    """Few queries would leave most of the card idle, so several programs share a row's keys."""
    constants, options = _constants(backend, "decode", inputs)
    (batch, heads, queries), group = inputs.query.shape[:3], constants.group
    packed = group if group * queries <= _MAX_DECODING_ROWS else 1
    splits = min(
        blocks(_PROGRAMS_TO_FILL_A_CARD, batch * heads // packed),
        blocks(inputs.key.shape[2], block_size(backend, _MIN_KEYS_PER_SPLIT)),
    )
    constants = dataclasses.replace(constants, packed=packed, is_split=True)
    contexts, maxima, totals = _forward(inputs, constants, splits, jnp.float32, options)
    row_max = jnp.where(maxima.max(0) == -jnp.inf, 0, maxima.max(0))
    rescale = jnp.exp(maxima - row_max)
    row_sum = (totals * rescale).sum(0)
    row_sum = jnp.where(row_sum == 0, 1, row_sum)
    y = (contexts * rescale).sum(0) / row_sum
    return AttentionOutputs(y.astype(inputs.query.dtype), row_max, row_sum)


def _forward(
    inputs: AttentionInputs, constants: Constants, splits: int, dtype: Any, options: Any
) -> tuple[Array, Array, Array]:
    (batch, heads, queries), packed = inputs.query.shape[:3], constants.packed
    statistic = ShapeDtypeStruct((splits, batch, heads, queries, 1), jnp.float32)
    context = ShapeDtypeStruct((splits, batch, queries, heads, constants.d_value), dtype)
    found = launch(
        "attention.forward",
        (batch * heads // packed * blocks(queries * packed, constants.queries), splits),
        _arguments(inputs) | {"unmasked": _unmasked(inputs), "batches": batch, "C": constants},
        {"y": context, "row_max": statistic, "row_sum": statistic},
        **options,
    )
    return found["y"].swapaxes(2, 3), found["row_max"], found["row_sum"]


def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
    (batch, heads, queries), (key_heads, keys) = inputs.query.shape[:3], inputs.key.shape[1:3]
    shared = _arguments(inputs)
    shared |= {"row_max": saved.row_max, "row_scale": 1 / saved.row_sum, "dy": dy.swapaxes(1, 2)}
    statistic = ShapeDtypeStruct((batch, heads, queries), jnp.float32)

    constants, options = _constants(backend, "query_grad", inputs)
    by_query = launch(
        "attention.query_grad",
        (batch * heads * blocks(queries, constants.queries),),
        shared | {"unmasked": _unmasked(inputs), "y": saved.y.swapaxes(1, 2), "C": constants},
        {
            "dquery": _like(shared["query"]),
            "deltas": statistic,
            "dsoftcap": None if inputs.softcap is None else statistic,
        },
        **options,
    )
    shared["deltas"] = by_query["deltas"]

    constants, options = _constants(backend, "key_value_grads", inputs)
    by_key = launch(
        "attention.key_value_grads",
        (batch * key_heads * blocks(keys, constants.keys),),
        shared | {"spans": _query_spans(inputs, constants), "C": constants},
        {"dkey": _like(shared["key"]), "dvalue": _like(shared["value"])},
        **options,
    )
    return AttentionGrads(
        by_query["dquery"].swapaxes(1, 2),
        _in_key_layout(inputs, by_key["dkey"]),
        _in_key_layout(inputs, by_key["dvalue"]),
        None if inputs.bias is None else _bias_grad(backend, inputs, inputs.bias.shape, shared),
        None if inputs.softcap is None else by_query["dsoftcap"].sum(),
    )


def _bias_grad(
    backend: Backend, inputs: AttentionInputs, shape: tuple[int, ...], shared: dict[str, Any]
) -> Array:
    """XLA drops this launch if nothing reads the gradient."""
    constants, options = _constants(backend, "bias_grad", inputs)
    rows = blocks(inputs.query.shape[2], constants.queries)
    columns = blocks(inputs.key.shape[2], constants.keys)
    parts = (
        *shape[:2],
        rows if shape[2] == 1 else shape[2],
        columns if shape[3] == 1 else shape[3],
    )
    found = launch(
        "attention.bias_grad",
        (shape[0] * shape[1] * rows * columns,),
        shared | {"batches": len(inputs.query), "C": constants},
        {"dbias": ShapeDtypeStruct(parts, jnp.float32)},
        **options,
    )
    return unbroadcast(found["dbias"], shape)


def _constants(backend: Backend, kernel: str, inputs: AttentionInputs) -> tuple[Constants, Any]:
    """Return them, and the options of the launch."""
    widths = inputs.key.shape[3], inputs.value.shape[3]
    padded_key, padded_value = map(power_of_two, widths)
    tile = attention_tiles.choose(kernel, inputs, max(padded_key, padded_value))
    constants = Constants(
        power_of_two(block_size(backend, tile.queries)),
        power_of_two(block_size(backend, tile.keys)),
        *widths,
        padded_key,
        padded_value,
        group=inputs.query.shape[1] // inputs.key.shape[1],
        scale=inputs.options.scale,
        quiet=inputs.options.quiet,
        precision=dot_precision(inputs.query),
        has_heads_first=_has_heads_first(inputs),
        mask_dims=_dims(inputs.mask),
        bias_dims=_dims(inputs.bias),
    )
    return constants, {"warps": tile.warps, "stages": tile.stages}


def _dims(x: Array | None) -> int:
    return 0 if x is None else sum(1 << dim for dim, size in enumerate(x.shape) if size > 1)


def _has_heads_first(inputs: AttentionInputs) -> bool:
    """A KV cache has. In self-attention, a swap undoes the layer's own, and XLA drops both."""
    return bool(inputs.query.shape[2] != inputs.key.shape[2])


def _in_key_layout(inputs: AttentionInputs, x: Array) -> Array:
    return x if _has_heads_first(inputs) else x.swapaxes(1, 2)


def _like(x: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(x.shape, x.dtype)


def _arguments(inputs: AttentionInputs) -> dict[str, Any]:
    """Those that all four kernels take."""
    row_hashes, column_hashes, prob = None, None, None
    if inputs.dropout_key is not None and inputs.row is not None:
        hashes = row_and_column_hashes(inputs.dropout_key, inputs.row, inputs.column)
        (row_hashes, column_hashes), prob = hashes, inputs.prob.astype(jnp.float32)
    starts, ends = _ranges(inputs)
    return {
        "query": inputs.query.swapaxes(1, 2),
        "key": _in_key_layout(inputs, inputs.key),
        "value": _in_key_layout(inputs, inputs.value),
        "bias": inputs.bias,
        "softcap": inputs.softcap,
        "mask": inputs.mask,
        "starts": starts,
        "ends": ends,
        "row_hashes": row_hashes,
        "column_hashes": column_hashes,
        "prob": prob,
        "heads": inputs.query.shape[1],
        "queries": inputs.query.shape[2],
        "keys": inputs.key.shape[2],
    }


def _ranges(inputs: AttentionInputs) -> tuple[Array, Array]:
    """Return each query's start and end, as `[batch, queries]`, within the keys."""
    shape, keys = (len(inputs.query), inputs.query.shape[2]), inputs.key.shape[2]
    if inputs.start is None or inputs.end is None:
        return jnp.zeros(shape, jnp.int32), jnp.full(shape, keys, jnp.int32)
    start, end = (x[:, 0, :, 0].clip(0, keys).astype(jnp.int32) for x in (inputs.start, inputs.end))
    return jnp.broadcast_to(start, shape), jnp.broadcast_to(end, shape)


def _unmasked(inputs: AttentionInputs) -> Array | None:
    """Return `[batch, 2]`: a range of keys in which the mask need not be read."""
    if inputs.mask is None:
        return None
    batch, keys = len(inputs.query), inputs.key.shape[2]
    if inputs.mask.shape[1:] != (1, 1, keys):
        return jnp.zeros((batch, 2), jnp.int32)
    hidden, at = inputs.mask[:, 0, 0], jnp.arange(keys, dtype=jnp.int32)
    start = jnp.where(hidden, keys, at).min(1)
    end = jnp.where(hidden & (at > start[:, None]), at, keys).min(1)
    return jnp.broadcast_to(jnp.stack([start, end], 1), (batch, 2))


def _query_spans(inputs: AttentionInputs, constants: Constants) -> Array:
    """For each block of keys: the blocks of queries that see some of it, and that see it all."""
    start, end = (
        jnp.pad(x, [(0, 0), (0, -x.shape[1] % constants.queries)]).reshape(
            len(x), 1, -1, constants.queries
        )
        for x in _ranges(inputs)
    )
    keys, is_empty = inputs.key.shape[2], start >= end
    first = jnp.arange(0, keys, constants.keys, dtype=jnp.int32)[:, None]
    last = first + constants.keys
    lowest, highest = jnp.where(is_empty, keys, start).min(3), jnp.where(is_empty, 0, end).max(3)
    sees_some = (lowest < last) & (highest > first)
    sees_all = (start.max(3) <= first) & (end.min(3) >= last)
    if (unmasked := _unmasked(inputs)) is not None:
        sees_all &= (unmasked[:, :1, None] <= first) & (unmasked[:, 1:, None] >= last)
    whole_from, whole_to = _hull(sees_all)
    has_gaps = sees_all.sum(2) < whole_to - whole_from
    return jnp.stack([*_hull(sees_some), whole_from, jnp.where(has_gaps, 0, whole_to)], 2)


def _hull(flags: Array) -> tuple[Array, Array]:
    at = jax.lax.iota(jnp.int32, flags.shape[-1])
    return jnp.where(flags, at, len(at)).min(-1), jnp.where(flags, at + 1, 0).max(-1)
