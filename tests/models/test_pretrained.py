"""Models from the Hugging Face Hub, beside the libraries that published them."""

import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, store
from burnjax.cli import main
from tests.helpers import normal

downloads = pytest.mark.skipif(
    "BURNJAX_DOWNLOADS" not in os.environ,
    reason="Downloads 500 MB, and needs timm and transformers. Set BURNJAX_DOWNLOADS=1.",
)


@pytest.fixture
def timm(monkeypatch):
    """timm imports torchvision, which its ResNets do not use, and which may not fit torch."""
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    for part in [*parts, ".models", ".models.feature_extraction"]:
        monkeypatch.setitem(sys.modules, f"torchvision{part}", mock.MagicMock())
    return importlib.import_module("timm")


@downloads
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_a_resnet_gives_timms_logits(name, timm):
    import torch

    x, theirs = normal(2, 3, 224, 224), timm.create_model(name, pretrained=True).eval()
    logits = jax.jit(models.ResNet.forward)(models.from_pretrained(f"timm/{name}"), x)
    np.testing.assert_allclose(logits, theirs(torch.tensor(x)).detach(), atol=1e-3, rtol=0)


@downloads
def test_distilgpt2_gives_the_logits_and_the_greedy_text_of_transformers():
    import transformers

    name = "distilbert/distilgpt2"
    ours, theirs = models.from_pretrained(name), transformers.GPT2LMHeadModel.from_pretrained(name)
    text = "The best way to learn a language is"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    logits = jax.jit(models.Gpt.forward)(ours, prompt.numpy())
    np.testing.assert_allclose(logits, theirs(prompt).logits.detach(), atol=1e-3, rtol=0)
    greedy = theirs.generate(prompt, max_new_tokens=30, do_sample=False)
    assert ours.generate(prompt.numpy(), 30, temperature=0).tolist() == greedy.tolist()


@downloads
def test_a_config_fine_tunes_a_resnet_with_a_new_head(tmp_path, capsys):
    name, config = "timm/resnet18.a1_in1k", tmp_path / "run.toml"
    model = (
        f'model = {{kind = "resnet", pretrained = "{name}", freeze = ["stem.*", "stages.[012].*"]}}'
    )
    config.write_text(f'data.kind = "digits"\ntrain.epochs = 1\n{model}')
    assert main(["train", str(config), "--out", str(tmp_path / "run")]) == 0
    accuracy = json.loads(capsys.readouterr().out)["test"]["accuracy"]
    assert accuracy > 0.5
    assert main(["evaluate", str(tmp_path / "run")]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy
    tuned, source = store.read(tmp_path / "run/model.safetensors"), models.from_pretrained(name)
    assert tuned["head.weight"].shape == (512, 10)
    for id, array in source.into_record().items():
        if id.startswith("stages"):
            assert np.array_equal(tuned[id], array) != id.startswith("stages.3")


@downloads
def test_a_config_fine_tunes_a_gpt_that_its_folder_reproduces(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("t.txt").write_text("The lamp is green. " * 80)
    model = 'model = {kind = "gpt", pretrained = "distilbert/distilgpt2", freeze = true}'
    Path("run.toml").write_text(
        f'data = {{kind = "text", path = "t.txt"}}\n{model}\ntrain.epochs = 1'
    )

    def printed(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    valid = json.loads(printed("train run.toml --out run"))["valid"]
    assert valid["perplexity"] < 2  # New weights would give about 50,000.
    assert json.loads(printed("evaluate run"))["loss"] == pytest.approx(valid["loss"])
    assert json.loads(printed("train run/config.toml --out run --resume"))["valid"] == valid
    assert printed("generate run --prompt The --tokens 3 --temperature 0").startswith("The ")
    source = models.from_pretrained("distilbert/distilgpt2").into_record()
    tuned = store.read("run/model.safetensors")
    assert [id for id in source if (source[id] != tuned[id]).any()] == ["embedding.token.weight"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "bert"}', "is a 'bert' model, but expected a GPT-2"),
        ('{"model_type": "gpt2", "activation_function": "relu"}', "Gpt has only 'gelu_new'"),
        ('{"model_type": "gpt2"}', "it lacks 'vocab_size'"),
        ('{"architecture": "resnet18", "num_classes": 2}', "has no model.safetensors"),
    ],
)
def test_a_folder_that_is_not_a_known_model_is_explained(tmp_path, config, message):
    Path(tmp_path, "config.json").write_text(config)
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)
