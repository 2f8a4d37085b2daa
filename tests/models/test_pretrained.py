"""Pretrained models: random checkpoints against NumPy, and real ones against their libraries."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy

import burnjax as bj
from burnjax import models, store
from burnjax.cli import main
from burnjax.run.config.run_config import RunConfig
from tests.helpers import downloads, normal


class RandomCheckpoint(dict):
    """Draws each tensor when a reference implementation first asks for it by name."""

    def draw(self, name, *shape, mean=0.0, scale=0.3):
        # Uniform values, since a ResNet has millions and these are the quickest to draw.
        values = np.random.default_rng(len(self)).random(shape, np.float32)
        self[name] = (2 * values - 1) * np.float32(scale) + np.float32(mean)
        return self[name]


def write_checkpoint(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def numpy_resnet(x, depth, classes, tensors):
    """timm's ResNet in inference mode, under its tensor names."""

    def windows(x, size, stride, fill):
        padded = np.pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, constant_values=fill)
        every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
        return every[:, :, ::stride, ::stride]

    def conv_norm(x, conv, norm, channels, size, stride=1):
        shape = channels, x.shape[1], size, size
        weight = tensors.draw(f"{conv}.weight", *shape, scale=2 / np.prod(shape[1:]) ** 0.5)
        y = np.tensordot(windows(x, size, stride, 0), weight, [(1, 4, 5), (1, 2, 3)])
        mean, shift = (tensors.draw(f"{norm}.{n}", channels) for n in ("running_mean", "bias"))
        var, gain = (
            tensors.draw(f"{norm}.{n}", channels, mean=1) for n in ("running_var", "weight")
        )
        tensors[f"{norm}.num_batches_tracked"] = np.array(9)
        y = (y - mean) / np.sqrt(var + 1e-5) * gain + shift
        return y.transpose(0, 3, 1, 2)

    def block(x, name, width, stride):
        basic = [(width, 3, stride), (width, 3, 1)]
        bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for n, layer in enumerate(bottleneck if depth == 50 else basic, 1):
            y = conv_norm(y.clip(0), f"{name}.conv{n}", f"{name}.bn{n}", *layer)
        if stride != 1 or x.shape[1] != y.shape[1]:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", y.shape[1], 1, stride)
        return (x + y).clip(0)

    x = conv_norm(x, "conv1", "bn1", 64, 7, 2).clip(0)
    x = windows(x, 3, 2, -np.inf).max((4, 5))
    for stage, count in enumerate((3, 4, 6, 3) if depth == 50 else (2, 2, 2, 2)):
        for n in range(count):
            x = block(x, f"layer{stage + 1}.{n}", 64 << stage, 2 if stage and not n else 1)
    weight = tensors.draw("fc.weight", classes, x.shape[1])
    return x.mean((2, 3)) @ weight.T + tensors.draw("fc.bias", classes)


def numpy_gpt2(tokens, config, tensors):
    """GPT-2, under the tensor names of transformers."""
    (batch, steps), width = tokens.shape, config["n_embd"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        gain = tensors.draw(f"{name}.weight", width, mean=1)
        return x * gain + tensors.draw(f"{name}.bias", width)

    def dense(x, name, outputs):
        weight = tensors.draw(f"{name}.weight", x.shape[-1], outputs, scale=0.7)
        return x @ weight + tensors.draw(f"{name}.bias", outputs)

    def attention(x, name):
        fused = dense(x, f"{name}.c_attn", 3 * width)
        q, k, v = fused.reshape(batch, steps, 3, config["n_head"], -1).transpose(2, 0, 3, 1, 4)
        weights = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
        heads = weights / weights.sum(-1, keepdims=True) @ v
        return dense(heads.swapaxes(1, 2).reshape(x.shape), f"{name}.c_proj", width)

    embedding = tensors.draw("wte.weight", config["vocab_size"], width)
    x = embedding[tokens] + tensors.draw("wpe.weight", config["n_positions"], width)[:steps]
    for name in (f"h.{n}" for n in range(config["n_layer"])):
        x = x + attention(norm(x, f"{name}.ln_1"), f"{name}.attn")
        y = dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", 4 * width)
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(y, f"{name}.mlp.c_proj", width)
    return norm(x, "ln_f") @ embedding.T


@pytest.mark.parametrize("depth", [18, pytest.param(50, marks=pytest.mark.slow)])
def test_a_resnet_in_timms_names_gives_numpys_logits(tmp_path, depth):
    x, tensors = normal(2, 3, 40, 36), RandomCheckpoint()
    expected = numpy_resnet(x, depth, 5, tensors)
    write_checkpoint(tmp_path, {"architecture": f"resnet{depth}", "num_classes": 5}, tensors)
    logits = jax.jit(models.ResNet.forward)(models.from_pretrained(tmp_path), x)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * abs(expected).max())


GPT2 = {"model_type": "gpt2", "vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_head": 2}


@pytest.mark.parametrize("has_head", [False, True])
def test_a_gpt2_in_the_names_of_transformers_gives_numpys_logits(tmp_path, has_head):
    config, tensors = GPT2 | {"n_layer": 2}, RandomCheckpoint()
    tokens = np.array([[3, 0, 10, 3, 7], [1, 2, 9, 4, 4]])
    expected = numpy_gpt2(tokens, config, tensors)
    if has_head:  # With the causal mask too, as older files have it.
        tensors |= {"h.0.attn.bias": np.tri(6)[None, None], "h.0.attn.masked_bias": np.array(-1e4)}
        head = {"lm_head.weight": tensors["wte.weight"]}
        tensors = {f"transformer.{name}": x for name, x in tensors.items()} | head
    write_checkpoint(tmp_path, config, tensors)
    model = models.from_pretrained(tmp_path)
    assert model.head.weight is model.embedding.token.weight
    np.testing.assert_allclose(jax.jit(models.Gpt.forward)(model, tokens), expected, atol=1e-5)


