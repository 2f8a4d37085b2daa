"""Each family of pretrained models, saved to a folder and loaded again."""

import json
import os
import re
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import burnjax as bj
from burnjax import models, nn, store
from burnjax.models.family import FAMILIES
from burnjax.testing.assertions import compiled
from burnjax.train.mixed_precision import with_compute_dtype
from tests.helpers import assert_trees_close, assert_trees_equal, drawn, normal
from tests.models.tiny import (
    CONFIGS,
    MASK_PAD,
    SIZES,
    TOKENS,
    BigramConfig,
    BigramFamily,
    inputs_for,
    tiny,
)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_model_loads_again(name, tmp_path):
    model = tiny(name)
    models.save_pretrained(model, tmp_path)
    loaded = models.from_pretrained(tmp_path)
    assert not loaded.training
    assert repr(loaded.replace(config=model.config, origin=None)) == repr(model)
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


@pytest.mark.parametrize(
    ("settings", "tokenizer", "expected"),
    [
        ({"pad_token": "<pad>"}, {"added_tokens": [{"content": "<pad>", "id": 3}]}, 3),
        ({"pad_token": {"content": "p"}, "added_tokens_decoder": {"4": {"content": "p"}}}, {}, 4),
        ({}, {}, 0),
        ({"pad_token": "<pad>"}, {}, None),
    ],
)
def test_the_pad_token_is_the_tokenizers_without_transformers_too(
    tmp_path, monkeypatch, settings, tokenizer, expected
):
    monkeypatch.setitem(sys.modules, "transformers", None)
    models.save_pretrained(tiny("bert"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    if expected is None:
        with pytest.raises(bj.InputError, match=r"pad token '<pad>'.*burnjax\[hub\]"):
            models.from_pretrained(tmp_path, num_labels=3)
    else:
        assert models.from_pretrained(tmp_path, num_labels=3).config.pad_token == expected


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
        ("roberta", {"tie_word_embeddings": False}, "'head.weight' is missing"),
        ("llama", {"rope_scaling": {"rope_type": "axial"}}, "rope_type is 'axial'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config="),
        ("mistral", {"layer_types": ["full_attention"]}, "layer_types="),
        ("vit", {"model_type": "swin"}, "'swin' model, which burnjax lacks"),
    ],
)
def test_a_field_that_would_change_the_model_is_refused_by_name(tmp_path, name, fields, message):
    models.save_pretrained(tiny(name), tmp_path)
    with_fields(tmp_path, **fields)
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


