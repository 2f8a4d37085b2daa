"""Recurrent and attention layers, where PyTorch has no counterpart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnjax as bj
from burnjax import nn
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, compilations, drawn, normal

X = normal(2, 5, 4)
PADDED = np.array([[True, False, False, False, False], [False, False, True, False, False]])


def gate(weights, name, x, hidden):
    inputs, recurrent = (weights[f"{name}.{side}_transform.weight"] for side in ("input", "hidden"))
    return x @ inputs + hidden @ recurrent


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_an_lstm_with_coupled_gates_and_a_clip_read_backwards(key):
    options = {"input_forget": True, "clip": 0.2, "reverse": True, "cell_activation": "relu"}
    layer = drawn(lambda: nn.LstmConfig(4, 3, False, **options).init(key))
    weights, (sequence, last) = layer.into_record(), layer(X)
    cell = hidden = np.zeros((2, 3), np.float32)
    for step in reversed(range(5)):
        admit, emit, new = (
            gate(weights, f"{name}_gate", X[:, step], hidden)
            for name in ("input", "output", "cell")
        )
        cell = np.clip((1 - sigmoid(admit)) * cell + sigmoid(admit) * new.clip(0), -0.2, 0.2)
        hidden = sigmoid(emit) * np.tanh(cell)
        assert_trees_close(sequence[:, step], hidden)
    assert_trees_close(last, nn.LstmState(cell=cell, hidden=hidden))


def test_a_gru_that_resets_before_its_product(key):
    layer = drawn(lambda: nn.GruConfig(4, 3, False, reset_after=False, clip=0.4).init(key))
    weights, hidden = layer.into_record(), np.zeros((2, 3), np.float32)
    for x in X.swapaxes(0, 1):
        update, reset = (
            sigmoid(gate(weights, f"{g}_gate", x, hidden)) for g in ("update", "reset")
        )
        new = np.tanh(gate(weights, "new_gate", x, reset * hidden))
        hidden = np.clip((1 - update) * new + update * hidden, -0.4, 0.4)
    assert_trees_close(layer(X)[1], hidden)


def test_nothing_past_a_length_reaches_an_output_or_a_gradient(key):
    layer, lengths = drawn(lambda: nn.BiLstmConfig(4, 3, True).init(key)), np.array([0, 3])

    @compiled
    def run(x):
        results, backward = jax.vjp(lambda layer: layer(x, lengths=lengths), layer)
        return results, backward(results)

    spoilt = np.where(np.arange(5)[:, None] < lengths[:, None, None], X, np.nan)
    (sequence, state), grads = run(spoilt)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))
    assert_trees_close(((sequence, state), grads), run(X), 0)
    assert not sequence[0].any()
    assert not state.cell[:, 0].any()


@pytest.mark.parametrize("length", [-1, 6])
def test_under_jit_a_length_out_of_range_spoils_its_row(key, length):
    layer = drawn(lambda: nn.BiLstmConfig(4, 3, True).init(key))
    sequence, state = compiled(lambda lengths: layer(X, lengths=lengths))(np.array([length, 5]))
    for spoilt, sound in (sequence, state.cell.swapaxes(0, 1)):
        assert np.isnan(spoilt).all()
        assert np.isfinite(sound).all()


def test_an_eager_recurrent_layer_compiles_once(key):
    layer = drawn(lambda: nn.RnnConfig(4, 3, True).init(key))
    layer(X)
    with compilations() as seen:
        layer(X + 1)
    assert not seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": np.array([1, 6])}, "got 6 in lengths, but expected 0 to 5"),
        ({"lengths": np.array([1])}, "one value a row"),
        ({"state": normal(2, 3)}, r"expected LstmState\(cell=\(2, 3\), hidden=\(2, 3\)\)"),
        ({"state": (normal(1, 3), normal(1, 3))}, r"got a state of float32\[1, 3\]"),
    ],
)
def test_bad_lengths_and_states_are_explained(key, options, message):
    with pytest.raises(ValueError, match=message):
        drawn(lambda: nn.LstmConfig(4, 3, True).init(key))(X, **options)


class TestAttention:
    def layer(self, key, **options):
        return drawn(lambda: nn.MultiHeadAttentionConfig(4, 2, **options).init(key))

    @pytest.mark.parametrize("quiet", [False, True])
    def test_the_weights_are_those_that_make_the_context(self, key, quiet):
        layer = self.layer(key, quiet_softmax=quiet).valid()

        @compiled
        def run():
            options = {"mask_pad": PADDED, "is_causal": True}
            weights = layer.attention_weights(X, **options)
            context = jnp.einsum("bhqk,bkhd->bqhd", weights, layer.value(X).reshape(2, 5, 2, 2))
            return weights, layer.output(context.reshape(X.shape)), layer(X, **options)

        weights, expected, actual = run()
        assert_trees_close(actual, expected)
        assert not weights[0, :, 0].any()  # This query sees no key.
        assert (weights[1].sum(-1) < 0.999).all() == quiet

    def test_dropout_follows_the_softmax(self, key):
        layer = self.layer(key, dropout=1, output_bias=False)
        assert not compiled(lambda: layer.apply(X, key=key)[0])().any()

    @pytest.mark.parametrize(
        "masks", [{"mask_pad": PADDED.astype(int)}, {"mask_pad": PADDED.T}, {"mask_attn": PADDED}]
    )
    def test_a_bad_mask_is_explained(self, key, masks):
        with pytest.raises(ValueError, match=r"expected bool\[2, 5.*true hides a key"):
            jax.eval_shape(lambda: self.layer(key).valid()(X, **masks))

    def test_a_full_cache_raises_or_gives_nan(self, key):
        layer = self.layer(key).valid()
        decode = compiled(type(layer).decode)
        _, cache = decode(layer, X, layer.init_cache(2, 7))
        with pytest.raises(ValueError, match=r"got 10 in a row's count of steps.*length, 7"):
            layer.decode(X, cache)
        assert np.isnan(decode(layer, X, cache)[0]).all()


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("stack", ["encoder", "decoder", "decoder with its memory cached"])
def test_cached_decoding_gives_the_full_pass_and_compiles_once(key, stack, norm_first):
    config = nn.TransformerEncoderConfig if stack == "encoder" else nn.TransformerDecoderConfig
    layer = drawn(lambda: config(4, 6, 2, 2, norm_first=norm_first).init(key)).valid()
    memory = {"memory": normal(2, 3, 4, seed=1), "memory_mask_pad": PADDED[:, :3]}
    memory, mask = ({}, "mask_pad") if stack == "encoder" else (memory, "target_mask_pad")
    early, late = (memory, {}) if "cached" in stack else ({}, memory)
    decode = compiled(lambda x, cache, padded: layer.decode(x, cache, **{mask: padded}, **late))

    outputs, cache = [], compiled(lambda: layer.init_cache(2, 6, **early))()
    for steps in (slice(0, 2), slice(2, 3), slice(3, 4), slice(4, 5)):
        with compilations() as seen:
            y, cache = decode(X[:, steps], cache, PADDED[:, steps])
        assert len(seen) == (steps.start <= 2)
        outputs.append(y)
    full = compiled(lambda: layer(X, is_causal=True, **{mask: PADDED}, **memory))()
    assert_trees_close(np.concatenate(outputs, 1), full)


def test_the_positional_encoding_interleaves_sines_and_cosines():
    angles = np.arange(2, 7)[:, None] * np.array([1, 0.1])
    table = np.stack([np.sin(angles), np.cos(angles)], 2).reshape(5, 4)
    layer = nn.PositionalEncodingConfig(4, max_sequence_size=7, max_timescale=100).init()
    encode = compiled(lambda start: layer(X, start))
    assert_allclose(encode(2), X + table, atol=1e-6)
    assert np.isnan(encode(3)).all()


def test_the_rotary_encoding_turns_adjacent_pairs():
    turns = np.exp(1j * np.arange(3, 8)[:, None] * np.array([1, 0.5]))
    expected = (np.float64(X).view(complex) * turns).view(float)
    assert_allclose(nn.RotaryEncodingConfig(8, 4, theta=4).init()(X, 3), expected, atol=1e-6)


def test_the_rotary_encoding_takes_scaled_frequencies():
    config = nn.RotaryEncodingConfig(8, 4, theta=4)
    turns = np.exp(1j * np.arange(5)[:, None] * np.array([0.75, 0.5]))
    capped = compiled(
        lambda x: config.init_with_frequency_scaling(lambda f: jnp.minimum(f, 0.75))(x)
    )
    assert_allclose(capped(X), (np.float64(X).view(complex) * turns).view(float), atol=1e-6)
    with pytest.raises(ValueError, match="expected 2 finite numbers"):
        config.init_with_frequency_scaling(np.mean)


def test_cross_attention_gives_the_same_from_its_cache(key):
    layer, queries = (
        drawn(lambda: nn.CrossAttentionConfig(3, 4, 2, 1, 3).init(key)),
        normal(2, 3, 3),
    )

    @compiled
    def both(layer):
        cache = layer.init_cache(X, mask_pad=PADDED)
        steps = [layer.forward_cache(x, cache) for x in (queries[:, :1], queries[:, 1:])]
        return jnp.concat(steps, axis=1), layer(queries, X, mask_pad=PADDED)

    assert_trees_close(*both(layer.valid()))
    with pytest.raises(TypeError, match=r"init_cache\(context\)"):
        layer.forward_cache(queries, X)


def test_the_mask_helpers():
    assert nn.generate_autoregressive_mask(1, 2).tolist() == [[[False, True], [False, False]]]
    tokens, mask = nn.generate_padding_mask(0, [[1, 0, 2, 3], [4], []], max_seq_length=3)
    assert tokens.tolist() == [[1, 0, 2], [4, 0, 0], [0, 0, 0]]
    assert (mask == (tokens == 0)).all()
    with pytest.raises(TypeError, match="sequence 0, but expected ints"):
        nn.generate_padding_mask(0, [[1.5]])


@pytest.mark.parametrize("gate", ["input_gate", "forget_gate", "output_gate"])
def test_a_shut_lstm_gate_still_has_a_gradient(gate, key):
    id = f"{gate}.input_transform.bias"

    def gradient(layer):
        def total(bias):
            return layer.with_params({id: bias})(X)[0].sum()

        return compiled(jax.grad(total))(np.full(2, -20, np.float32))

    fused = drawn(lambda: nn.LstmConfig(4, 2, True).init(key))
    expected = gradient(bj.replace_at(fused, "clip", 1e9))  # The general loop.
    assert ((abs(expected) > 0) & (abs(expected) < 1e-6)).all()
    assert_allclose(gradient(fused), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "call"),
    [
        (nn.MultiHeadAttentionConfig(4, 2), lambda layer, x: layer(x, mask_pad=PADDED)),
        (nn.CrossAttentionConfig(4, 4, 2, 1, 3), lambda layer, x: layer(X, x, mask_pad=PADDED)),
        (nn.TransformerEncoderConfig(4, 6, 2, 1), lambda layer, x: layer(x, mask_pad=PADDED)),
        pytest.param(
            nn.TransformerDecoderConfig(4, 6, 2, 1),
            lambda layer, x: layer(x, x, target_mask_pad=PADDED, memory_mask_pad=PADDED),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["self", "cross", "encoder", "decoder"],
)
def test_nan_in_the_padding_reaches_no_real_step_and_no_gradient(config, call, key):
    layer = drawn(lambda: config.init(key)).valid()

    @compiled
    @jax.value_and_grad
    def loss(params, x):
        return jnp.where(PADDED[..., None], 0, call(layer.with_params(params), x) ** 2).sum()

    spoilt = np.where(PADDED[..., None], np.nan, X)
    assert_trees_close(loss(layer.params(), spoilt), loss(layer.params(), X))
