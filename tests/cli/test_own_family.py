"""A family from outside the package, trained from a config."""

import contextlib
import importlib
import json
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, store
from burnjax.models.family import FAMILIES
from burnjax.run.config.run_config import RunConfig
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.trained import load_run
from tests.cli.test_fine_tuning import write_model
from tests.helpers import assert_trees_equal, drawn
from tests.models.tiny import SIZES

CODE = """
import dataclasses

from burnjax import models, nn


class ScaledEmbedding(nn.Embedding):
    scale: float = 1.0

    def forward(self, tokens):
        return self.scale * super().forward(tokens)


class ScaledConfig(models.LlamaConfig):
    scale: float | None = 4.0

    def init(self, key):
        model = super().init(key)
        return model.replace(
            embedding=ScaledEmbedding(model.embedding.weight, scale=self.scale or 1.0)
        )


class ScaledFamily(models.LlamaFamily):
    model_type, config_class = "scaled", ScaledConfig
    fields = {**models.LlamaFamily.fields, "embedding_scale": "scale"}
    scratch_options = {"d_model": 8, "d_ff": 8, "n_heads": 2, "n_layers": 1}
    learning_rate = 0.02
"""
TEXT = 'data = {kind = "text", path = "t.txt", length = 8}\n'
TEXTS = 'data = {kind = "csv", path = "reviews.csv", target = "label"}\n'
FAMILY = 'family = "scaled:ScaledFamily"'


@contextlib.contextmanager
def new_process():
    """What is registered or imported within is forgotten afterwards."""
    families = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(families)
    sys.modules.pop("scaled", None)


@pytest.fixture(autouse=True)
def _files(run, monkeypatch):
    Path("scaled.py").write_text(CODE)
    Path("t.txt").write_text("good film bad plot " * 60)
    rows = [f"{'film ' * (n % 4)}{('good', 'bad')[n % 2]},{'ab'[n % 2]}" for n in range(40)]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    monkeypatch.syspath_prepend(Path.cwd())
    with new_process():
        yield


def write_scaled(**options):
    scaled = importlib.import_module("scaled")
    models.register_family(scaled.ScaledFamily)
    config = scaled.ScaledConfig(**SIZES | {"n_layers": 1}, **options)
    write_model("source", drawn(lambda: config.init(jax.random.key(0))))


def test_it_trains_resumes_evaluates_and_generates_from_the_command_line(run):
    train = 'train = {epochs = 2}\nschedule = {kind = "constant"}'
    Path("run.toml").write_text(f"{TEXT}model = {{{FAMILY}, scale = 3.0}}\n{train}")

    def command(text, **options):
        with new_process():
            return run(text, **options)

    whole = command("train run.toml --out whole")
    assert "Running the code that model.family names" in whole.err
    command("train run.toml --out run --set train.epochs=1")
    command("train run/config.toml --out run --resume --set train.epochs=2")
    assert_trees_equal(*(store.read(f"{x}/model.safetensors") for x in ("run", "whole")))
    loss = json.loads(whole.out)["valid"]["loss"]
    assert json.loads(command("evaluate run --trust-code").out)["loss"] == pytest.approx(loss)
    assert command("generate run --trust-code --prompt good --tokens 1").out.startswith("good")
    assert "--trust-code" in command("evaluate run", status=2).err
    models.register_family(importlib.import_module("scaled").ScaledFamily)  # So it needs no trust.
    assert load_run(Path("run")).model.embedding.scale == 3


def test_a_pretrained_one_is_fine_tuned_from_python_and_predicts_without_its_source(run):
    Path("run.toml").write_text(f'{TEXTS}model.pretrained = "source"\ntrain.epochs = 1')
    with new_process():
        write_scaled(scale=None)
        bj.run.train("run.toml", "run")
        expected = bj.run.load("run").predict(["good"])
    tables = tomllib.loads(Path("run/config.toml").read_text())
    assert (tables["model"]["kind"], tables["optimizer"]["lr"]) == ("scaled", 0.02)
    assert "models.register_family" in run("train run.toml", status=2).err
    Path("source").rename("gone")
    with new_process():
        assert bj.run.load("run", trust_code=True).predict(["good"]) == expected
        model = load_run(Path("run")).model
        assert (type(model.embedding).__name__, model.config.scale) == ("ScaledEmbedding", None)
        models.save_pretrained(model, "tuned")
        assert json.loads(Path("tuned/config.json").read_text())["model_type"] == "scaled"
    Path("scaled.py").rename("moved.py")
    importlib.invalidate_caches()
    assert "there is no module 'scaled'" in run("evaluate run --trust-code", status=2).err
    run("predict run reviews.csv --set model.family=moved:ScaledFamily")
    sys.modules.pop("moved")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ('kind = "scaled"', "must be registered, or named by model.family"),
        ('kind = "scaled", family = "__main__:ScaledFamily"', "it is not registered"),
        (f'kind = "llama", {FAMILY}', "model.kind is 'llama', but that of scaled:ScaledFamily"),
        ('family = "scaled:ScaledConfig"', "expected a subclass of models.Family"),
        ('kind = "llama", family = "scaled"', "expected 'package.module:Family'"),
    ],
)
def test_a_family_that_is_not_there_is_explained(run, model, message):
    Path("run.toml").write_text(f"{TEXT}model = {{{model}}}")
    assert message in run("train run.toml", status=2).err


def test_its_weights_fix_its_own_options_and_it_is_never_its_base(run):
    write_scaled()
    for model, message in [("scale = 2.0", "source needs 4.0"), ('kind = "llama"', "but no llama")]:
        Path("run.toml").write_text(f'{TEXT}model = {{pretrained = "source", {model}}}')
        assert message in run("train run.toml", status=2).err


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "bert", "roberta", "vit", "resnet"])
def test_a_subclass_of_any_family_builds_its_own_model(name, key):
    base = type(FAMILIES[name])

    class Marked(bj.Module):
        inner: bj.Module
        config: bj.Config

    class MarkedConfig(base.config_class):
        def init(self, key):
            return Marked(super().init(key), self)

    class MarkedFamily(base):
        model_type, config_class = "marked", MarkedConfig

    models.register_family(MarkedFamily)
    tokens = {"input_shape": (8,), "vocab_size": 9, "pad_token": 1}
    inputs = {"input_shape": (1, 16, 16)} if name in ("vit", "resnet") else tokens
    preprocessing = Preprocessing("classification", classes=("a", "b", "c"), **inputs)
    config = RunConfig.from_tables({"data": {"kind": "digits"}, "model": {"kind": "marked"}}, "")
    stored = RunConfig.from_tables(config.resolved(preprocessing), "")
    model = stored.model.to_load_into(preprocessing, key)
    assert (type(model), type(model.config)) == (Marked, MarkedConfig)
    assert getattr(model.config, "model_type", name) == name
    x = np.ones((2, *inputs["input_shape"]), int if inputs is tokens else np.float32)
    assert jax.eval_shape(lambda model: model.inner.valid()(x), model).shape == (2, 3)
