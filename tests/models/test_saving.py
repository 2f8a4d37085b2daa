"""A model keeps what it came with, whatever becomes of it and of the folders."""

import json
import os
import pickle
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

from burnjax import models, nn, store, train
from burnjax.models.family import FAMILIES
from tests.helpers import drawn, normal
from tests.models.test_families import with_fields
from tests.models.tiny import CONFIGS, TOKENS, BigramConfig, BigramFamily, tiny

ASSETS = {
    "tokenizer_config.json": '{"model_max_length": 7}',
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "generation_config.json": '{"eos_token_id": [2, 3], "do_sample": true, "own": 1}',
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": ".."}]',
    "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
    "2_Dense/model.safetensors": "its weights",
}
OTHERS = dict.fromkeys(["modeling.py", "1_Pooling/code.py", "onnx/model.onnx", "tf_model.h5"], "x")


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def with_tensors(folder, more):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(store.read(path) | more, path, {"format": "pt"})


def contents(folder):
    files = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
    tensors = store.read(files.pop("model.safetensors"))
    found = {name: path.read_text() for name, path in files.items()}
    found["config.json"] = json.loads(found["config.json"])
    return found | {name: (x.dtype, x.tolist()) for name, x in tensors.items()}


@pytest.fixture
def source(tmp_path):
    models.save_pretrained(tiny("llama"), folder := tmp_path / "source")
    with_fields(folder, eos_token_id=2, id2label={"0": "only"}, own={"a": [1]})
    with_tensors(folder, {"score.weight": normal(1, 8)})
    write_files(folder, ASSETS)
    return folder


def test_all_comes_back_but_code_and_other_weights_even_without_the_source(source, tmp_path):
    expected = contents(source)
    write_files(source, OTHERS)
    (tmp_path / "config.json").write_text("{}")  # What the module ".." would name.
    model = models.from_pretrained(source)
    shutil.rmtree(source)
    model = pickle.loads(pickle.dumps(jax.jit(lambda model: model)(model)))
    models.save_pretrained(model, tmp_path / "saved")
    assert contents(tmp_path / "saved") == expected


def test_models_are_one_tree_structure_if_only_their_weights_differ(source, tmp_path):
    first = models.from_pretrained(source)
    models.save_pretrained(first.map(lambda id, x: np.asarray(x) + 1), tmp_path / "tuned")
    assert jax.tree.structure(models.from_pretrained(tmp_path / "tuned")) == jax.tree.structure(
        first
    )
    write_files(source, {"chat_template.jinja": "another"})
    same = jax.jit(lambda model: model)
    same(first)
    models.save_pretrained(same(models.from_pretrained(source)), tmp_path / "saved")
    assert (tmp_path / "saved/chat_template.jinja").read_text() == "another"


@pytest.mark.slow
@pytest.mark.release
def test_it_lasts_through_quantizing_lora_training_and_a_resume(source, tmp_path, key):
    for epochs in (1, 2):
        model = nn.apply_lora(nn.quantize(models.from_pretrained(source)), 2, key=key)
        learner = train.Learner(
            train.language_modelling, optax.adam(0.1), epochs=epochs, directory=tmp_path / "run"
        )
        model = learner.fit(model, [TOKENS], resume=True).model
    models.save_pretrained(model, tmp_path / "saved")
    before, after = contents(source), contents(tmp_path / "saved")
    assert before.keys() == after.keys()
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {name for name in before if "proj" in name or "embed" in name}


def test_saving_in_place_changes_nothing_else(source):
    write_files(source, OTHERS)
    expected = contents(source)
    models.save_pretrained(models.from_pretrained(source), source)
    assert contents(source) == expected


def test_saving_over_links_leaves_the_cache_that_they_lead_to(source, tmp_path):
    shutil.copytree(source, linked := tmp_path / "linked", copy_function=os.symlink)
    expected, model = contents(source), models.from_pretrained(linked)
    changed = model.replace(config=model.config.replace(stop_tokens=[5]))
    models.save_pretrained(changed.map(lambda id, x: np.asarray(x) + 1), linked)
    assert contents(source) == expected != contents(linked)


@pytest.mark.parametrize("has_the_module", [True, False])
def test_saving_over_a_linked_subfolder_leaves_what_it_leads_to(source, tmp_path, has_the_module):
    shutil.copytree(source, out := tmp_path / "out")
    (out / "1_Pooling").rename(outside := tmp_path / "outside")
    (out / "1_Pooling").symlink_to(outside)
    (outside / "config.json").write_text("another's")
    models.save_pretrained(models.from_pretrained(source) if has_the_module else tiny("llama"), out)
    assert (outside / "config.json").read_text() == "another's"
    assert (out / "1_Pooling/config.json").exists() == has_the_module


