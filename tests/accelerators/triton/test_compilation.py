"""Every kernel compiles for each kind of card, within its shared memory and with few spills."""

import functools
import importlib.util

import jax
import numpy as np
import pytest

from burnjax import ops
from burnjax.ops._internal import quantized_linear

if not importlib.util.find_spec("jax_triton"):  # Only burnjax may import it first.
    pytest.skip("Needs jax-triton, which the CUDA extras install.", allow_module_level=True)

from tests.accelerators.triton.compiler import SHARED_BYTES, resources

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("card", SHARED_BYTES)]

SPILLED_BYTES = 200
EVERY_WIDTH = pytest.mark.parametrize("width", [64, 128, 256])


def assert_fits(card, kernels, function, *inputs):
    with jax.default_matmul_precision(None):
        found = resources(card, function, *inputs)
    assert sorted(each.kernel for each in found) == sorted(kernels)
    for each in found:
        assert each.shared_bytes <= SHARED_BYTES[card], each
        assert each.spilled_bytes < SPILLED_BYTES, each


def both_passes(function, *inputs):
    y, backward = jax.vjp(function, *inputs)
    return y, backward(y)


def heads(count, steps, width, dtype="bfloat16"):
    return jax.ShapeDtypeStruct((2, count, steps, width), dtype)


def assert_attention_fits(card, width, dtype, mask, *bias, **options):
    def attend(query, key, value, *bias):
        return ops.attention(query, key, value, mask, *bias, is_causal=True, **options)

    kernels = ["forward", "query_grad", "key_value_grads", *["bias_grad"] * len(bias)]
    inputs = (heads(count, 1000, width, dtype) for count in (8, 2, 2))
    assert_fits(card, kernels, functools.partial(both_passes, attend), *inputs, *bias)


DROPOUT = {"dropout": 0.1, "dropout_key": np.zeros(2, np.uint32)}


@EVERY_WIDTH
def test_attention_with_padding_and_dropout(card, width):
    assert_attention_fits(card, width, "bfloat16", np.zeros((2, 1, 1, 1000), bool), **DROPOUT)


@pytest.mark.release
@EVERY_WIDTH
def test_attention_of_packed_documents(card, width):
    assert_attention_fits(card, width, "float16", None, segment_ids=np.zeros((2, 1000), int))


@EVERY_WIDTH
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.release
def test_attention_with_every_option(card, width, dtype):
    mask, bias = np.zeros((2, 1, 1000, 1000), bool), jax.ShapeDtypeStruct((8, 1000, 1000), dtype)
    assert_attention_fits(card, width, dtype, mask, bias, softcap=50.0, **DROPOUT)


@EVERY_WIDTH
def test_decoding(card, width):
    attend, cache = functools.partial(ops.attention, is_causal=True), heads(2, 1024, width)
    assert_fits(card, ["forward"], attend, heads(8, 1, width), cache, cache)


def test_the_loss(card):
    def loss(hidden, weight, bias):
        return ops.linear_cross_entropy(hidden, weight, np.arange(2048), bias)

    inputs = (jax.ShapeDtypeStruct(x, "bfloat16") for x in [(2048, 64), (64, 50257), (50257,)])
    assert_fits(card, ["softmax_weights"], functools.partial(both_passes, loss), *inputs)


@pytest.mark.parametrize(
    ("rows", "shape", "integers", "floats"),
    [
        (1, (2048, 1, 2048), "int8", "bfloat16"),
        (1, (8192, 64, 16), "uint8", "bfloat16"),
        pytest.param(64, (8192, 64, 16), "uint8", "float32", marks=pytest.mark.release),
        pytest.param(32, (8192, 16, 128), "int8", "float16", marks=pytest.mark.release),
    ],
)
def test_quantized_products(card, rows, shape, integers, floats):
    types = ((rows, 2048), floats), (shape, integers), (shape[:2], floats)
    assert_fits(card, ["matmul"], quantized_linear, *(jax.ShapeDtypeStruct(*x) for x in types))


@pytest.mark.release
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 1), (9, 5)])
def test_odd_widths_and_sizes_of_one_which_triton_takes_as_constants(card, queries, keys):
    def attend(query, key, value, bias):
        return ops.attention(query, key, value, np.zeros((queries, 1), bool), bias, **DROPOUT)

    shapes = [(1, 1, queries, 20), (1, 1, keys, 20), (1, 1, keys, 3), (keys,)]
    kernels = ["forward", "query_grad", "key_value_grads", "bias_grad"]
    inputs = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    assert_fits(card, kernels, functools.partial(both_passes, attend), *inputs)
