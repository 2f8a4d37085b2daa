"""Kinks, ties, zeros, NaNs, integers and bad indices: what generated floats do not reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import burnjax as bj
from burnjax import extend, ops
from burnjax.testing.assertions import value_and_gradients
from tests.helpers import BACKENDS, assert_trees_close, normal


@pytest.fixture(autouse=True, params=BACKENDS)
def backend(request):
    with bj.backend(request.param):
        yield request.param


def gradients(function, *inputs):
    inputs = [jnp.asarray(x, float) for x in inputs]
    return jax.jit(jax.grad(lambda *x: function(*x).sum(), range(len(inputs))))(*inputs)


def test_a_broadcast_input_gets_the_sum_of_its_gradients():
    upstream = jnp.array([[1.0, 2, 3], [4, 5, 6]])
    dx, dy = gradients(lambda x, y: ops.add(x, y) * upstream, [[1], [2]], [[10, 20, 30]])
    assert (dx.tolist(), dy.tolist()) == ([[6], [15]], [[5, 7, 9]])


SLOPES = {
    "abs": (ops.abs, [-1, 0], [-1, 0]),
    "leaky_relu": (lambda x: ops.leaky_relu(x, 0.5), [-1, 0], [0.5, 1]),
    "clamp": (lambda x: ops.clamp(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "max": (ops.max, [1, 3, 3], [0, 1, 0]),
    "min_dim": (lambda x: ops.min_dim(x, 0), [1, 1, 3], [1, 0, 0]),
    "max_pair": (lambda x: ops.max_pair(x[0], x[1]), [2, 2], [1, 0]),
    "cummax": (lambda x: ops.cummax(x, 0), [2, 2, 1], [1, 2, 0]),
    "prod_dim": (
        lambda x: ops.prod_dim(x, 1),
        [[5, 0, -2], [0, 7, 0], [1, -3, 2]],
        [[0, -10, 0], [0, 0, 0], [-6, 2, -3]],
    ),
    "cumprod": (lambda x: ops.cumprod(x, 0), [2, 0, 3], [1, 8, 0]),
    "powf": (lambda x: ops.powf(x[:2], x[2:]), [0, 0, 2, 1], [0, 1, 0, 0]),
    "square": (lambda x: ops.powf_scalar(x, 2), [-3, 0], [-6, 0]),
    "l2_norm": (lambda x: ops.l2_norm(x, 0), [0, 0], [0, 0]),
    "huge l2_norm": (lambda x: ops.l2_norm(x, 0), [3e30, 4e30], [0.6, 0.8]),
    "vector_norm": (lambda x: ops.vector_norm(x, 0.5, 0), [0, 4], [0, 1]),
    "cosine": (lambda x: ops.cosine_similarity(x[:2], x[2:], 0), [0, 0, 0, 0], [0, 0, 0, 0]),
    "softplus": (ops.softplus, [-1e4, 0, 1e4], [0, 0.5, 1]),
    "mish": (ops.mish, [-1e4, 1e4], [0, 1]),
    "elu": (ops.elu, [-1e4, 1e4], [0, 1]),
    "detach": (lambda x: ops.detach(x) * x, [3], [3]),
}


@pytest.mark.parametrize("name", SLOPES)
def test_the_gradient_at_a_special_point(name):
    function, x, expected = SLOPES[name]
    assert_allclose(gradients(function, x)[0], expected, rtol=1e-6)


VALUES = {
    "argmax": (lambda x: ops.argmax(x, 0), [1, nan, inf, nan], [1]),
    "argmin": (lambda x: ops.argmin(x, 0), [1, nan, -inf, nan], [1]),
    "cummin": (lambda x: ops.cummin(x, 0), [2, 1, nan, 0], [2, 1, nan, nan]),
    "max_pair": (lambda x: ops.max_pair(x, x[::-1]), [nan, 1], [nan, nan]),
    "clamp": (lambda x: ops.clamp(x, 0, 1), [nan, inf], [nan, 1]),
    "sign": (ops.sign, [nan, -inf, 0], [nan, -1, 0]),
    "sort": (lambda x: ops.sort(x, 0), [nan, inf, 1], [1, inf, nan]),
    "descending": (lambda x: ops.argsort_descending(x, 0), [nan, 1, 2, 1], [2, 1, 3, 0]),
    "extreme integers": (lambda x: ops.argmin(x, 0), [0, -(2**31)], [1]),
    "round": (ops.round, [0.5, 1.5, -2.5], [0, 2, -2]),
    "remainder": (lambda x: ops.remainder_scalar(x, -3), [7, -7], [-2, -1]),
    "fmod": (lambda x: ops.fmod_scalar(x, -3), [7, -7], [1, -1]),
    "div": (lambda x: ops.div(x, x[::-1]), [-7, 0, 2], [-3, 0, 0]),
    "powf": (lambda x: ops.powf_scalar(x, -1), [2, 1, -1], [0, 1, -1]),
    "shift": (lambda x: ops.bitwise_left_shift(1, x), [-1, 3, 32, 65], [0, 8, 0, 0]),
    "fraction": (lambda x: ops.greater_equal_elem(x, 2.5), [2, 3], [False, True]),
    "beyond a byte": (lambda x: ops.lower_elem(x.astype("uint8"), 256), [0, 255], [True, True]),
    "roll": (lambda x: ops.roll(x, 1, 0), [1, 2, 3], [2, 3, 1]),
    "tuple range": (lambda x: ops.slice(x, [(0, 5, -2)]), range(6), [4, 2, 0]),
    "python slice": (lambda x: ops.slice(x, [slice(5, 0, -2)]), range(6), [5, 3, 1]),
    "threshold": (lambda x: ops.threshold(x, 1, 7), [nan, 1, 2], [nan, 7, 2]),
    "quiet_softmax": (
        lambda x: ops.quiet_softmax(x, 1),
        [[1e30], [-1e30], [-inf]],
        [[1], [0], [0]],
    ),
    "log_sigmoid": (ops.log_sigmoid, [-1e4, 1e4], [-1e4, 0]),
    "softmax": (lambda x: ops.softmax(x, 0), [1e30, -inf, 1e30], [0.5, 0, 0.5]),
    "var": (lambda x: ops.var(x + 1e6, 0), [1, 2, 3.0], [1]),
    "layer_norm": (lambda x: ops.layer_norm(x + 1e6, x, epsilon=0), [1, 3.0], [-1, 3]),
}


@pytest.mark.parametrize("name", VALUES)
def test_the_value_at_a_special_point(name):
    function, x, expected = VALUES[name]
    assert_array_equal(jax.jit(function)(jnp.array(x)), expected)


READS = {
    "gather": lambda x, at: ops.gather(x, 0, at),
    "select": lambda x, at: ops.select(x, 0, at),
    "embedding": lambda x, at: ops.embedding(x[:, None], at[None]).ravel(),
    "one_hot": lambda x, at: ops.one_hot(at.astype(float), 3) @ x,
}


@pytest.mark.parametrize("index", [5, 3, -1])
@pytest.mark.parametrize("name", READS)
def test_a_read_out_of_range_raises_or_gives_nan(name, index):
    x, at = jnp.array([4.0, 7, 9]), jnp.array([0, index])
    with pytest.raises(IndexError, match=f"index {index}"):
        READS[name](x, at)
    assert_array_equal(jax.jit(READS[name])(x, at), [4, nan])


@pytest.mark.parametrize("op", [ops.scatter, ops.select_assign])
def test_a_write_out_of_range_raises_or_is_dropped(op):
    def write(at):
        return op(jnp.zeros(3), 0, at, jnp.ones(4))

    with pytest.raises(IndexError, match="index -1"):
        write(jnp.array([1, -1, 1, 3]))
    assert jax.jit(write)(jnp.array([1, -1, 1, 3])).tolist() == [0, 2, 0]


# From [2, 3, 5, 7], with 4 and 0 for cell 0, 3 and 3 for cell 1, 6 for cell 2, and two strays.
UPDATES = {
    "assign": ([0, 3, 6, 7], [0, 0, 0, 1], [0, 0, 1, 1, 1, 0, 0]),
    "mul": ([0, 27, 30, 7], [0, 9, 6, 1], [0, 9, 8, 9, 5, 0, 0]),
    "min": ([0, 3, 5, 7], [0, 1 / 3, 1, 1], [0, 1 / 3, 1, 1 / 3, 0, 0, 0]),
    "max": ([4, 3, 6, 7], [0, 1 / 3, 0, 1], [1, 1 / 3, 0, 1 / 3, 1, 0, 0]),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_with_repeats_zeros_ties_and_indices_out_of_range(update):
    def results(x, at, values):
        per_cell = functools.partial(ops.scatter, dim=0, indices=at[:, None], update=update)
        by_row = functools.partial(ops.select_assign, dim=0, indices=at, update=update)
        for write in (per_cell, by_row):
            y, backward = jax.vjp(lambda x, v, write=write: write(x, values=v), x, values)
            yield [each.ravel() for each in (y, *backward(jnp.ones_like(y)))]

    x, values = np.float32([[2, 3, 5, 7]]).T, np.float32([[4, 3, 0, 3, 6, nan, nan]]).T
    at = np.array([0, 1, 0, 1, 2, -1, 4])
    expected = list(map(np.float32, UPDATES[update]))
    assert_trees_close(jax.jit(lambda *x: list(results(*x)))(x, at, values), [expected] * 2)


def test_a_16_bit_embedding_counts_every_repeat(backend):
    if backend == "reference":
        pytest.skip("JAX's own gradient adds up in 16 bits, and stops at 256.")

    def total(table):
        return ops.embedding(table, jnp.zeros((1, 1024), int)).sum()

    assert jax.grad(total)(jnp.ones((1, 1), "bfloat16")) == 1024


@pytest.mark.parametrize(
    "hiding",
    [{"mask": np.array([[False], [True]])}, {"attn_bias": np.array([[0], [-inf]], np.float32)}],
)
def test_a_query_that_sees_no_key_gives_zeros(hiding):
    def attend(*qkv):
        return ops.attention(*(x.reshape(1, 1, 2, 1) for x in qkv), **hiding).ravel()

    inputs = jnp.array([[1.0, 1], [0, 0], [2, 6]])
    assert attend(*inputs).tolist() == [4, 0]
    assert_array_equal(gradients(attend, *inputs), [[0, 0], [-1, 1], [0.5, 0.5]])


def test_an_impossible_class_with_no_mass_costs_nothing():
    loss = functools.partial(ops.cross_entropy_with_logits, target_probs=np.array([0.25, 0, 0.75]))
    assert_allclose(loss(jnp.array([1, -inf, 3])), 0.626928, rtol=1e-6)
    assert_allclose(gradients(loss, [1, -inf, 3])[0], [-0.130797, 0, 0.130797], rtol=1e-5)


def test_linear_cross_entropy_over_several_blocks():
    classes = 30  # The last block of 7 overlaps the one before it.
    targets = np.array([0, classes - 1, classes - 6, -1, 10])
    options = {"smoothing": 0.1, "pad_tokens": (-1,), "weights": np.abs(normal(classes))}

    def fused(x, weight, bias):
        with bj.backend(bj.Autodiff(extend.XlaBackend(max_block_size=7))):
            return ops.linear_cross_entropy(x, weight, targets, bias, **options)

    def apart(*inputs):
        return ops.cross_entropy(ops.linear(*inputs), targets, **options)

    inputs = normal(5, 3), normal(3, classes), normal(classes, seed=1)
    both = (jax.jit(functools.partial(value_and_gradients, f))(*inputs) for f in (fused, apart))
    assert_trees_close(*both)
