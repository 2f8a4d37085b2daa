"""Calls of the ops that have native kernels: small ones drawn from a seed, and full-size ones."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from burnjax import ops
from burnjax.ops._internal import (
    grouped_linear,
    grouped_quantized_linear,
    gru_steps,
    linear_transposed,
    lora_linear,
    lstm_steps,
    quantized_linear,
    short_conv,
)


class Case(NamedTuple):
    function: Callable
    inputs: list
    force: tuple = ("native",)


def _normal(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _size(rng, most):
    """As often a few as many, so that every remainder of a vector and a tile turns up."""
    return round(np.exp(rng.uniform(0, np.log(most))))


def conv(rng, algorithm, x, weight, transposed=False, offset=0, **options):
    op = getattr(ops, f"conv{'_transpose' * transposed}{len(x) - 2}d")
    x, weight = _normal(rng, x, weight)
    return Case(functools.partial(op, **options), [x + offset, weight], (f"{algorithm}_native",))


def _drawn_conv(algorithm, rng):
    dims = {"winograd": 2, "depthwise": rng.integers(1, 3), "direct": rng.integers(1, 4)}[algorithm]
    kernel, stride, dilation = rng.integers(1, [[5], [4], [3]], (3, dims))
    groups, inputs, outputs = int(rng.choice([1, 1, 2, 3])), _size(rng, 70), _size(rng, 150)
    if algorithm == "winograd":
        groups, kernel, stride, dilation = 1, np.full(2, 3), np.ones(2, int), np.ones(2, int)
    elif algorithm == "depthwise":
        groups, inputs, outputs = outputs + 1, 1, 1
    padding = rng.integers(0, 4, (dims, 2))
    size = np.maximum(dilation * (kernel - 1) + 1 - padding.sum(1), 1)
    size += [_size(rng, {1: 300, 2: 30, 3: 6}[dims]) - 1 for _ in range(dims)]
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    if transposed := rng.random() < 0.25:
        options["padding_out"], size = rng.integers(0, 3, dims), size + padding.sum(1)
    x = _size(rng, 9), groups * (outputs if transposed else inputs), *size
    options = {name: value.tolist() for name, value in options.items()}
    weight = groups * outputs, inputs, *kernel
    return conv(rng, algorithm, x, weight, transposed, groups=groups, **options)


def matmul(rng, rows, depth, columns):
    return Case(ops.linear, _normal(rng, (rows, depth), (depth, columns), (columns,)))


def _drawn_matmul(rng):
    return matmul(rng, *(1 + _size(rng, 1500) for _ in range(3)))


def lora(rng, rows, depth, columns, rank, is_transposed):
    weight = (columns, depth) if is_transposed else (depth, columns)
    inputs = _normal(rng, (rows, depth), weight, (depth, rank), (rank, columns))
    return Case(functools.partial(lora_linear, is_transposed=is_transposed), inputs)


def _drawn_lora(rng):
    sizes = [1 + _size(rng, most) for most in (1500, 1000, 1000, 40)]
    return lora(rng, *sizes, bool(rng.random() < 0.5))


def gemv(rng, rows, depth, columns):
    inputs = _normal(rng, (rows, depth), (columns, depth), (columns,))
    return Case(linear_transposed, inputs, ("decoding_native",))


def quantized(rng, bits, rows, blocks, size, columns, rank=None):
    """With a rank, even 0, it is for the product of many rows."""
    data = rng.integers(0, 256, (columns, blocks, size), np.uint8).view("i1" if bits == 8 else "u1")
    inputs = _normal(rng, (rows, blocks * size * 8 // bits), (columns, blocks))
    if rank:
        inputs += _normal(rng, (inputs[0].shape[1], rank), (rank, columns))
    force = ("native",) if rank is not None else ("decoding_native",)
    return Case(lambda x, *floats: quantized_linear(x, data, *floats), inputs, force)


def _drawn_quantized(bits, rng):
    return quantized(rng, bits, _size(rng, 40), _size(rng, 9), 16 * _size(rng, 9), _size(rng, 300))


def _drawn_qlora(rng):
    sizes = _size(rng, 700), _size(rng, 20), 16 * _size(rng, 9), 1 + _size(rng, 700)
    return quantized(rng, int(rng.choice([4, 8])), *sizes, _size(rng, 20) - 1)


def _group_sizes(rng, rows, groups):
    """Uneven, often with empty groups and with rows of none."""
    sizes = np.int32(rng.multinomial(rows - 1, rng.dirichlet([0.7] * groups + [0.1]))[:-1])
    sizes[groups // 2] += 1
    return sizes


def grouped(rng, rows, groups, depth, columns, is_transposed):
    weight = (groups, columns, depth) if is_transposed else (groups, depth, columns)
    options = {"sizes": _group_sizes(rng, rows, groups), "is_transposed": is_transposed}
    return Case(functools.partial(grouped_linear, **options), _normal(rng, (rows, depth), weight))


def _drawn_grouped(rng):
    sizes = [1 + _size(rng, most) for most in (2000, 12, 600, 600)]
    return grouped(rng, *sizes, bool(rng.random() < 0.5))


def _drawn_grouped_quantized(bits, rng):
    rows, *shape = (_size(rng, most) for most in (400, 6, 150, 5, 4))
    data = rng.integers(0, 256, (*shape[:3], 16 * shape[3]), np.uint8)
    data, sizes = data.view("i1" if bits == 8 else "u1"), _group_sizes(rng, rows, shape[0])
    inputs = _normal(rng, (rows, data[0, 0].size * 8 // bits), shape[:3])
    return Case(
        lambda x, scale: grouped_quantized_linear(x, data, scale, sizes), inputs, ("*native",)
    )


def _drawn_max_pool(rng):
    kernel, stride, dilation = rng.integers(1, [[5], [4], [3]], (3, 2))
    size = dilation * kernel + [_size(rng, 20), _size(rng, 20)]
    (x,) = _normal(rng, (_size(rng, 5), _size(rng, 70), *size))
    sliding = (each.tolist() for each in (kernel, stride, kernel // 2, dilation))
    options = dict(zip(["kernel_size", "stride", "padding", "dilation"], sliding, strict=True))
    pool = functools.partial(ops.max_pool2d, **options, ceil_mode=rng.random() < 0.5)
    # With many ties, and no -inf from a window of padding alone.
    return Case(lambda x: ops.clamp_min(pool(x), -9), [x.round()])


def batch_norm(rng, shape, rows=None, offset=0):
    x, gamma, beta = _normal(rng, shape, shape[1:2], shape[1:2])
    return Case(functools.partial(ops.batch_norm, rows=rows), [x + offset, gamma, beta])


def _drawn_batch_norm(rng):
    shape = 7 + _size(rng, 90), _size(rng, 150), *(_size(rng, 12) for _ in range(rng.integers(3)))
    rows = rng.permutation(shape[0]) >= shape[0] // 3 if rng.random() < 0.5 else None
    return batch_norm(rng, shape, rows, offset=rng.choice([0, 1000]).item())


def layer_norm(rng, op, shape, offset=0):
    x, *vectors = _normal(rng, shape, shape[-1:], shape[-1:])
    if op == "group_norm":
        return Case(lambda x: ops.group_norm(x, 1), [x + offset])
    return Case(getattr(ops, op), [x + offset, *vectors[: 1 + (op == "layer_norm")]])


def _drawn_layer_norm(rng):
    op = rng.choice(["layer_norm", "layer_norm", "rms_norm", "group_norm"])
    shape = _size(rng, 9), _size(rng, 40), 3 + _size(rng, 1500)
    return layer_norm(rng, op, shape, offset=rng.choice([0, 1000]).item())


def attention(rng, batch, heads, key_heads, queries, keys, width, value_width, **options):
    shapes = [(heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)]
    function = functools.partial(ops.attention, dropout_key=jax.random.key(1), **options)
    return Case(function, _normal(rng, *((batch, *shape) for shape in shapes)))


def _drawn_attention(rng):
    batch, key_heads, group = rng.integers(1, 4, 3).tolist()
    queries, keys = _size(rng, 600), 2 + _size(rng, 300)
    options = {"is_causal": rng.random() < 0.4, "quiet_softmax": rng.random() < 0.3}
    options["dropout"] = rng.choice([0, 0.25]).item()
    if rng.random() < 0.4:
        options["window"] = 1 + _size(rng, 200)  # With one key, two gradients are exactly 0.
    if rng.random() < 0.3:
        queries, options["segment_ids"] = keys, (rng.random((batch, keys)) < 0.02).cumsum(1) % 2
    if (kind := rng.integers(3)) == 1:
        options["mask"] = np.arange(keys) >= rng.integers(0, keys + 1, (batch, 1, 1, 1))
    elif kind == 2:
        shape = np.where(rng.random(4) < 0.7, (batch, key_heads * group, queries, keys), 1)
        options["mask"] = rng.random(shape) < 0.4
    sizes = batch, key_heads * group, key_heads, queries, keys, _size(rng, 80), _size(rng, 80)
    return attention(rng, *sizes, **options)


def _drawn_decoding_attention(rng):
    case = _drawn_attention(rng)
    function = functools.partial(case.function, dropout=0, quiet_softmax=False)
    return Case(function, case.inputs, ("decoding_native",))


def linear_loss(rng, rows, features, classes, has_bias=True, offset=0, **options):
    x, weight, bias = _normal(rng, (rows, features), (features, classes), (classes,))
    targets = rng.integers(0, classes, rows)

    def loss(x, weight, bias=None):
        return ops.linear_cross_entropy(x, weight, targets, bias, **options)

    inputs = [x, weight * features**-0.5, bias + offset][: 2 + has_bias]
    return Case(loss, inputs, ("native", "precomputed_grads"))


def _drawn_linear_loss(rng):
    sizes = 1 + _size(rng, 700), _size(rng, 300), 2 + _size(rng, 1500)
    return linear_loss(rng, *sizes, rng.random() < 0.5, pad_tokens=[1], smoothing=0.125)


def recurrent(rng, op, steps, batch, width, is_real=None, reverse=False):
    gates, states = (4, 2) if op == "lstm" else (3, 1)
    shapes = [(steps, batch, gates * width), (width, gates * width), (gates * width,)]
    inputs = _normal(rng, *shapes, *[(batch, width)] * states)
    inputs[1] *= width**-0.5
    run = lstm_steps if op == "lstm" else gru_steps
    return Case(lambda *arrays: tuple(run(*arrays, is_real, reverse=reverse)), inputs)


def _drawn_recurrent(op, rng):
    steps, batch = _size(rng, 12), _size(rng, 20)
    is_real = rng.random((steps, batch, 1)) < 0.7 if rng.random() < 0.5 else None
    return recurrent(rng, op, steps, batch, _size(rng, 150), is_real, bool(rng.random() < 0.5))


def delta_rule(rng, batch, steps, key_heads, heads, d_key, d_value, has_state=False, **options):
    keys, values = (batch, steps, key_heads, d_key), (batch, steps, heads, d_value)
    q, k, v, state = _normal(rng, keys, keys, values, (batch, heads, d_key, d_value))
    g, beta = rng.random((2, batch, steps, heads), np.float32)
    inputs = [q, k / (2 * d_key**0.5), v, -(g**8), beta, state][: 5 + has_state]
    return Case(functools.partial(ops.gated_delta_rule, **options), inputs)


def _drawn_delta_rule(rng):
    batch, key_heads, group = rng.integers(1, 4, 3).tolist()
    steps, options = 2 + _size(rng, 200), {"normalize_qk": rng.random() < 0.5}
    if rng.random() < 0.5:
        options["segment_ids"] = (rng.random((batch, steps)) < 0.05).cumsum(1)
    sizes = batch, steps, key_heads, key_heads * group, 1 + _size(rng, 140), _size(rng, 140)
    return delta_rule(rng, *sizes, rng.random() < 0.5, **options)


def causal_conv(rng, batch, steps, channels, size, is_packed):
    positions = rng.integers(0, 2 * size, (batch, steps), np.int32) if is_packed else None
    inputs = _normal(rng, (batch, steps, channels), (size, channels))
    return Case(lambda x, weight: short_conv(x, weight, positions), inputs)


def _drawn_causal_conv(rng):
    # With several channels, since a lone gradient may be a sum that cancels.
    sizes = _size(rng, 4), _size(rng, 200), 2 + _size(rng, 1200), _size(rng, 6)
    return causal_conv(rng, *sizes, rng.random() < 0.5)


DRAWN = {
    **{name: functools.partial(_drawn_conv, name) for name in ("direct", "winograd", "depthwise")},
    "matmul": _drawn_matmul,
    "lora": _drawn_lora,
    "qlora": _drawn_qlora,
    "gemv": lambda rng: gemv(rng, _size(rng, 128), _size(rng, 700), 1 + _size(rng, 700)),
    **{f"{bits} bits": functools.partial(_drawn_quantized, bits) for bits in (8, 4)},
    "grouped": _drawn_grouped,
    **{f"grouped, {x} bits": functools.partial(_drawn_grouped_quantized, x) for x in (8, 4)},
    "decoding_attention": _drawn_decoding_attention,
    "max_pool": _drawn_max_pool,
    "batch_norm": _drawn_batch_norm,
    "layer_norm": _drawn_layer_norm,
    "attention": _drawn_attention,
    "linear_loss": _drawn_linear_loss,
    "delta_rule": _drawn_delta_rule,
    "short_conv": _drawn_causal_conv,
    **{name: functools.partial(_drawn_recurrent, name) for name in ("lstm", "gru")},
}

_PADDED = np.arange(128) >= np.linspace(40, 128, 8)[:, None, None, None]
_PACKED = {
    "segment_ids": np.arange(4000).reshape(2, -1) ** 2 // 10**6,
    "window": 300,
    "is_causal": True,
}
_SAME, _LARGE = {"padding": 1}, {"offset": 1000}

# The benchmark's layers, and shapes that reach each kernel's other schedules.
FULL_SIZE = {
    "matmul": lambda r: matmul(r, 3136, 192, 768),
    "deep matmul": lambda r: matmul(r, 64, 11616, 32),
    "lora": lambda r: lora(r, 1031, 577, 1543, 8, True),
    "lora, few rows": lambda r: lora(r, 200, 1543, 577, 19, False),
    "grouped": lambda r: grouped(r, 3001, 9, 577, 301, True),
    "gemv": lambda r: gemv(r, 1, 576, 49152),
    "8 bits": lambda r: quantized(r, 8, 3, 1, 1536, 576),
    "4 bits": lambda r: quantized(r, 4, 1, 18, 16, 1536),
    "prefill": lambda r: gemv(r, 37, 1543, 577),
    "qlora": lambda r: quantized(r, 4, 1031, 18, 16, 1543, 8),
    "many tiles": lambda r: conv(r, "winograd", (32, 64, 32, 32), (64, 64, 3, 3), **_SAME),
    "few tiles": lambda r: conv(r, "winograd", (32, 512, 4, 4), (512, 512, 3, 3), **_SAME),
    "winograd, offset": lambda r: conv(r, "winograd", (13, 88, 19, 19), (88, 88, 3, 3), **_LARGE),
    "strided": lambda r: conv(r, "direct", (8, 256, 8, 8), (512, 256, 3, 3), stride=2, **_SAME),
    "1x1": lambda r: conv(r, "direct", (16, 16, 48, 48), (96, 16, 1, 1), **_LARGE),
    "few pixels": lambda r: conv(
        r, "direct", (1, 130, 14, 14), (515, 130, 3, 3), stride=2, **_SAME
    ),
    "one image": lambda r: conv(r, "winograd", (1, 40, 28, 28), (60, 40, 3, 3), **_SAME),
    "max_pool": lambda r: Case(lambda x: ops.max_pool2d(x, 3, 2), _normal(r, (1, 67, 57, 57))),
    "few channels": lambda r: conv(r, "direct", (1, 3, 224, 224), (64, 3, 7, 7), stride=2),
    "depthwise": lambda r: conv(
        r, "depthwise", (16, 96, 48, 48), (96, 1, 3, 3), groups=96, **_SAME, **_LARGE
    ),
    "batch_norm": lambda r: batch_norm(r, (32, 64, 56, 56), **_LARGE),
    "layer_norm": lambda r: layer_norm(r, "layer_norm", (16, 512, 768), **_LARGE),
    "group_norm": lambda r: layer_norm(r, "group_norm", (2, 64, 50176), **_LARGE),
    "causal attention": lambda r: attention(r, 1, 2, 2, 4096, 4096, 64, 64, is_causal=True),
    "packed attention": lambda r: attention(r, 2, 4, 2, 2000, 2000, 64, 64, **_PACKED),
    "padded keys": lambda r: attention(r, 8, 4, 2, 128, 128, 64, 64, mask=_PADDED, dropout=0.25),
    "linear_loss": lambda r: linear_loss(r, 1031, 256, 16384, offset=30),
    "delta_rule": lambda r: delta_rule(r, 1, 1000, 2, 4, 128, 128, normalize_qk=True),
    "short_conv": lambda r: causal_conv(r, 2, 1000, 1536, 4, True),
    "lstm": lambda r: recurrent(r, "lstm", 128, 32, 256),
    "gru": lambda r: recurrent(r, "gru", 128, 32, 256),
}
