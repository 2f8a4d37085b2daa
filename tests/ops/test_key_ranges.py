"""Windows and packed documents, on each algorithm, against the dense mask that they stand for."""

import functools

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import extend, ops
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.accelerators.helpers import IN_JNP, AsOnAGpu
from tests.helpers import assert_close_by_norm, normal

BACKENDS = {
    "default": "xla",
    "query_blocks": bj.Autodiff(extend.XlaBackend(force="query_blocks", max_block_size=16)),
    "large_blocks": bj.Autodiff(AsOnAGpu(force="large_blocks", max_block_size=16)),
}


def dense_mask(queries, keys, is_causal, window, segment_ids):
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    hidden = (is_causal & (behind < 0)) | (abs(behind) >= (window or np.inf))
    if segment_ids is None:
        return hidden
    runs = np.cumsum(np.diff(segment_ids, prepend=-1) != 0, 1)
    return hidden | (runs[:, :, None] != runs[:, None])[:, None]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("queries", "keys", "is_causal", "window", "is_packed"),
    [
        (203, 203, True, 21, True),
        (150, 203, False, 12, False),
        pytest.param(203, 203, False, None, True, marks=pytest.mark.slow),
        pytest.param(203, 150, True, 1, False, marks=pytest.mark.slow),
        pytest.param(2, 203, True, 70, False, marks=pytest.mark.slow),
        pytest.param(203, 203, True, 130, False, marks=pytest.mark.slow),
    ],
)
def test_ranges_give_what_their_dense_mask_does(
    backend, queries, keys, is_causal, window, is_packed
):
    # Ids come back, and a later run must not see the earlier one.
    ids = np.arange(2 * keys).reshape(2, keys) ** 2 // 9000 % 2 if is_packed else None
    padding = ((np.arange(keys) + np.array([[0], [20]])) % 200 > 150)[:, None, None]
    options = {"is_causal": is_causal, "window": window, "segment_ids": ids}
    inputs = normal(2, 4, queries, 8), *normal(2, 2, 2, keys, 8, seed=1)

    def run(backend, mask, **options):
        dropout = {"dropout": 0.2 * (queries > 2), "dropout_key": jax.random.key(0)}
        attend = functools.partial(ops.attention, mask=mask, **dropout, **options)
        with bj.backend(backend):
            return jax.tree.leaves(
                compiled(functools.partial(value_and_gradients, attend))(*inputs)
            )

    actual = run(BACKENDS[backend], padding, **options)
    expected = run("reference", padding | dense_mask(queries, keys, **options))
    if window == 1:  # A lone key's weight is 1, which leaves only rounding in two gradients.
        assert max(abs(x).max() for x in actual[1:3]) < 1e-5
        del actual[1:3], expected[1:3]
    assert_close_by_norm(actual, expected)


def test_a_key_before_every_window_may_hold_anything():
    query, (key, value) = normal(1, 1, 2, 3), normal(2, 1, 1, 6, 3, seed=1)
    attend = compiled(functools.partial(ops.attention, window=2))
    expected = attend(query, key[:, :, 3:], value[:, :, 3:])
    key[:, :, :3], value[:, :, :3] = np.nan, np.inf
    assert_close_by_norm([attend(query, key, value)], [expected])


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    ["xla", bj.Autodiff(extend.XlaBackend(forbid="*native")), IN_JNP],
    ids=["default", "jnp", "accelerator"],
)
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_window_needs_memory_linear_in_the_length(backend, is_causal):
    def temporary_bytes(steps):
        attend = functools.partial(ops.attention, window=256, is_causal=is_causal)
        x = jax.ShapeDtypeStruct((1, 2, steps, 32), "float32")
        with bj.backend(backend):
            lowered = jax.jit(functools.partial(value_and_gradients, attend)).lower(x, x, x)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < min(8.5 * temporary_bytes(4096), 100e6)