def test_weights_that_lack_a_layer_of_the_config_are_refused(tmp_path):
    tensors = RandomCheckpoint()
    numpy_gpt2(np.array([[0]]), GPT2 | {"n_layer": 1}, tensors)
    write_checkpoint(tmp_path, GPT2 | {"n_layer": 2}, tensors)
    with pytest.raises(bj.InputError, match="n_layer is 2, but the file has 1 such"):
        models.from_pretrained(tmp_path)


def small_gpt2():
    numpy_gpt2(np.array([[0]]), config := GPT2 | {"n_layer": 2}, tensors := RandomCheckpoint())
    return config, tensors


def test_gpt2s_three_dropout_rates_and_its_other_names_for_sizes_are_honoured(tmp_path):
    config, tensors = small_gpt2()
    fields = {"embd_pdrop": 0.2, "attn_pdrop": 0.3, "resid_pdrop": 0.4, "num_attention_heads": 4}
    write_checkpoint(tmp_path, config | fields, tensors)
    model = models.from_pretrained(tmp_path)
    assert model.head.weight is model.embedding.token.weight
    assert model.embedding.dropout.prob == 0.2
    for layer in model.encoder.layers:
        assert (layer.mha.dropout.prob, layer.dropout.prob, layer.mha.n_heads) == (0.3, 0.4, 4)


def test_a_sharded_model_in_the_cache_loads_offline(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (config, tensors), commit, cached = small_gpt2(), "a" * 40, tmp_path / "models--some--gpt"
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    files = {
        shard: safetensors.numpy.save({x: y for x, y in tensors.items() if shards[x] == shard})
        for shard in shards.values()
    }
    files["config.json"] = json.dumps(config).encode()
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    for folder in ("refs", "blobs", f"snapshots/{commit}"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    for index, (name, content) in enumerate(files.items()):
        (cached / f"blobs/{index}").write_bytes(content)
        (cached / "snapshots" / commit / name).symlink_to(f"../../blobs/{index}")
    weight = models.from_pretrained("some/gpt").embedding.token.weight.value
    np.testing.assert_array_equal(weight, tensors["wte.weight"])
    with pytest.raises(bj.InputError, match="its download failed"):
        models.from_pretrained("some/other")


@pytest.mark.parametrize(
    ("channels", "white", "dtype", "expected"),
    [
        (3, 255, "uint8", [2.5, 1.2, 0.2]),
        (3, 1, "float32", [2.5, 1.2, 0.2]),
        (1, 255, "uint8", [(1 - 0.6) / 0.4]),
        (3, 4000, "int16", [1, 1, 1]),
    ],
)
def test_a_pretrained_resnet_gets_images_normalized_as_it_was_trained(
    tmp_path, channels, white, dtype, expected
):
    scaling = {"mean": [0.5, 0.4, 0.9], "std": [0.2, 0.5, 0.5]}
    fields = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": scaling}
    write_checkpoint(tmp_path, fields, {})
    images = np.zeros((4, channels, 8, 8), dtype)
    images[::2] = white
    np.savez(tmp_path / "images.npz", x=images, y=[0, 1, 0, 1])
    tables = {
        "data": {"kind": "npz", "path": str(tmp_path / "images.npz"), "valid_fraction": 0},
        "model": {"kind": "resnet", "pretrained": str(tmp_path)},
    }
    config = RunConfig.from_tables(tables, "the test")
    prepared = config.model.normalized(config.data.prepare(config.model.requirements(0)))
    np.testing.assert_allclose(prepared.preprocessing.scaled(images)[0, :, 3, 3], expected, 1e-6)
    assert ("their own mean" in prepared.notes[-1]) == (white == 4000)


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
    # One epoch, on images this unlike ImageNet's, is too short for the default rate.
    train = "optimizer.lr = 3e-3\ntrain = {epochs = 1, batch_size = 64}"
    config.write_text(f'data.kind = "digits"\n{train}\n{model}')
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


TIMM = '{"architecture": "resnet18", "num_classes": 2, %s}'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "bart"}', "is a 'bart' model, which burnjax lacks"),
        ('{"model_type": "gpt2", "activation_function": "relu"}', "Gpt has only 'gelu_new'"),
        ('{"model_type": "gpt2", "pruned_heads": {"0": [1]}}', "pruned_heads"),
        (TIMM % '"model_args": {"act_layer": "silu"}', "act_layer='silu', but ResNet has only"),
        (TIMM % '"model_args": {"output_stride": 8}', "output_stride=8, but ResNet has only 32"),
        (TIMM % '"model_args": {"avg_down": true}', "avg_down=True, but ResNet has no such"),
        (TIMM % '"global_pool": "max"', "global_pool='max'"),
        (TIMM % '"model_args": {"in_chans": 3, "drop_rate": 0.0}', "has no model.safetensors"),
        ('{"model_type": "gpt2"}', "it lacks 'vocab_size'"),
        ('{"architecture": "resnet18", "num_classes": 2}', "has no model.safetensors"),
    ],
)
def test_a_folder_that_is_not_a_known_model_is_explained(tmp_path, config, message):
    Path(tmp_path, "config.json").write_text(config)
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)
