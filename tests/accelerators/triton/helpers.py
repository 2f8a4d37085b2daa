import functools

import jax
import numpy as np

import burnjax as bj
from burnjax.testing.assertions import assert_close, compiled, value_and_gradients
from tests.accelerators.helpers import AsOnAGpu


def in_triton(max_block_size=16):
    """A new backend each time, so that no trace is reused. Small calls take several tiles."""
    forced = ("*triton", "precomputed_grads")
    return bj.Autodiff(AsOnAGpu(force=forced, forbid="cudnn", max_block_size=max_block_size))


def on(backend, function, *inputs):
    with bj.backend(backend):
        return jax.tree.leaves(compiled(functools.partial(value_and_gradients, function))(*inputs))


def assert_as_the_reference(function, *inputs):
    actual, expected = (on(each, function, *inputs) for each in (in_triton(), "reference"))
    assert_close("The result", actual, expected, "the reference", 1e-5)


def assert_within_a_rounding(function, *inputs, dtype="float16"):
    narrow = [x.astype(dtype) for x in inputs]
    expected = on("reference", function, *map(np.float32, narrow))
    for ours, theirs in zip(on(in_triton(), function, *narrow), expected, strict=True):
        assert ours.dtype == dtype
        error = np.linalg.norm(np.float32(ours) - theirs)
        assert error <= jax.numpy.finfo(dtype).eps * np.linalg.norm(theirs)


def names(launches):
    return {launch["name"] for launch in launches}
