"""Qwen3.5 and Gemma 3, without transformers."""

import json

import jax
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import models, nn, store, train
from burnjax.models import generation
from burnjax.store._internal import write_tensors
from burnjax.testing.assertions import compiled
from tests.helpers import assert_close_by_norm, assert_trees_equal, drawn
from tests.models.hub import update
from tests.models.test_packing import DOCUMENTS, MASK_PAD, ROW, SEGMENT_IDS
from tests.models.tiny import SIZES

_SIZES = {"full_attention_interval": 2, "d_head": 8, **SIZES}
CONFIGS = {
    "qwen3_5": models.Qwen35Config(linear_n_heads_qk=2, **_SIZES),
    "gemma3": models.Gemma3Config(sliding_window=3, **_SIZES),
}
TOWERS = {
    "qwen3_5": ("Qwen3_5", "model.language_model.", "model.visual.merger.weight"),
    "gemma3": ("Gemma3", "language_model.model.", "vision_tower.head.weight"),
}


def tiny(name, scale=0.5):
    return drawn(lambda: CONFIGS[name].init(jax.random.key(0)), scale=scale).valid()


def add_tower(name, folder):
    """Lay a saved text model out as the Hub's checkpoints with a vision tower are."""
    (architecture, prefix, tower), path = TOWERS[name], folder / "model.safetensors"
    tensors = {prefix + k.removeprefix("model."): np.array(x) for k, x in store.read(path).items()}
    write_tensors(path, tensors | {tower: np.eye(2, dtype=np.float32)}, {"format": "pt"})
    text = json.loads((folder / "config.json").read_text())
    fields = {"model_type": name, "architectures": [f"{architecture}ForConditionalGeneration"]}
    fields |= {"text_config": text, "vision_config": {"depth": 1}, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_packed_document_gets_its_own_logits(name):
    model = tiny(name)
    packed = compiled(model)(ROW, mask_pad=MASK_PAD, segment_ids=SEGMENT_IDS)
    rows = np.concatenate([ROW[:, each.start : each.start + 5] for each in DOCUMENTS])
    alone = np.asarray(compiled(model)(rows))
    expected = [row[: each.stop - each.start] for row, each in zip(alone, DOCUMENTS, strict=True)]
    assert_close_by_norm([packed[0, :13]], [np.concatenate(expected)])


@pytest.mark.parametrize("name", CONFIGS)
def test_every_leaf_of_the_cache_has_the_rows_first(name):
    cache = jax.eval_shape(lambda: tiny(name).init_cache(11, 7))
    assert {x.shape[0] for x in jax.tree.leaves(cache)} == {11}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_vision_tower_goes_back_under_the_files_own_names(name, tmp_path):
    models.save_pretrained(tiny(name), tmp_path / "given")
    add_tower(name, tmp_path / "given")
    model = models.from_pretrained(tmp_path / "given")
    assert_trees_equal(model.into_record(), tiny(name).into_record())
    models.save_pretrained(model, tmp_path / "saved")
    assert_trees_equal(
        *(store.read(tmp_path / x / "model.safetensors") for x in ("saved", "given"))
    )


_SCALED = {"sliding_attention": {"rope_type": "linear", "factor": 2.0}}


@pytest.mark.parametrize("has_tower", [False, True])
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"rope_parameters": _SCALED}, "one without scaling for sliding_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "a table for full_attention"),
        ("gemma3", {"rope_parameters": {"full_attention": 5}}, "a table for full_attention"),
        ("gemma3", {"layer_types": ["linear_attention"] * 2}, "layer_types has 2 names"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "for each of 2 layers"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3_5", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling depends"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5", {"partial_rotary_factor": 0.4}, "it would turn 3"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3, but should divide"),
    ],
)
def test_a_field_that_would_change_the_model_is_refused(name, fields, message, has_tower, tmp_path):
    models.save_pretrained(tiny(name), tmp_path)
    update(tmp_path / "config.json", **fields)
    if has_tower:
        add_tower(name, tmp_path)
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)


def test_a_decoder_of_mixed_blocks_goes_through_json():
    blocks = [CONFIGS["qwen3_5"].block_config(number) for number in range(2)]
    config = models.DecoderConfig(13, blocks)
    assert isinstance(config.blocks[0].attention, nn.GatedDeltaNetConfig)
    assert models.DecoderConfig.from_json(config.to_json()) == config


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_onnx_takes_any_batch_and_length(name, tmp_path):
    support = pytest.importorskip("tests.onnx.support", reason="Needs burnjax[onnx].")
    tokens = np.random.default_rng(0).integers(0, 13, (3, 70), np.int32)
    inputs = [tokens, np.arange(70)[None] < np.array([[0], [3], [1]])]
    examples, dynamic = [x[:2, :4] for x in inputs], {0: "batch", 1: "length"}
    # Small weights, since ONNX Runtime's sigmoid has few digits below -10, and a norm follows it.
    path, model = tmp_path / "model.onnx", tiny(name, scale=0.2)
    support.check_export(path, model, examples, inputs, ["mask_pad"], dynamic=dynamic)


@pytest.mark.slow
def test_a_cache_grows_without_reading_the_text_again(key, monkeypatch):
    model, prefills, prefill = tiny("qwen3_5"), [], generation._empty_cache
    whole = model.generate(ROW, 300, key=key, mask_pad=MASK_PAD)[:, -300:]
    monkeypatch.setattr(generation, "_FIRST_ROOM", 60)
    monkeypatch.setattr(generation, "_empty_cache", lambda *x: prefills.append(x) or prefill(*x))
    streamed = np.stack(list(model.stream(ROW, 300, key=key, mask_pad=MASK_PAD)), 1)
    assert (streamed.tolist(), len(prefills)) == (whole.tolist(), 1)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"devices": 2, "sharding": "fsdp", "activation_checkpointing": True}, 1e-5),
        ({"precision": "bfloat16"}, 0.05),
    ],
)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_learners_options_keep_a_packed_batchs_update(name, options, tolerance, key):
    if jax.device_count() < 2:
        pytest.skip("Needs two devices.")
    model = CONFIGS[name].init(key)
    batch = {"input_ids": ROW, "attention_mask": ~MASK_PAD, "segment_ids": SEGMENT_IDS}
    batch = {field: np.concatenate([x, x[:, ::-1]]) for field, x in batch.items()}

    def update_with(**options):
        learner = train.Learner(train.language_modelling, optax.sgd(1), **options)
        trained = learner.fit(model, [batch]).model.params()
        return np.concatenate([np.ravel(trained[id] - x) for id, x in model.params().items()])

    found, expected = update_with(**options), update_with()
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
