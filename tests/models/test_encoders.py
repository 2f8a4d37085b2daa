"""What ModernBERT, DINOv2, CLIP and SigLIP do besides matching transformers."""

import json

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import models
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_equal, normal
from tests.models.encoders import CONFIGS, tiny, write_json
from tests.models.tiny import TOKENS


@pytest.mark.parametrize("name", ["modernbert", "dinov2", "clip", "siglip"])
def test_a_saved_model_comes_back(name, tmp_path):
    models.save_pretrained(tiny(name), tmp_path)
    assert_trees_equal(models.from_pretrained(tmp_path).params(), tiny(name).params())


@pytest.mark.parametrize(
    ("name", "table", "fields", "message"),
    [
        ("modernbert", None, {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ("modernbert", None, {"layer_types": ["full_attention"]}, "layer_types is"),
        ("modernbert", None, {"global_attn_every_n_layers": 0}, "global_attn_every_n_layers"),
        ("modernbert", None, {"hidden_activation": "mish"}, "hidden_activation"),
        ("modernbert", None, {"is_causal": True}, "is_causal"),
        ("dinov2", None, {"image_size": [12, 8]}, "image_size"),
        ("dinov2", None, {"head_dim": 2}, "head_dim"),
        ("clip", "text_config", {"eos_token_id": [2, 3]}, "text_config.eos_token_id"),
        ("clip", "text_config", {"hidden_act": "mish"}, "text_config.hidden_act"),
        ("clip", "text_config", {"num_hidden_layers": 10**9}, "text_config.num_hidden_layers"),
        ("clip", None, {"vision_config": 3}, "vision_config is 3"),
        ("siglip", "vision_config", {"vision_use_head": False}, "vision_use_head"),
        ("siglip", "text_config", {"projection_size": 3}, "projection_size"),
    ],
)
def test_a_field_that_is_not_applied_is_refused_by_name(name, table, fields, message, tmp_path):
    models.save_pretrained(tiny(name), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (config[table] if table else config).update(fields)
    write_json(tmp_path / "config.json", config)
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)


def test_clips_older_table_outranks_the_newer_one(tmp_path):
    models.save_pretrained(tiny("clip"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    older = {"text_config_dict": config["text_config"] | {"hidden_act": "relu"}}
    write_json(tmp_path / "config.json", config | older | {"vision_config_dict": None})
    assert models.from_pretrained(tmp_path).config.text.activation == "relu"


def test_a_modernbert_without_a_head_gets_a_whole_new_one(tmp_path):
    models.save_pretrained(tiny("modernbert"), tmp_path)
    model = models.from_pretrained(tmp_path, num_labels=3)
    assert {id.partition(".")[0] for id in model.origin.new_ids} == {"head", "transform"}


@pytest.mark.slow
def test_modernbert_gives_a_packed_document_what_it_gives_it_alone():
    ids, features = np.array([[0, 0, 0, 1, 1, 1, 1]]), compiled(models.ModernBert.features)
    packed = features(tiny("modernbert"), TOKENS[:1], segment_ids=ids)
    np.testing.assert_allclose(
        packed[:, 3:], features(tiny("modernbert"), TOKENS[:1, 3:]), atol=1e-5
    )


@pytest.mark.slow
def test_clip_reads_a_text_alike_with_padding_on_either_side():
    tokens = np.array([[2, 5, 3, 3, 3], [3, 3, 2, 5, 3]])
    mask_pad = np.array([[0, 0, 0, 1, 1], [1, 1, 0, 0, 0]], bool)
    right, left = compiled(models.Clip.encode_texts)(tiny("clip"), tokens, mask_pad=mask_pad)
    np.testing.assert_allclose(right, left, atol=1e-6)


def test_stochastic_depth_drops_whole_rows(key):
    config = CONFIGS["dinov2"].replace(drop_path=0.5, n_layers=1)
    layer = jax.eval_shape(config.init, key).blocks[0].mlp_output_norm
    layer = layer.replace(gamma=bj.Param(np.ones(8, np.float32)))
    rows = np.asarray(
        compiled(lambda x: layer.apply(x, key=key)[0])(np.ones((20, 3, 8), np.float32))
    )
    assert {tuple(np.unique(row)) for row in rows} == {(0,), (2,)}


@pytest.mark.parametrize("shape", [(2, 1, 8, 8), (2, 8, 8, 3), (2, 3, 3, 8), (3, 8, 8)])
def test_dinov2_names_the_shape_that_it_takes(shape):
    with pytest.raises(ValueError, match=r"expected \(batch, 3, height, width\)"):
        tiny("dinov2")(normal(*shape))
