"""A packed row gives each document's own outputs and gradients."""

import jax
import numpy as np
import pytest

from burnjax import models, nn
from burnjax.testing.assertions import compiled
from tests.helpers import assert_close_by_norm, drawn, normal
from tests.models.tiny import CONFIGS, SIZES, TOKENS, tiny

# Two documents of five tokens, around one of three. An id comes back, and padding ends the row.
DOCUMENTS = [slice(0, 5), slice(5, 8), slice(8, 13)]
SEGMENT_IDS = np.array([[4] * 5 + [1] * 3 + [4] * 7])
ROW, MASK_PAD = TOKENS.ravel()[None, :15], np.arange(15)[None] >= 13

# The row is longer than those with learned positions allow, and than dynamic RoPE's first context.
PACKED = {
    "gpt2": CONFIGS["gpt2"].replace(max_length=6),
    "mistral": CONFIGS["mistral"],
    "qwen3": CONFIGS["qwen3"].replace(
        rope_scaling=nn.RopeScaling("dynamic", 4.0, original_max_positions=4)
    ),
    "roberta": CONFIGS["roberta"].replace(max_positions=8),
    "bert": models.BertConfig(max_positions=6, **SIZES),
    "t5": CONFIGS["t5"],
}


@pytest.mark.parametrize(
    "name",
    ["gpt2", "qwen3"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in ("mistral", "roberta", "bert", "t5")],
)
def test_each_document_gets_its_own_outputs_and_gradients(name, key):
    model = drawn(lambda: PACKED[name].replace(n_layers=1).init(key)).valid()

    def packed(model):
        if name != "t5":
            return model(ROW, mask_pad=MASK_PAD, segment_ids=SEGMENT_IDS)[:, :13]
        ids = {"segment_ids": SEGMENT_IDS, "decoder_segment_ids": SEGMENT_IDS[:, :13]}
        return model(ROW, ROW[:, :13], mask_pad=MASK_PAD, **ids)

    def alone(model):
        outputs = [model(*[ROW[:, each]] * (2 if name == "t5" else 1)) for each in DOCUMENTS]
        return jax.numpy.concatenate(outputs, 1)

    def with_gradients(function, params):
        output, backward = jax.vjp(lambda params: function(model.with_params(params)), params)
        gradients = jax.tree.leaves(backward(normal(*output.shape)))
        return output, jax.numpy.concatenate([x.ravel() for x in gradients])

    actual, expected = (
        compiled(lambda params, f=f: with_gradients(f, params))(model.params())
        for f in (packed, alone)
    )
    assert_close_by_norm(actual, expected)


def test_a_document_past_the_learned_positions_raises_or_gives_nan(key):
    model = drawn(lambda: PACKED["gpt2"].init(key)).valid()
    with pytest.raises(ValueError, match="got 6 in its positions, but expected below max_length"):
        model(ROW, segment_ids=SEGMENT_IDS)
    assert np.isnan(compiled(model)(ROW, segment_ids=SEGMENT_IDS)[0, -1]).all()


@pytest.mark.parametrize(
    ("name", "inputs", "ids", "message"),
    [
        ("qwen2", 1, SEGMENT_IDS, "gives one result for each row"),
        ("bert", 1, SEGMENT_IDS, "gives one result for each row"),
        ("t5", 2, SEGMENT_IDS, "needs both segment_ids and decoder_segment_ids"),
        ("llama", 1, SEGMENT_IDS[0], r"segment_ids of shape \(15,\), but expected \(1, 15\)"),
        ("llama", 1, MASK_PAD, "segment_ids .* expected ints"),
    ],
)
def test_ids_that_cannot_be_followed_are_refused(name, inputs, ids, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: tiny(name)(*[ROW] * inputs, segment_ids=ids))


def test_padding_and_other_rows_do_not_count_as_length_for_dynamic_rope(key):
    scaling = nn.RopeScaling("dynamic", 4.0, original_max_positions=8)
    model = drawn(lambda: CONFIGS["llama"].replace(n_layers=1, rope_scaling=scaling).init(key))
    tokens, steps = np.resize(TOKENS, (4, 24)), np.arange(24)
    is_real = np.stack([steps >= 18, steps < 6, steps >= 12, steps % 2 == 0])

    @compiled
    def logits(model):
        padded = model(tokens, mask_pad=~is_real)
        cached = model.decode(tokens, model.init_cache(4, 24), mask_pad=~is_real)[0]
        alone = [model(tokens[x][is_real[x]].reshape(2, -1)) for x in (slice(2), slice(2, 4))]
        return padded, cached, jax.numpy.concatenate([x.reshape(-1, x.shape[2]) for x in alone])

    *found, expected = logits(model.valid())
    assert_close_by_norm([np.asarray(x)[is_real] for x in found], [expected] * 2)


@pytest.mark.slow
def test_generation_reads_a_whole_prompt_at_its_own_length_for_dynamic_rope(key):
    model, tokens = drawn(lambda: PACKED["qwen3"].init(key)).valid(), np.tile(TOKENS[:2], 2)
    mask_pad = np.arange(tokens.shape[1]) < np.array([[0], [3]])
    token, cache = model._prefill(models.generation.Prompt(tokens, mask_pad), 1)
    found = compiled(lambda: model.decode(token[:, None], cache)[0])()
    assert_close_by_norm([found], [compiled(lambda: model(tokens, mask_pad=mask_pad))()[:, -1:]])
