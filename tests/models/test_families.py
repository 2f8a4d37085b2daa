"""Each family of pretrained models, saved to a folder and loaded again."""

import json
import os

import jax
import numpy as np
import pytest
import safetensors.numpy

import burnjax as bj
from burnjax import models, nn, store
from burnjax.models.family import FAMILIES
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, assert_trees_equal, drawn, normal
from tests.models.tiny import CONFIGS, MASK_PAD, SIZES, TOKENS, inputs_for, tiny


@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_model_loads_again(name, tmp_path):
    model = tiny(name)
    models.save_pretrained(model, tmp_path)
    loaded = models.from_pretrained(tmp_path)
    assert not loaded.training
    assert repr(loaded.replace(config=model.config)) == repr(model)
    assert_trees_equal(loaded.into_record(), model.into_record())


@pytest.mark.parametrize("name", ["bert", "roberta", "qwen2", "gpt2", "t5"])
def test_padding_on_either_side_changes_nothing(name):
    model = tiny(name)
    run = compiled(lambda model, *inputs, **mask: model(*inputs, **mask))
    _, *rest = inputs_for(name)
    padded = run(model, TOKENS, *rest, mask_pad=MASK_PAD)
    for row in (1, 2):
        is_real = ~MASK_PAD[row]
        alone = run(model, TOKENS[row, is_real][None], *(x[row, None] for x in rest))[0]
        has_steps = padded.ndim == 3 and name != "t5"
        assert_trees_close(padded[row][is_real] if has_steps else padded[row], alone)


def test_a_new_classifier_keeps_the_pooler_and_needs_no_mask(tmp_path, key):
    models.save_pretrained(source := tiny("bert"), tmp_path)
    model = models.from_pretrained(tmp_path, num_labels=5, key=key, dtype="bfloat16")
    assert {x.dtype.name for x in model.params().values()} == {"bfloat16"}
    kept = model.pooler.dense.weight.value
    np.testing.assert_array_equal(kept, np.asarray(source.pooler.dense.weight.value, kept.dtype))
    assert model.head.d_output == 5
    run, tokens = compiled(models.Bert.forward), np.where(MASK_PAD, 0, TOKENS)
    np.testing.assert_array_equal(run(model, tokens), run(model, tokens, mask_pad=MASK_PAD))


def test_the_pad_token_is_the_tokenizers(tmp_path):
    models.save_pretrained(tiny("bert"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n<pad>\n[MASK]")
    assert models.from_pretrained(tmp_path, num_labels=2).config.pad_token == 3


def test_another_head_needs_its_weights(tmp_path):
    models.save_pretrained(tiny("bert"), tmp_path)
    assert models.from_pretrained(tmp_path, head="none").head is None
    with pytest.raises(bj.InputError, match=r"'transform\.dense\.weight' is missing \(as 'cls\."):
        models.from_pretrained(tmp_path, head="masked_lm")
    with pytest.raises(ValueError, match="has no head 'causal_lm'"):
        models.from_pretrained(tmp_path, head="causal_lm")


def test_a_tensor_that_the_config_does_not_explain_is_refused(tmp_path):
    models.save_pretrained(tiny("mistral"), tmp_path)
    extra = {"model.layers.0.self_attn.q_norm.weight": normal(4)}
    tensors = store.read(tmp_path / "model.safetensors") | extra
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(bj.InputError, match=r"q_norm\.weight' is unexpected"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type='relative"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("bert", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("bert", {"architectures": ["BertForQuestionAnswering"]}, "pass num_labels or head"),
        ("roberta", {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config="),
        ("mistral", {"layer_types": ["full_attention"]}, "layer_types="),
        ("vit", {"model_type": "swin"}, "'swin' model, which burnjax lacks"),
    ],
)
def test_a_field_that_would_change_the_model_is_refused_by_name(tmp_path, name, fields, message):
    models.save_pretrained(tiny(name), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)


def test_a_model_that_its_config_would_not_build_is_not_saved(tmp_path):
    changed = bj.replace_at(tiny("llama"), "blocks.1.mlp.activation", nn.Relu())
    with pytest.raises(ValueError, match=r"blocks\.1\.mlp\.activation is Relu.* make it Silu"):
        models.save_pretrained(changed, tmp_path)
    windowed = drawn(lambda: CONFIGS["llama"].replace(sliding_window=3).init(jax.random.key(0)))
    with pytest.raises(ValueError, match="window is 3"):
        models.save_pretrained(windowed, tmp_path)
    with pytest.raises(ValueError, match="got a Relu"):
        models.save_pretrained(nn.Relu(), tmp_path)
    assert not os.listdir(tmp_path)  # noqa: PTH208


def test_adapters_are_merged_on_saving(tmp_path, key):
    model = drawn(lambda: nn.apply_lora(CONFIGS["llama"].init(key), 2, key=key)).valid()
    models.save_pretrained(model, tmp_path)
    run = compiled(models.Llama.forward)
    assert_trees_close(run(models.from_pretrained(tmp_path), TOKENS), run(model, TOKENS), 1e-4)


def test_a_user_can_add_a_family(tmp_path, monkeypatch):
    class Bigram(bj.Module):
        table: nn.Embedding
        config: bj.Config

    class BigramConfig(bj.Config):
        vocab_size: int

        def init(self, key):
            return Bigram(nn.EmbeddingConfig(self.vocab_size, self.vocab_size).init(key), self)

    class BigramFamily(models.Family):
        model_type, config_class, architectures = "bigram", BigramConfig, {"Bigram": "none"}
        fields, weights = {"size": "vocab_size"}, {"table": "counts"}

    monkeypatch.setitem(FAMILIES, "bigram", None)  # So that it is removed afterwards.
    models.register_family(BigramFamily)
    models.save_pretrained(model := BigramConfig(3).init(jax.random.key(0)), tmp_path)
    assert list(store.read(tmp_path / "model.safetensors")) == ["counts.weight"]
    assert_trees_equal(models.from_pretrained(tmp_path), model.valid())


def test_an_attention_mask_of_transformers_is_explained():
    with pytest.raises(ValueError, match="pass `attention_mask == 0`"):
        tiny("bert")(TOKENS, mask_pad=(~MASK_PAD).astype(np.int32))
    with pytest.raises(bj.InputError, match="the head 'sequence_classification' needs one"):
        models.BertConfig(head="sequence_classification", **SIZES)
