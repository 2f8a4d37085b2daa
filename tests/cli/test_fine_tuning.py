"""Fine-tuning and generating from a config, with tiny pretrained models in folders."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from PIL import Image

from burnjax import models, store
from burnjax.run import plugins
from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.text_limit import with_text_limit
from burnjax.run.trained import load_run
from tests.helpers import drawn
from tests.models.tiny import CONFIGS, tiny

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] good bad film plot user assistant : end".split()  # noqa: SIM905
TEXTS = 'data = {kind = "csv", path = "reviews.csv", target = "label"}\n'


def write_model(name, model=None, **settings):
    models.save_pretrained(model or tiny(name), name)
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:5])
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(f"{name}/tokenizer.json")
    Path(name, "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]", **settings}))


@pytest.fixture(autouse=True)
def _reviews(run):
    rows = [f"{'film plot ' * (n % 4)}{('good', 'bad')[n % 2]},{'ab'[n % 2]}" for n in range(40)]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))


def prepared(text):
    config = RunConfig.from_tables(tomllib.loads(text), "the test")
    data = config.model.normalized(config.data.prepare(config.model.requirements(0)))
    return config, with_text_limit(config.model, data, None)


@pytest.mark.parametrize("has_only_a_vocabulary", [False, True])
def test_the_kind_the_rate_and_the_tokenizer_follow_from_the_model(has_only_a_vocabulary):
    write_model("bert")
    if has_only_a_vocabulary:
        Path("bert/tokenizer.json").unlink()
        Path("bert/vocab.txt").write_text("\n".join(WORDS))
    config, data = prepared(f'{TEXTS}model = {{pretrained = "bert", max_length = 4}}')
    tables = config.resolved(data.preprocessing)
    assert (tables["model"]["kind"], tables["model"]["d_model"]) == ("bert", 8)
    assert (tables["optimizer"]["lr"], tables["train"]["epochs"]) == (5e-5, 3)
    rows = data.preprocessing.inputs(np.array(["good", "bad film plot good"]))
    assert rows.tolist() == [[2, 5, 3, 0], [2, 6, 7, 3]]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ('pretrained = "bert", kind = "llama"', "but no llama"),
        ('pretrained = "bert", n_layers = 1', "model.n_layers is 1, but .*bert needs 2"),
        ('pretrained = "bert", max_length = 600', "has positions for 512"),
        ('pretrained = "bert", lora = {pattern = "q_proj"}', "matches the weight of no Linear"),
        ('pretrained = "bert", quantize = 5', "model.quantize"),
        ('pretrained = "t5"', "the data is tokens with a target, which needs"),
    ],
)
def test_a_config_that_does_not_fit_its_model_is_explained(run, model, message):
    write_model("bert"), write_model("t5", tokenizer_class="PreTrainedTokenizerFast")
    Path("run.toml").write_text(f"{TEXTS}model = {{{model}}}")
    assert re.search(message, run("train run.toml", status=2).err)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("bert", ""), ("roberta", ", lora = 2"), ("llama", ", lora = 2, quantize = 4"), ("gpt2", "")],
)
def test_a_classifier_learns_and_predicts_without_its_source(run, name, options):
    write_model(name, pad_token="[UNK]" if name == "roberta" else "[PAD]")
    more = "optimizer.lr = 0.02\ntrain.epochs = 25"
    Path("run.toml").write_text(f'{TEXTS}model = {{pretrained = "{name}"{options}}}\n{more}')
    summary = json.loads(run("train run.toml --out run").out)
    assert summary["valid"]["accuracy"] == 1
    assert json.loads(run("train run/config.toml --out run --resume").out) == summary
    Path(name).rename("gone")
    lines = run("predict run reviews.csv --format jsonl").out.splitlines()
    assert "".join(json.loads(line)["prediction"] for line in lines) == "ab" * 20
    run("export run")
    assert not [x for x in store.read("run/model.bpk") if "lora" in x]
    models.save_pretrained(load_run(Path("run")).model, "tuned")
    assert models.from_pretrained("tuned").head.d_output == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_lora_on_a_text_changes_only_its_adapters_and_generates(run, name):
    write_model(name)
    Path("t.txt").write_text("good film bad plot " * 200)
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 8}\n'
        f'model = {{pretrained = "{name}", lora = {{rank = 4, alpha = 8}}}}\noptimizer.lr = 0.03'
    )
    run("train run.toml --out run")
    tuned = store.read("run/model.safetensors")
    for id, array in tiny(name).into_record().items():
        np.testing.assert_array_equal(tuned[id] if id in tuned else tuned[f"{id}.base"], array)
    written = run("generate run --prompt good --tokens 4 --temperature 0").out
    assert written == "good film bad plot good\n"


@pytest.mark.slow
def test_a_qwen3_trains_from_scratch_and_saves(run):
    Path("t.txt").write_text("abc" * 400)
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 8}\noptimizer.lr = 0.03\n'
        'model = {kind = "qwen3", d_model = 8, d_ff = 8, n_heads = 2, n_layers = 1}'
    )
    run("train run.toml --out run --set train.batch_size=8")
    assert run("generate run --prompt a --tokens 4 --temperature 0").out == "abcab\n"
    models.save_pretrained(load_run(Path("run")).model, "saved")
    assert json.loads(Path("saved/config.json").read_text())["model_type"] == "qwen3"
    assert "model.layers.0.self_attn.q_norm.weight" in store.read("saved/model.safetensors")


def test_a_resnet_gets_its_own_rate_a_new_head_and_a_stem_for_grey_images(key):
    source = drawn(lambda: models.ResNetConfig(width=2, d_output=3).init(key))
    models.save_pretrained(source, "resnet")
    config, data = prepared(
        'data.kind = "digits"\nmodel = {kind = "resnet", pretrained = "resnet"}'
    )
    assert (config.optimizer.lr, config.train.epochs, config.train.batch_size) == (3e-4, 3, 16)
    model = config.model.build(data.preprocessing, key)
    assert model.head.d_output == 10
    colours = np.asarray(source.stem.conv.weight.value)
    np.testing.assert_allclose(model.stem.conv.weight.value[:, 0], colours.sum(1), atol=1e-6)


def test_a_run_of_a_gpt_that_had_the_defaults_of_training_from_scratch_keeps_them(run):
    write_model("gpt2")
    Path("t.txt").write_text("good film bad plot " * 20)
    text = 'data = {kind = "text", path = "t.txt", length = 8}\n'
    text += 'model = {kind = "gpt", pretrained = "gpt2"}'
    Path("run.toml").write_text(text)
    config, _ = prepared(text)
    assert (config.optimizer.lr, config.train.epochs, config.train.batch_size) == (5e-5, 3, 8)
    older = "--set optimizer.lr=0.003 --set train.batch_size=64 --set train.epochs=1"
    run("train run.toml --out run", older)
    assert "Resuming" in run("train run.toml --out run --resume --set train.epochs=2").err
    assert tomllib.loads(Path("run/config.toml").read_text())["optimizer"]["lr"] == 0.003
    changed = run("train run.toml --out run --resume --set optimizer.lr=0.1", status=2)
    assert "optimizer.lr was 0.003, and is now 0.1" in changed.err


@pytest.mark.parametrize(("given", "limit"), [("", 64), (", max_length = 4", 4)])
def test_a_gpt2_keeps_its_positions_under_any_limit_on_texts(key, given, limit):
    write_model("gpt2")
    config, data = prepared(f'{TEXTS}model = {{pretrained = "gpt2"{given}}}')
    assert data.preprocessing.input_shape == (limit,)
    assert config.model.build(data.preprocessing, key).embedding.max_length == 64


def test_a_vit_gets_images_in_its_size_and_scaling(key):
    config = CONFIGS["vit"].replace(input_shape=(3, 8, 12))
    models.save_pretrained(drawn(lambda: config.init(key)), "vit")
    Path("vit/preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0], "image_std": 0.25}'
    )
    for name in ("a/0.png", "a/1.png", "b/0.png", "b/1.png"):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (5, 5), 255).save(Path("images", name))
    config, data = prepared(
        'data = {kind = "image_folder", path = "images"}\nmodel.pretrained = "vit"'
    )
    images = data.preprocessing.scaled(data.splits["train"][0][0][None])
    np.testing.assert_allclose(
        images, np.broadcast_to(np.reshape([2, 2, 4], (3, 1, 1)), (1, 3, 8, 12))
    )
    assert config.model.build(data.preprocessing, key).head.d_output == 2


@pytest.mark.slow
def test_a_new_run_in_4_bits_keeps_8_for_its_tied_head(run):
    write_model("llama")
    Path("t.txt").write_text("good film bad plot " * 30)
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 8}\ntrain.epochs = 1\n'
        'model = {pretrained = "llama", lora = 2, quantize = 4}'
    )
    run("train run.toml --out run")
    model = load_run(Path("run")).model
    weights = model.head.weight, model.blocks[0].attention.query.weight.base
    assert [x.data.array.dtype for x in weights] == ["int8", "uint8"]


WITH_A_CONSTANT = """
import numpy as np
import burnjax as bj
from burnjax import nn

SCALE = 2

class Model(bj.Module):
    embedding: nn.Embedding
    projection: object
    head: nn.Linear

    def features(self, tokens):
        return self.embedding(tokens) @ self.projection

def make(key, vocab_size):
    head = nn.LinearConfig(4, vocab_size).init(key)
    return Model(nn.EmbeddingConfig(vocab_size, 4).init(key), SCALE * np.eye(4), head)
"""


@pytest.mark.slow
def test_a_run_keeps_its_models_constants(run, monkeypatch):
    Path("t.txt").write_text("abc" * 100)
    Path("with_a_constant.py").write_text(WITH_A_CONSTANT)
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 8}\ntrain.epochs = 1\n'
        'model.kind = "with_a_constant:make"'
    )
    run("train run.toml --out run")
    monkeypatch.setattr("with_a_constant.SCALE", 3)
    with plugins.command_scope(trust_code=True):
        assert load_run(Path("run")).model.projection[0, 0] == 2
