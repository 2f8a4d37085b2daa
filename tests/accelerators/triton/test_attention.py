"""Flash attention gives the reference's results: on a GPU, or else in Triton's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import burnjax as bj
from burnjax import nn, ops, testing
from burnjax.ops._internal import attention_in_ranges, key_ranges
from burnjax.testing.assertions import assert_close
from tests.accelerators.triton.helpers import (
    assert_as_the_reference,
    assert_within_a_rounding,
    in_triton,
    names,
    on,
)
from tests.helpers import normal

pytestmark = pytest.mark.slow

BOTH_PASSES = {"attention_forward", "attention_query_grad", "attention_key_value_grads"}
DROPOUT = {"dropout": 0.3, "dropout_key": np.array([0, 1], np.uint32)}


def test_it_passes_the_op_suite(launches):
    suite = testing.test_all(backend := in_triton(), examples=settings().max_examples // 2)()
    with bj.backend(backend):
        suite.test_matches_the_reference("attention")
        suite.test_empty_and_size_one_dims("attention")
    assert names(launches) >= BOTH_PASSES


def drawn_call(seed):
    """Lengths of several tiles, and every way to hide a key."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def broadcasting():
        return [pick(n, n, 1) if at > 1 else pick(n, 1) for at, n in enumerate(scores)]

    batch, key_heads, group = pick((2, 1, 1), (1, 2, 1), (1, 1, 3), (2, 2, 1), (1, 2, 2))
    queries, width = int(rng.integers(17, 66)), pick(16, 8, 20, 33)
    keys = pick(queries, queries, int(rng.integers(5, 80)))
    scores = (batch, key_heads * group, queries, keys)
    shapes = {"query": (*scores[:3], width), "key": (batch, key_heads, keys, width)}
    shapes["value"] = (batch, key_heads, keys, pick(width, width, 24))
    shapes |= {"attn_bias": broadcasting()} if seed % 2 else {}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays |= pick({}, {}, {"softcap": np.float32(pick(0.7, 3, 1e4))})
    at, ends = np.arange(keys), np.sort(rng.integers(0, keys + 1, (2, batch, 1, 1, 1)), 0)
    padding = (at < ends[0] // 3) | (at >= ends[1])
    masks = None, padding, padding | (at == keys // 2), rng.random(broadcasting()) < 0.4
    segments = np.sort(rng.integers(0, 2, (batch, keys)))
    options = {
        "mask": masks[seed // 2 % 4],
        "is_causal": pick(True, False),
        "window": pick(None, None, 7, 40),
        "segment_ids": pick(None, segments) if keys == queries else None,
        "quiet_softmax": pick(False, False, True),
        "scale": pick(None, None, -0.3),
    } | pick({}, DROPOUT)

    def attend(*values):
        return ops.attention(**dict(zip(arrays, values, strict=True)), **options)

    return attend, *arrays.values()


@pytest.mark.parametrize("seed", range(settings().max_examples))
def test_generated_shapes_and_masks(launches, seed):
    assert_as_the_reference(*drawn_call(seed))
    assert names(launches) >= BOTH_PASSES


def test_ranges_need_not_rise_with_the_query(launches):
    rng = np.random.default_rng(0)
    start, end = rng.integers(-9, 70, (2, 1, 80), np.int32)
    start[0, :16], end[0, :16], start[0, 48:64], end[0, 48:64] = 0, 64, 0, 64  # Whole blocks.
    attend = functools.partial(attention_in_ranges, ranges=key_ranges.KeyRanges(start, end))
    assert_as_the_reference(attend, normal(1, 1, 80, 8), normal(1, 1, 64, 8), normal(1, 1, 64, 8))


def test_nan_in_padding_changes_nothing_and_an_empty_row_is_zero(launches):
    padding = np.arange(40) >= np.array([23, 0])[:, None, None, None]
    query, kv = normal(2, 1, 40, 8), np.where(padding.mT, np.nan, normal(2, 1, 40, 8, seed=1))

    def attend(query, kv):
        return ops.attention(query, kv, kv, padding, is_causal=True)

    assert_as_the_reference(attend, query, kv)
    results = on(in_triton(), attend, query, kv)
    assert all(np.isfinite(x).all() and not x[1].any() for x in results)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # From the interpreter.
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_in_a_query_stays_in_its_row(launches, fault):
    query, kv = normal(1, 1, 40, 8).copy(), normal(1, 1, 40, 8, seed=1)
    query[0, 0, 20, 3] = fault
    assert_as_the_reference(lambda query: ops.attention(query, kv, kv, is_causal=True), query)
    assert names(launches) >= BOTH_PASSES


def test_a_row_whose_bias_is_the_lowest_float_attends_evenly(launches):
    bias = np.where(np.arange(20)[:, None] < 9, np.finfo(np.float32).min, normal(20, 20))
    assert_as_the_reference(lambda x: ops.attention(x, x, x, None, bias), normal(1, 1, 20, 8))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"][: 1 + (jax.default_backend() == "gpu")])
def test_16_bits_err_by_a_rounding(launches, dtype):
    attend = functools.partial(ops.attention, is_causal=True, **DROPOUT)
    inputs = (normal(1, heads, 50, 24, seed=seed) for seed, heads in enumerate([2, 1, 1]))
    assert_within_a_rounding(attend, *map(jnp.asarray, inputs), dtype=dtype)


@pytest.mark.parametrize(
    ("steps", "n_heads_kv", "window"), [(1, 2, None), (3, 1, 30), (20, 3, None)]
)
def test_decoding_reads_only_the_filled_part_of_the_cache(launches, key, steps, n_heads_kv, window):
    config = nn.AttentionConfig(24, 6, n_heads_kv=n_heads_kv, is_causal=True, window=window)
    layer, x = config.init(key), normal(2, steps, 24)
    filled = normal(2, n_heads_kv, 112, 4)
    poisoned = np.where(np.arange(112)[:, None] < 80, filled, np.nan)
    results = []
    for backend, old in ((in_triton(), poisoned), ("reference", filled)):
        cache = nn.KVCache(jnp.asarray(old), jnp.asarray(-old), jnp.array([57, 0]))
        with bj.backend(backend):
            results.append(jax.jit(type(layer).decode)(layer, x, cache)[0])
    assert_close("The result", *results, "the reference", 1e-5)
    assert {launch["C"].is_split for launch in launches} == {steps < 20}
