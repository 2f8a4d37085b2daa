"""For each differentiable op, a strategy that draws a call: a function and its float inputs."""

import functools
import math

import jax
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from burnjax import ops

CASES = {}


def case(*names):
    def register(draw_call):
        for name in names:
            CASES[name] = st.composite(draw_call)(getattr(ops, name))
        return draw_call

    return register


def generator(draw):
    return np.random.default_rng(draw(st.integers(0, 2**16)))


def values(draw, *shape):
    """Distinct values away from 0, so that no finite difference crosses a kink or a tie."""
    size = math.prod(shape)
    return ((generator(draw).permutation(size) - size // 2 + 0.3) * 4 / max(size, 1)).reshape(shape)


def shapes(min_rank=0, max_rank=4, min_side=0):
    sides = st.sampled_from([side for side in (3, 2, 1, 4, 5, 0) if side >= min_side])
    return st.lists(sides, min_size=min_rank, max_size=max_rank).map(tuple)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def window_options(draw, max_dilation=2):
    kernel, dilation = draw(pairs(1, 3)), draw(pairs(1, max_dilation))
    size = [
        d * (k - 1) + 1 + draw(st.integers(0, 4)) for k, d in zip(kernel, dilation, strict=True)
    ]
    padding = [draw(pairs(0, k - 1)) for k in kernel]
    return size, kernel, {"stride": draw(pairs(1, 3)), "padding": padding, "dilation": dilation}


@case("relu", "gelu", "sum")
def unary(draw, op):
    return op, [values(draw, *draw(shapes()))]


@case("mean")
def nonempty(draw, op):
    return op, [values(draw, *draw(shapes(min_side=1)))]


@case("softmax", "log_softmax", "flatten")
def along_a_dim(draw, op):
    shape = draw(shapes(min_rank=1, min_side=1))
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    return lambda x: op(x, dim), [values(draw, *shape)]


@case("reshape")
def reshape(draw, op):
    shape = draw(shapes(min_side=1))
    return lambda x: op(x, (-1, *shape[:0:-1])), [values(draw, *shape)]


@case("dropout")
def dropout(draw, op):
    seed, prob = draw(st.integers(0, 9)), draw(st.sampled_from([0.3, 0.5, 0.0, 1.0]))
    return lambda x: op(jax.random.key(seed), x, prob), [values(draw, *draw(shapes()))]


@case("linear")
def linear(draw, op):
    shape, outputs = draw(shapes(min_rank=1)), draw(st.integers(1, 4))
    inputs = [values(draw, *shape), values(draw, shape[-1], outputs), values(draw, outputs)]
    return op, inputs[: draw(st.integers(2, 3))]


@case("conv2d")
def conv2d(draw, op):
    size, kernel, options = window_options(draw)
    options["padding"] = draw(st.tuples(pairs(0, 3), pairs(0, 3)))
    groups, (each_in, each_out) = draw(st.sampled_from([1, 1, 2, 3])), draw(pairs(1, 3))
    inputs = [
        values(draw, draw(st.sampled_from([2, 3, 1, 0])), groups * each_in, *size),
        values(draw, groups * each_out, each_in, *kernel),
        values(draw, groups * each_out),
    ]
    return functools.partial(op, groups=groups, **options), inputs[: draw(st.integers(2, 3))]


@case("max_pool2d", "avg_pool2d")
def pool(draw, op):
    size, kernel, options = window_options(draw, max_dilation=2 if op is ops.max_pool2d else 1)
    options["ceil_mode"] = draw(st.booleans())
    if draw(st.booleans()):
        options["stride"] = None
    if op is ops.avg_pool2d:
        del options["dilation"]
        options["count_include_pad"] = draw(st.booleans())
    function = functools.partial(op, kernel_size=kernel, **options)
    x = values(draw, *draw(shapes(2, 2)), *size)
    if op is ops.max_pool2d:  # A window of nothing but padding gives -inf.
        assume(np.isfinite(function(x)).all())
    return function, [x]


@case("adaptive_avg_pool2d")
def adaptive_pool(draw, op):
    bins = draw(pairs(1, 5))
    return lambda x: op(x, bins), [values(draw, *draw(shapes(2, 2)), *draw(pairs(1, 7)))]


@case("batch_norm")
def batch_norm(draw, op):
    batch, channels, rest = draw(st.integers(4, 6)), draw(st.integers(1, 3)), draw(shapes(0, 2, 1))
    rows = generator(draw).permutation(batch) < 3 if draw(st.booleans()) else None
    inputs = [values(draw, batch, channels, *rest), values(draw, channels), values(draw, channels)]
    return functools.partial(op, epsilon=0.1, rows=rows), inputs


@case("cross_entropy")
def cross_entropy(draw, op):
    rows, classes = draw(shapes(0, 2)), draw(st.integers(1, 5))
    pads = draw(st.sampled_from([(), (0,), (-1, 1)]))
    targets = generator(draw).choice([*range(classes), *pads], rows).astype(np.int32)
    reduction = draw(st.sampled_from(["mean", "none", "sum"]))

    def loss(logits, smoothing=0.0, weights=None):
        options = {"weights": weights, "smoothing": smoothing, "pad_tokens": pads}
        return op(logits, targets, reduction=reduction, **options)

    inputs = [values(draw, *rows, classes), np.array(0.2), values(draw, classes) + 3]
    return loss, inputs[: draw(st.integers(1, 3))]
