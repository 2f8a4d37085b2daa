"""`Attention`, its KV cache, RoPE and the block. `tests/models` compares them with transformers."""

import jax
import numpy as np
import pytest

from burnjax import nn
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, drawn, normal

KEY = jax.random.key(0)
CONFIG = nn.AttentionConfig(8, 4, n_heads_kv=2, d_head=6, is_causal=True, rope=nn.RopeConfig(6))


@pytest.mark.parametrize("window", [None, 3])
def test_rows_at_other_positions_decode_as_they_would_alone(window):
    bias = nn.RelativePositionBiasConfig(4, n_buckets=4, max_distance=5, bidirectional=False)
    layer = drawn(lambda: CONFIG.replace(window=window).init(KEY, bias.init(KEY)))
    x, is_padding = normal(2, 8, 8), np.array([[0] * 8, [1, 0, 0, 1, 1, 0, 1, 0]], bool)
    x[is_padding] = np.nan
    decode, cache, outputs = compiled(nn.Attention.decode), layer.init_cache(2, 8), []
    for steps in (slice(0, 4), *(slice(at, at + 1) for at in range(4, 8))):
        y, cache = decode(layer, x[:, steps], cache, mask_pad=is_padding[:, steps])
        outputs.append(y)
    assert cache.position.tolist() == [8, 4]
    for row, y, is_real in zip(x, np.concatenate(outputs, 1), ~is_padding, strict=True):
        assert_trees_close(y[is_real], compiled(layer)(row[is_real][None])[0], 1e-4)

    beyond = np.asarray(decode(layer, normal(2, 1, 8), cache, mask_pad=is_padding[:, 7:])[0])
    assert np.isnan(beyond).all((1, 2)).tolist() == [True, False]
    with pytest.raises(ValueError, match="at most the cache's length, 8"):
        layer.decode(normal(2, 1, 8), cache)


def test_interleaved_rope_is_rotary_encoding_and_the_halves_are_its_permutation():
    x, order = normal(2, 5, 6), [0, 2, 4, 1, 3, 5]
    expected = compiled(nn.RotaryEncodingConfig(16, 6).init())(x, 3)
    pairs, halves = (nn.RopeConfig(6, interleaved=each).init() for each in (True, False))
    assert_trees_close(compiled(pairs)(x, np.arange(3, 8)), expected)
    assert_trees_close(
        compiled(halves)(x[..., order], np.arange(3, 8)), np.asarray(expected)[..., order]
    )


def test_a_window_without_a_causal_mask_reaches_both_ways():
    layer, x = drawn(lambda: nn.AttentionConfig(4, 2, window=2).init(KEY)), normal(1, 5, 4)
    moved = compiled(jax.jacrev(lambda x: layer(x).sum((0, 2))))(x)
    reach = abs(np.arange(5) - np.arange(5)[:, None]) < 2
    np.testing.assert_array_equal(np.asarray(moved).any((1, 3)), reach)


def test_a_block_says_when_a_memory_does_not_fit_it():
    block = nn.TransformerBlock(nn.Relu(), drawn(lambda: CONFIG.init(KEY)), nn.Relu(), nn.Relu())
    with pytest.raises(ValueError, match="got a memory, but has no cross-attention"):
        block(normal(1, 2, 8), normal(1, 2, 8))
