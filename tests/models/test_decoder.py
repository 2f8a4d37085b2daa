"""A `Decoder` from a config for each block."""

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, nn
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, drawn
from tests.models.tiny import TOKENS

ATTENTION = nn.AttentionConfig(8, 2, is_causal=True, rope=nn.RopeConfig(4))
LOCAL = nn.TransformerBlockConfig(
    ATTENTION.replace(window=2, softcap=0.5, qk_norm=nn.RmsNormConfig(4)),
    nn.GatedMlpConfig(8, 12),
    nn.RmsNormConfig(8),
    output_norms=True,
)
GLOBAL = nn.TransformerBlockConfig(
    ATTENTION, nn.PositionWiseFeedForwardConfig(8, 6), nn.LayerNormConfig(8), norm_first=False
)
CONFIG = models.DecoderConfig(13, [LOCAL, GLOBAL])


class WithPositions(models.Decoder):
    def input_embeddings(self, tokens, positions):
        return 3 * super().input_embeddings(tokens, positions) + jax.nn.one_hot(positions, 8)


class WithPositionsConfig(models.DecoderConfig):
    model_class = WithPositions


def test_mixed_blocks_and_an_embedding_of_ones_own_decode_as_they_train(key):
    model = drawn(lambda: WithPositionsConfig(13, [LOCAL, GLOBAL]).init(key)).valid()
    assert isinstance(model, WithPositions)
    decode, cache, steps = compiled(WithPositions.decode), model.init_cache(3, 8), []
    for part in np.split(TOKENS, [5, 6], 1):
        logits, cache = decode(model, part, cache)
        steps.append(logits)
    assert_trees_close(np.concatenate(steps, 1), compiled(model)(TOKENS), 1e-4)


def test_output_norms_come_between_a_sublayer_and_its_residual(key):
    block, x = (
        drawn(lambda: LOCAL.init(key)).valid(),
        np.float32(np.cos(TOKENS[..., None] * np.arange(8))),
    )

    def by_hand(x):
        x = x + block.attention_output_norm(block.attention(block.attention_norm(x)))
        return x + block.mlp_output_norm(block.mlp(block.mlp_norm(x)))

    assert_trees_close(compiled(block)(x), compiled(by_hand)(x))


def test_the_config_keeps_each_kind_of_part_through_json():
    assert models.DecoderConfig.from_json(CONFIG.to_json()) == CONFIG


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CONFIG.replace(blocks=[]), "at least 1"),
        (lambda: LOCAL.replace(norm=nn.RmsNormConfig(4)), "should have one d_model"),
        (lambda: ATTENTION.replace(qk_norm=nn.RmsNormConfig(8)), "is 8, but a head has 4"),
        (
            lambda: CONFIG.replace(blocks=[GLOBAL.replace(attention=nn.AttentionConfig(8, 2))]),
            "block 0 would see later tokens",
        ),
    ],
)
def test_parts_that_do_not_fit_are_explained(build, message):
    with pytest.raises(bj.InputError, match=message):
        build()