def test_an_older_save_leaves_nothing_that_would_be_read(source, tmp_path):
    models.save_pretrained(tiny("bert"), plain := tmp_path / "plain")
    write_files(plain, {"vocab.txt": "a"})
    shards = ["model.safetensors.index.json", "model-00001-of-00002.safetensors"]
    write_files(source, dict.fromkeys([*shards, "pytorch_model.bin", "notes.txt"], "x"))
    models.save_pretrained(models.from_pretrained(plain), source)
    assert contents(source) == contents(plain) | {"notes.txt": "x"}


def test_a_tokenizer_that_was_saved_for_the_model_stays(source, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    write_files(saved, {"tokenizer.json": "mine"})
    for model in (models.from_pretrained(source), tiny("llama")):
        models.save_pretrained(model, saved)
        assert (saved / "tokenizer.json").read_text() == "mine"
        assert not (saved / "tokenizer_config.json").exists()


def test_a_changed_option_is_written_and_the_rest_stays(source, tmp_path, key):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}
    with_fields(source, rope_scaling=None, rope_parameters=rope)
    loaded = models.from_pretrained(source)
    config = loaded.config.replace(rope_theta=7.0, stop_tokens=[4])
    model = drawn(lambda: config.init(key)).replace(origin=loaded.origin)
    models.save_pretrained(model, tmp_path / "saved")
    assert models.from_pretrained(tmp_path / "saved").config == config
    saved = contents(tmp_path / "saved")
    assert saved["config.json"]["own"] == {"a": [1]}
    generation = json.loads(saved["generation_config.json"])
    assert generation == {"eos_token_id": 4, "do_sample": True, "own": 1}


def test_16_bit_weights_come_back_so_unless_that_would_round_them(tmp_path):
    half = tiny("llama").map(lambda id, x: np.asarray(x, jax.numpy.bfloat16))
    models.save_pretrained(half, source := tmp_path / "source")
    models.save_pretrained(model := models.from_pretrained(source), saved := tmp_path / "saved")
    assert contents(saved) == contents(source)
    tuned = model.with_params({"norm.gamma": np.asarray(model.norm.gamma.value) + 1e-4})
    for each in (tuned, models.from_pretrained(source, dtype="float32")):
        models.save_pretrained(each, saved)
        assert contents(saved)["config.json"]["dtype"] == "float32"
        assert contents(saved)["model.norm.weight"][1] == each.norm.gamma.value.tolist()


@pytest.mark.parametrize(
    ("name", "copy", "of"),
    [
        ("t5", "encoder.embed_tokens.weight", "shared.weight"),
        ("roberta", "lm_head.decoder.bias", "lm_head.bias"),
        ("llama", "lm_head.weight", "model.embed_tokens.weight"),
    ],
)
def test_a_tied_weights_copy_does_not_come_back_stale(tmp_path, name, copy, of):
    models.save_pretrained(tiny(name), tmp_path)
    with_tensors(tmp_path, {copy: store.read(tmp_path / "model.safetensors")[of]})
    models.save_pretrained(models.from_pretrained(tmp_path), tmp_path)
    assert copy not in store.read(tmp_path / "model.safetensors")


def test_a_model_without_its_head_keeps_the_pooler_but_not_the_labels(tmp_path):
    models.save_pretrained(source := tiny("bert"), tmp_path)
    models.save_pretrained(models.from_pretrained(tmp_path, head="none"), tmp_path)
    saved = contents(tmp_path)
    assert saved["pooler.dense.weight"][1] == source.pooler.dense.weight.value.tolist()
    assert saved["config.json"]["architectures"] == ["BertModel"]
    assert not {"classifier.weight", "id2label"} & {*saved, *saved["config.json"]}


class RenamedFamily(models.BertFamily):
    model_type = "renamed"


@pytest.mark.parametrize("family", [BigramFamily, RenamedFamily])
def test_a_users_family_keeps_it_too(tmp_path, monkeypatch, key, family):
    monkeypatch.setitem(FAMILIES, family.model_type, family())
    config = BigramConfig(3) if family is BigramFamily else CONFIGS["bert"]
    models.save_pretrained(drawn(lambda: config.init(key)), source := tmp_path / "source")
    with_fields(source, model_type=family.model_type, own=1)
    write_files(source, ASSETS)
    model = pickle.loads(pickle.dumps(jax.jit(lambda x: x)(models.from_pretrained(source))))
    models.save_pretrained(model, tmp_path / "saved")
    assert contents(tmp_path / "saved") == contents(source)