def with_fields(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", ["bert", "distilbert", "vit", "llama", "qwen2", "t5", "gpt2"])
def test_a_field_of_the_wrong_kind_or_size_is_named(tmp_path, name):
    models.save_pretrained(tiny(name), tmp_path)
    given = json.loads((tmp_path / "config.json").read_text())
    more = ["rope_scaling", "rope_parameters"] * (name in ("llama", "qwen2"))
    unread = {"dtype", "label2id", "is_encoder_decoder"}
    for field in sorted({*given, *more} - unread):
        is_count = "layer" in field and type(given.get(field)) is int
        for value in ["linear", [[-1]], *[100_000, 9_000] * is_count]:
            if field in ("feed_forward_proj", "model_type") and value == "linear":
                continue  # These may be any name.
            others = {k: x for k, x in given.items() if k != "rope_scaling"}
            (tmp_path / "config.json").write_text(json.dumps(others | {field: value}))
            with pytest.raises(bj.InputError) as raised:
                models.from_pretrained(tmp_path)
            assert field in str(raised.value).replace(str(tmp_path), ""), value


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, "num_hidden_layers is 1, but the file has 2"),
        ("gpt2", {"num_hidden_layers": 500}, "num_hidden_layers is 500, but the file has 2"),
        ("t5", {"num_decoder_layers": 500}, "num_decoder_layers is 500, but the file has 2"),
        ("llama", {"intermediate_size": 10**9}, r"Check intermediate_size \(1000000000\)\."),
        ("bert", {"vocab_size": 10**30}, "vocab_size is 1000.*, but the limit is"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": "2"}}, "rope_scaling has factor="),
    ],
)
def test_a_size_that_the_weights_do_not_have_is_named(tmp_path, name, fields, message):
    models.save_pretrained(tiny(name), tmp_path)
    with_fields(tmp_path, **fields)
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("has_base", [True, False])
def test_a_peft_adapter_is_never_ignored(tmp_path, monkeypatch, has_base):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--some--model", "a" * 40
    for folder in (cached / "refs", snapshot := cached / "snapshots" / commit):
        folder.mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    if has_base:
        models.save_pretrained(tiny("llama"), snapshot)
    (snapshot / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for source in (snapshot, "some/model"):
        with pytest.raises(bj.InputError, match="has a PEFT adapter"):
            models.from_pretrained(source)
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        models.save_pretrained(tiny("llama"), snapshot)


@pytest.mark.parametrize("name", ["bert", "qwen2", "distilbert", "vit"])
def test_num_labels_keeps_a_trained_head_of_that_size_and_its_kind_at_any(tmp_path, name):
    models.save_pretrained(source := tiny(name), tmp_path)
    with_fields(tmp_path, problem_type="multi_label_classification")
    same = models.from_pretrained(tmp_path, num_labels=source.config.d_output)
    assert_trees_equal(same.into_record(), source.into_record())
    assert same.config.labels == models.from_pretrained(tmp_path).config.labels
    other = models.from_pretrained(tmp_path, num_labels=5)
    assert (other.config.head, other.head.d_output) == (source.config.head, 5)
    models.save_pretrained(other, tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert list(fields["label2id"]) == [f"LABEL_{n}" for n in range(5)]
    assert "problem_type" not in fields


def test_a_head_of_another_kind_is_new_even_if_its_size_fits(tmp_path):
    models.save_pretrained(source := tiny("bert"), tmp_path)
    model = models.from_pretrained(tmp_path, num_labels=3, head="token_classification")
    assert not np.allclose(model.head.weight.value, source.head.weight.value)
    assert model.config.labels == ()


def test_lora_leaves_a_new_head_trainable_and_freezes_a_trained_one(tmp_path, key):
    def trained(model, pattern="blocks.0.attention.query.*"):
        tuned = jax.eval_shape(lambda: nn.apply_lora(model, 2, key=key, pattern=pattern))
        return {id for id in tuned.params() if "lora_" not in id}

    models.save_pretrained(tiny("roberta"), tmp_path)
    model = models.from_pretrained(tmp_path, num_labels=3)
    new = {"head.weight", "head.bias", "pooler.dense.weight", "pooler.dense.bias"}
    assert trained(model) == trained(nn.quantize(model, pattern="head.*")) == new
    assert trained(nn.Sequential([model]), "*.query.*") == {f"layers.0.{id}" for id in new}
    assert {id.removesuffix(".base") for id in trained(model, "*")} == new
    models.save_pretrained(model, tmp_path)
    assert not trained(models.from_pretrained(tmp_path, num_labels=3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_a_t5_whose_mlps_pass_the_range_of_float16_works_in_it(tmp_path, key, name):
    model = drawn(lambda: CONFIGS[name].replace(d_head=4).init(key), scale=0.25).valid()
    factors, params = {"linear_inner|mlp.up": 8, "linear_outer|down": 4e4}, model.params()
    large = {
        id: by * x for at, by in factors.items() for id, x in params.items() if re.search(at, id)
    }
    models.save_pretrained(model := model.with_params(large), tmp_path)
    outputs = compiled(lambda block, x: block.mlp(block.mlp_norm(x)))(
        model.encoder.blocks[0], normal(3, 7, 8)
    )
    assert max(np.abs(x).max() for x in large.values()) < 65504 < np.abs(outputs).max()
    half, run = models.from_pretrained(tmp_path, dtype="float16"), compiled(models.T5.forward)
    expected = run(model, *inputs_for(name))
    assert run(half, *inputs_for(name)).dtype == np.float16
    for each in (half, with_compute_dtype(model, "float16")):
        np.testing.assert_allclose(run(each, *inputs_for(name)), expected, rtol=0, atol=0.01)
    if name == "t5":
        logits, _ = compiled(
            lambda t5: t5.decode(TOKENS[:, :4], t5.init_cache(t5.encode(TOKENS), 4))
        )(half)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=0.01)
