"""Dtypes, random draws, traced values and errors, which are the same on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from burnjax import ops

X = jnp.ones((2, 3))
IMAGES, FILTERS = jnp.ones((2, 3, 5, 5)), jnp.ones((4, 3, 3, 3))
HEADS = jnp.ones((1, 4, 2, 8))


@pytest.mark.parametrize(
    ("distribution", "dtype", "mean", "std"),
    [
        (("uniform", 2, 5), "float32", 3.5, 0.75**0.5),
        (("uniform", 0, 256), "uint8", 127.5, 73.9),
        (("normal", 3, 2), "float16", 3, 2),
        (("bernoulli", 0.2), "bool", 0.2, 0.4),
    ],
)
def test_random_draws_follow_their_distribution(key, distribution, dtype, mean, std):
    drawn = ops.random_like(key, ops.zeros((2**16,), dtype), distribution)
    assert drawn.dtype == dtype
    values = np.asarray(drawn, float)
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=std / 64)


def test_a_uniform_draw_never_rounds_up_to_its_end(key):
    assert ops.random(key, (2**16,), dtype="bfloat16").max() < 1


def test_a_scalar_keeps_the_dtype_and_causes_no_recompilation(caplog):
    x = jnp.ones(3, "bfloat16")
    ops.mul_scalar(x, 2.0)
    with jax.log_compiles():
        assert ops.mul_scalar(x, 3.0).dtype == x.dtype
    assert "Compiling" not in caplog.text


def test_64_bit_types_work_once_they_are_on(x64):
    assert ops.add_scalar(ops.full((1,), 2**40, "int64"), 5) == 2**40 + 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.zeros((2,), "int64"), "JAX_ENABLE_X64"),
        (lambda: ops.abs(np.array([2**40 + 5])), "does not fit int32"),
        (lambda: ops.add(X, X.T), r"add got shapes \(2, 3\) and \(3, 2\)"),
        (lambda: ops.add_scalar(X, X), "expected one number"),
        (lambda: ops.mul_scalar(X.astype(int), 0.5), "int32 cannot hold"),
        (lambda: ops.add_scalar(X.astype("uint8"), 300), "uint8 cannot hold"),
        (lambda: ops.arange(0, 300, "uint8"), "uint8 cannot hold"),
        (lambda: ops.sqrt(X.astype(int)), r"sqrt got x of int32\[2, 3\], but expected floats"),
        (lambda: ops.bool_and(X, X), "expected bools"),
        (lambda: ops.clamp(X, 1, 0), "min <= max"),
        (lambda: ops.matmul(X, X), r"\(2, 3\) and \(2, 3\)"),
        (lambda: ops.sum_dim(X, 2), "from -2 to 1"),
        (lambda: ops.max(X[:0]), "no values"),
        (lambda: ops.topk(X, 4, 1), "at most 3"),
        (lambda: ops.squeeze_dim(X, 0), "size 1"),
        (lambda: ops.expand(X, (4, 3)), "stretches dims of size 1"),
        (lambda: ops.permute(X, (0, 0)), "at most once"),
        (lambda: ops.cat([X, X.T], 0), r"tensors\[1\] of shape \(3, 2\)"),
        (lambda: ops.narrow(X, 1, 2, 2), "fit the 3 positions"),
        (lambda: ops.slice(X, (0, 1)), r"expected \(start, end\)"),
        (lambda: ops.slice_assign(X, [(0, 1)], X), r"expected \(1, 3\)"),
        (lambda: ops.pad(X, [(3, 0)], "reflect"), "too few"),
        (lambda: ops.gather(X, 1, X), "expected ints"),
        (lambda: ops.scatter(X, 1, X.astype(int), X, "amax"), "Did you mean 'max'"),
        (lambda: ops.mask_fill(X, X, 0), "expected bools"),
        (lambda: ops.glu(X, 1), "even size"),
        (lambda: ops.random(jax.random.key(0), (2,), ("normal", 0)), "mean, std"),
        (lambda: ops.layer_norm(X, X[:, 0]), r"gamma of shape \(2,\), but expected \(3,\)"),
        (lambda: ops.group_norm(X, 2), "divisor of the 3 channels"),
        (lambda: ops.interpolate(HEADS, 2, mode="linear"), "Did you mean 'bilinear'"),
        (lambda: ops.attention(HEADS, HEADS[:, :3], HEADS[:, :3]), "divides the query's 4 heads"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, X > 0), r"mask of shape \(2, 3\)"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, dropout=0.1), "random key"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, window=0), "window=0, but expected at least 1"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, segment_ids=X), "segment_ids .* expected ints"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, segment_ids=np.ones(1, int)), r"shape \(1,\)"),
        (lambda: ops.cross_entropy_with_logits(X, X[:, :1]), r"\(2, 1\), but expected \(2, 3\)"),
        (lambda: ops.conv2d(jnp.ones((2, 5, 5, 3)), FILTERS), "3 channels on dim 1.*moveaxis"),
        (lambda: ops.conv2d(IMAGES[0], FILTERS), r"\(3, 5, 5\), but expected \(batch,"),
        (lambda: ops.conv2d(IMAGES, FILTERS, jnp.ones(1)), r"bias of shape \(1,\).*\(4,\)"),
        (lambda: ops.conv2d(IMAGES, FILTERS, dilation=3), r"spans \(7, 7\)"),
        (lambda: ops.conv2d(IMAGES, FILTERS, groups=3), "divisor"),
        (lambda: ops.conv2d(IMAGES, FILTERS, stride=0), "at least 1"),
        (lambda: ops.conv2d(IMAGES, FILTERS, stride=(1, 1, 1)), "2 entries"),
        (lambda: ops.conv2d(IMAGES, FILTERS, padding="same"), "static integer"),
        (lambda: ops.conv2d(IMAGES.astype("uint8"), FILTERS), "expected floats"),
        (lambda: ops.grid_sample_2d(IMAGES, IMAGES), r"expected \(2, height, width, 2\)"),
        (lambda: ops.grid_sample_2d(IMAGES, IMAGES, padding_mode="reflect"), "mean 'reflection'"),
        (lambda: ops.affine_grid_2d(X, IMAGES.shape), r"\(2, 3\), but expected \(2, 2, 3\)"),
        (lambda: ops.affine_grid_2d(X[None], (5, 5)), r"expected \(batch, channels, height"),
        (lambda: ops.deform_conv2d(IMAGES, IMAGES, FILTERS), r"expected \(2, 18, 3, 3\)"),
        (lambda: ops.deform_conv2d(IMAGES, X, FILTERS, offset_groups=2), "the input's 3 channels"),
        (lambda: ops.fold4d(X[None], 5, (1, 2)), r"expected \(batch, channels \* 2, 20\)"),
        (lambda: ops.rnnt_loss(HEADS, np.ones((1, 2), int), 4, 2), r"steps, labels \+ 1, classes"),
        (lambda: ops.linear(jnp.ones((2, 4)), jnp.ones((3, 4))), r"expected \(\.\.\., 3\)"),
        (lambda: ops.max_pool2d(IMAGES, 6), "spans"),
        (lambda: ops.softmax(IMAGES, 4), "from -4 to 3"),
        (lambda: ops.reshape(IMAGES, (7, -1)), "product is 150"),
        (lambda: ops.reshape(IMAGES, (-1, -1, 150)), "at most one -1"),
        (lambda: ops.dropout(jax.random.key(0), IMAGES, 1.5), "from 0 to 1"),
        (lambda: ops.dropout(IMAGES, jax.random.key(0), 0.5), "random key"),
        (lambda: ops.batch_norm(IMAGES, jnp.ones(1), jnp.ones(1)), "1 channels"),
        (lambda: ops.batch_norm(IMAGES, jnp.ones(3), jnp.ones(3), rows=[True]), r"bool\[2\]"),
        (lambda: ops.cross_entropy(jnp.ones((4, 3)), jnp.ones((4, 1), int)), r"expected \(4,\)"),
        (lambda: ops.cross_entropy(jnp.ones((4, 3)), jnp.ones(4)), "integer class"),
        (lambda: ops.cross_entropy(jnp.ones(3), 0, reduction="meen"), "Did you mean 'mean'"),
    ],
)
def test_bad_arguments_get_a_clear_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
