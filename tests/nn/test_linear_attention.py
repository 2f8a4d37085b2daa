"""The gated delta rule over several chunks, and Gated DeltaNet's masks and cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import extend, nn, ops
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.helpers import assert_close_by_norm, assert_trees_close, drawn, needs_torch, normal

IN_JNP = bj.Autodiff(extend.XlaBackend(forbid="*native"))
CONFIG = nn.GatedDeltaNetConfig(6, 4, n_heads_qk=2, d_key=3, d_value=5, kernel_size=3)


def step_by_step(q, k, v, g, beta, state):
    def step(state, inputs):
        q, k, v, g, beta = (x.reshape(*x.shape[:2], 1, -1) for x in inputs)
        state = jnp.exp(g) * state
        state += beta * k.mT @ (v - k @ state)
        return state, (q @ state)[:, :, 0] * q.shape[-1] ** -0.5

    with jax.numpy_rank_promotion("allow"):
        state, y = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, g, beta)])
    return y.swapaxes(0, 1), state


def operands(steps, kind="usual"):
    q, k, v, g, beta = normal(5, 1, steps, 2, 8)
    g, beta = -abs(g[..., 0]) / 20, 1 / (1 + np.exp(beta[..., 0]))
    if kind == "one key":  # The worst case for inverting a chunk's system.
        k, g, beta = k[:, :1] + k / 100, 0 * g, 1 - beta / 100
    elif kind == "forgetful":  # A running sum would round away the small decays after these.
        g[:, 3::7], g[:, 5::31] = -3e4, -np.inf
    return [q, k / np.linalg.norm(k, axis=3, keepdims=True), v, g, beta, normal(1, 2, 8, 8, seed=1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        "xla",
        pytest.param(IN_JNP, id="jnp"),
        pytest.param("ndarray", marks=pytest.mark.release),
        pytest.param("tch", marks=[pytest.mark.release, needs_torch]),
    ],
)
def test_many_chunks_give_the_recurrence(backend):
    with bj.backend(backend):
        ours = compiled(lambda *x: value_and_gradients(ops.gated_delta_rule, *x))
        theirs = compiled(lambda *x: value_and_gradients(step_by_step, *x))
        for kind in ("usual", "one key", "forgetful"):
            inputs = operands(150, kind)
            assert_close_by_norm(*(jax.tree.leaves(f(*inputs)) for f in (ours, theirs)))


def test_only_the_inputs_are_kept_for_the_backward_pass():
    inputs = operands(1000)
    kept = jax.eval_shape(lambda *x: jax.vjp(ops.gated_delta_rule, *x)[1], *inputs)
    assert sum(x.size for x in jax.tree.leaves(kept)) == sum(x.size for x in inputs)


@pytest.mark.slow
def test_memory_is_linear_in_the_steps():
    def temporary_bytes(steps):
        with bj.backend(IN_JNP):
            both = compiled(lambda *x: value_and_gradients(ops.gated_delta_rule, *x))
            return both.lower(*operands(steps)).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 8.5 * temporary_bytes(1024)


def test_padding_with_nan_and_another_id_changes_nothing():
    *inputs, state = operands(3)
    padded = [np.insert(x, [0, 2, 3], np.nan, 1) for x in inputs]
    masks = {"mask_pad": np.isnan(padded[3][..., 0]), "segment_ids": np.array([[0, 1, 1, 1, 1, 0]])}
    y, last = compiled(ops.gated_delta_rule)(*padded, state, **masks)
    expected, expected_last = compiled(step_by_step)(*inputs, state)
    assert_trees_close((y, last), (np.insert(expected, [0, 2, 3], 0, 1), expected_last))


@pytest.mark.parametrize(
    ("at", "shape", "message"),
    [
        (2, (1, 2, 3, 8), "the steps come before the heads"),
        (2, (1, 3, 3, 8), "where h divides heads"),
        (3, (1, 3, 2, 1), r"log_decay of shape \(1, 3, 2, 1\), but expected \(1, 3, 2\)"),
        (5, (2, 8, 8), r"state of shape \(2, 8, 8\), but expected \(1, 2, 8, 8\)"),
    ],
)
def test_a_wrong_shape_is_named(at, shape, message):
    inputs = operands(3)
    inputs[at] = normal(*shape)
    with pytest.raises(ValueError, match=message):
        ops.gated_delta_rule(*inputs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", pytest.param(IN_JNP, id="jnp")])
def test_each_document_gets_its_own_outputs_and_gradients(backend, key):
    layer, x = drawn(lambda: CONFIG.init(key)), normal(1, 12, 6)
    # Padding lies on the left, inside a document, at the start of another, and on the right.
    ids = np.array([[4] * 5 + [1] + [4] * 6])
    mask_pad = np.isin(np.arange(12), [0, 3, 6, 11])[None]
    documents = [[1, 2, 4], [5], [7, 8, 9, 10]]

    def packed(layer):
        spoiled = np.where(mask_pad[..., None], np.nan, x)
        return layer(spoiled, mask_pad=mask_pad, segment_ids=ids)[:, ~mask_pad[0]]

    def alone(layer):
        return jnp.concatenate([layer(x[:, each]) for each in documents], 1)

    with bj.backend(backend):
        found = [compiled(lambda x, f=f: value_and_gradients(f, x))(layer) for f in (packed, alone)]
    assert_close_by_norm(*map(jax.tree.leaves, found))


def test_decoding_in_padded_parts_gives_the_whole_rows_outputs(key):
    layer, x = drawn(lambda: CONFIG.init(key)), normal(2, 9, 6)
    mask_pad = np.array([[0, 0, 0, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 1, 0]], bool)
    decode, cache, outputs = compiled(nn.GatedDeltaNet.decode), layer.init_cache(2), []
    for part in np.split(np.arange(9), 3):
        y, cache = decode(layer, x[:, part], cache, mask_pad=mask_pad[:, part])
        outputs.append(y)
    assert cache.position.tolist() == [4, 3]
    assert jax.tree.map(np.shape, cache) == jax.tree.map(np.shape, layer.init_cache(2, 10**6))

    outputs.append(decode(layer, x[:, :1], cache)[0])
    x, is_real = np.concatenate([x, x[:, :1]], 1), np.pad(~mask_pad, [(0, 0), (0, 1)], "maximum")
    first = np.take_along_axis(x, np.argsort(~is_real, 1, stable=True)[..., None], 1)
    expected = np.asarray(compiled(layer)(first))[np.sort(is_real, 1)[:, ::-1]]
    assert_close_by_norm([np.concatenate(outputs, 1)[is_real]], [expected])


def test_a_zero_centered_norm_keeps_a_small_gamma_in_bfloat16():
    norm = nn.RmsNorm(bj.Param(jnp.full(64, 0.003, "bfloat16")), 0.0, zero_centered=True)
    x = normal(1, 64).astype(jnp.bfloat16)
    wide = x.astype(np.float64)
    expected = wide / np.sqrt((wide**2).mean()) * (1 + float(norm.gamma.array[0]))
    np.testing.assert_array_equal(compiled(norm)(x), expected.astype(jnp.bfloat16), strict=True)
