"""A text with a target is cut only at the model's limit, and a prediction says when."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import burnjax as bj
from tests.cli.test_fine_tuning import TEXTS, prepared, write_model
from tests.cli.test_released import V0_2, V1
from tests.helpers import assert_trees_equal
from tests.models.tiny import CONFIGS

SMALL = "d_model = 8, d_ff = 8, n_heads = 2, n_layers = 1"


def text(words, last):
    return "film " * (words - 1) + last


def write_texts(lengths, path="reviews.csv"):
    rows = [f"{text(n, ('good', 'bad')[at % 2])},{'ab'[at % 2]}" for at, n in enumerate(lengths)]
    Path(path).write_text("\n".join(["text,label", *rows]))


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(
    ("model", "longest", "limit"),
    [
        ('kind = "transformer_classifier"', 6, 256),
        ('kind = "transformer_classifier"', 300, 512),
        ('kind = "transformer_classifier"', 5000, 1024),
        ('kind = "transformer_classifier", max_length = 4', 6, 4),
        ('kind = "gpt"', 6, 256),
        ('kind = "bert"', 6, 512),
        ('kind = "bert", max_positions = 32', 300, 32),
        ('kind = "llama"', 6, 2048),
        ('kind = "burnjax.models:TransformerClassifierConfig"', 300, 304),
        ('pretrained = "bert"', 6, 512),
        ('pretrained = "gpt2"', 6, CONFIGS["gpt2"].max_length),
        ('pretrained = "llama"', 6, CONFIGS["llama"].max_positions),
    ],
)
def test_the_limit_is_the_models(monkeypatch, model, longest, limit):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_texts([6] * 39 + [longest])
    if model.startswith("pretrained"):
        write_model(model.split('"')[1])
    config, data = prepared(f"{TEXTS}model = {{{model}}}")
    assert data.preprocessing.input_shape == (limit,)
    assert data.preprocessing.variable_length == (config.model.kind is not None)
    config.resolved(data.preprocessing)


def bag_of_words(key, vocab_size, d_output):
    return bj.nn.EmbeddingConfig(vocab_size, d_output).init(key)


@pytest.mark.usefixtures("run")
def test_the_limit_may_be_set_for_a_function_that_does_not_take_it(monkeypatch, key):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_texts([6] * 40)
    config, data = prepared(
        f'{TEXTS}model = {{kind = "{__name__}:bag_of_words", max_length = 2000}}'
    )
    assert data.preprocessing.input_shape == (2000,)
    assert isinstance(config.model.build(data.preprocessing, key), bj.nn.Embedding)


@pytest.mark.usefixtures("run")
def test_a_few_long_texts_are_whole_and_widen_few_batches():
    lengths = [6] * 1000
    lengths[100::200] = [300] * 5
    write_texts(lengths)
    config, data = prepared(f'{TEXTS}model.kind = "transformer_classifier"')
    rows = data.splits["train"]
    batches = [x for x, _ in config.data.loader(rows, data.preprocessing, 30, seed=0)]
    counts = np.concatenate([(x != data.preprocessing.pad_token).sum(1) for x in batches])
    assert sorted(counts) == sorted(len(text.split()) for text, _ in rows)
    assert sorted(x.shape[1] for x in batches) == [16] * 29 + [304]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        f'kind = "transformer_classifier", {SMALL}',
        'pretrained = "bert"',
        pytest.param(f'kind = "gpt", {SMALL}', marks=pytest.mark.release),
        pytest.param(f'kind = "llama", max_positions = 64, {SMALL}', marks=pytest.mark.release),
    ],
)
def test_a_model_of_short_texts_reads_long_ones_and_says_when_it_cannot(run, model):
    write_texts(np.arange(48) // 2 % 6 + 1)  # So that the word decides, wherever it stands.
    write_model("bert")
    Path("run.toml").write_text(f"{TEXTS}model = {{{model}}}\noptimizer.lr = 0.02")
    assert "are cut" not in run("train run.toml --out run --set train.epochs=25").err
    predictor, texts = bj.run.load("run"), [text(11, "good"), text(40, "bad"), text(11, "bad")]
    found = predictor.predict(texts)
    assert "truncated" not in found[0]
    chances = np.array([each["probabilities"]["a"] for each in found])
    assert abs(chances[0] - chances[2]) > 1e-3
    assert predictor.predict(texts[1:2])[0]["probabilities"] == found[1]["probabilities"]

    run("export run --format stablehlo --format onnx")
    tokens = predictor.encode(texts)
    exported = jax.export.deserialize(bytearray(Path("run/model.stablehlo").read_bytes()))
    session = pytest.importorskip("onnxruntime").InferenceSession("run/model.onnx")
    for logits in exported.call(tokens), session.run(None, {"inputs": tokens.astype(int)})[0]:
        np.testing.assert_allclose(jax.nn.softmax(logits)[:, 0], chances, atol=1e-4)

    write_texts([6, 600], "new.csv")
    printed = run("predict run new.csv")
    assert [x["truncated"] for x in csv.DictReader(io.StringIO(printed.out))] == ["False", "True"]
    assert "1 of 2 texts are cut" in printed.err
    assert json.loads(run("evaluate run --data new.csv").out)["truncated"] == 1


@pytest.mark.slow
def test_a_run_of_several_widths_resumes_exactly_in_mid_epoch(run):
    write_texts(np.resize([3, 3, 5, 9, 30], 50))
    options = "epochs = 2, batch_size = 8, checkpoint_every = 2, keep_checkpoints = 9"
    model = f'kind = "transformer_classifier", {SMALL}'
    Path("run.toml").write_text(f"{TEXTS}model = {{{model}}}\ntrain = {{{options}}}")
    run("train run.toml --out run")
    unbroken = bj.store.read("run/model.safetensors")
    for path in sorted(Path("run/checkpoints").glob("step-*"))[1:]:
        path.unlink()
    Path("run/summary.json").write_text('{"status": "interrupted", "format_version": 1}')
    assert "Resuming after step 2" in run("train run.toml --out run --resume").err
    assert_trees_equal(bj.store.read("run/model.safetensors"), unbroken)


def test_a_stored_run_keeps_its_length_and_says_when_it_cuts():
    predictor = bj.run.load(V1 / "texts")
    (limit,) = json.loads((V1 / "texts/preprocessing.json").read_text())["input_shape"]
    texts = ["good " * count for count in (limit, limit + 1)]
    assert predictor.encode(["good"]).shape == (1, limit)
    whole, cut = predictor.predict(texts)
    assert (whole["truncated"], cut["truncated"]) == (False, True)
    assert whole["probabilities"] == cut["probabilities"]


@pytest.mark.slow
def test_a_stored_fine_tuning_resumes_with_the_config_that_began_it(run):
    shutil.copytree(V0_2, "runs")
    run("train runs/bert/run.toml --out runs/bert/stopped --resume")
    found, released = (
        json.loads(Path("runs/bert", x, "summary.json").read_text())["valid"]
        for x in ("stopped", "unbroken")
    )
    assert found == pytest.approx(released, abs=1e-4)
