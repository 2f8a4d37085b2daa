"""Grid sampling and deformable convolution, where the suite's few drawn calls do not reach."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import nan
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from burnjax import ops
from burnjax.testing.assertions import compiled, uneven_like, value_and_gradients
from tests.helpers import assert_trees_close, needs_torch, normal

ROW = np.float32([[[[1, 2, 4, 8]]]])


def at_columns(*columns):
    """A grid over `ROW`, with corners that are not aligned."""
    return np.float32([[[[(2 * column + 1) / 4 - 1, 0] for column in columns]]])


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_every_option_agrees_with_pytorch_on_pixels_and_edges_too(mode, padding_mode, x64):
    import torch

    # Eighths fall on the centers and the edges of these pixels, where the kinks and the ties are.
    grid = np.reshape(list(itertools.product(np.arange(-26, 27) / 8, repeat=2)), (1, 53, 53, 2))
    for align_corners, size in ((False, (2, 4)), (True, (3, 5))):
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        inputs = [np.float64(normal(1, 2, *size)), grid]
        function = functools.partial(ops.grid_sample_2d, **options)
        y, gradients = compiled(functools.partial(value_and_gradients, function))(*inputs)
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        theirs = torch.nn.functional.grid_sample(*tensors, **options)
        theirs.backward(torch.tensor(uneven_like([y])[0]))
        expected = [theirs.detach().numpy(), *(x.grad.numpy() for x in tensors)]
        assert_trees_close([y, *gradients], expected, 1e-9)


@pytest.mark.parametrize(
    ("padding_mode", "expected"),
    [("zeros", [0, 3, 4, 0, nan]), ("border", [1, 3, 8, 8, nan])],
)
def test_a_point_far_outside_reads_the_padding_and_a_nan_stays_one(padding_mode, expected):
    sample = compiled(functools.partial(ops.grid_sample_2d, padding_mode=padding_mode))
    assert_array_equal(sample(ROW, at_columns(-1e30, 1.5, 3.5, 1e12, nan)).ravel(), expected)


def test_a_nan_pixel_reaches_only_the_points_beside_it():
    x, grid = np.float32([[[[nan, 2, 4, 8]]]]), at_columns(0.5, 3.5, 9)
    y, (dx, dgrid) = compiled(functools.partial(value_and_gradients, ops.grid_sample_2d))(x, grid)
    assert_array_equal(y.ravel(), [nan, 4, 0])
    assert np.isfinite(dx).all()
    assert np.isfinite(dgrid[0, 0, 1:]).all()


def test_an_affine_grid_mirrors_an_image():
    def mirrored(x):
        grid = ops.affine_grid_2d(np.float32([[[-1, 0, 0], [0, 1, 0]]]), x.shape)
        return ops.grid_sample_2d(x, grid, align_corners=True)

    assert_allclose(compiled(mirrored)(x := normal(1, 2, 3, 4)), x[..., ::-1], atol=1e-5)


def test_a_16_bit_image_is_read_at_float32_positions():
    def moved(x):
        offset = jnp.zeros((1, 2, 1, 600)).at[:, 1].set(1)
        return ops.deform_conv2d(x, offset, jnp.ones((1, 1, 1, 1), x.dtype))

    x = normal(1, 1, 1, 600).astype(jnp.bfloat16)  # bfloat16 cannot count to 600.
    assert_array_equal(compiled(moved)(x)[..., :-1], x[..., 1:], strict=True)


@pytest.mark.slow
def test_the_backward_pass_holds_one_neighbour_at_a_time():
    def gradients(x, grid, dy):
        return jax.vjp(functools.partial(ops.grid_sample_2d, mode="bicubic"), x, grid)[1](dy)

    x = normal(2, 64, 16, 16)
    program = jax.jit(gradients).lower(x, normal(2, 16, 16, 2), x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * x.nbytes  # There are 16 of them.


@pytest.mark.slow
def test_a_sharded_batch_stays_where_it_is(cpus):
    def loss(x, offset):
        return jnp.sin(ops.deform_conv2d(x, offset, normal(2, 4, 1, 1), offset_groups=2)).sum()

    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=cpus[:2])
    x = jax.device_put(normal(4, 4, 3, 3), NamedSharding(mesh, PartitionSpec("batch")))
    program = compiled(jax.grad(loss, (0, 1))).lower(x, x).compile()
    assert not re.search("all-gather|all-to-all|all-reduce|collective-permute", program.as_text())
