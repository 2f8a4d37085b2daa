"""A run's model in transformers' `pipeline`, and in `from_pretrained`."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import burnjax as bj
from burnjax import data, models
from burnjax.run.tokenizer_files import tokenizer_files
from tests.cli.test_fine_tuning import prepared, write_model
from tests.helpers import assert_trees_equal, drawn
from tests.models.test_families import with_fields
from tests.models.test_saving import with_tensors
from tests.models.tiny import CONFIGS

TEXTS = ["good film", "bad plot plot", "film bad"]
COLUMNS = {"label": ("no", "yes"), "price": (1000.5, 1090.25), "cold": (0, 1), "wet": (1, 0)}


@pytest.fixture(autouse=True)
def _reviews(run):
    rows = [
        [f"{'film plot ' * (n % 4)}{('good', 'bad')[n % 2]}", *(x[n % 2] for x in COLUMNS.values())]
        for n in range(40)
    ]
    lines = [",".join(map(str, row)) for row in [["text", *COLUMNS], *rows]]
    Path("reviews.csv").write_text("\n".join(lines))


@pytest.fixture
def transformers():
    pytest.importorskip("torch", reason="Needs PyTorch. Install burnjax[torch].")
    return pytest.importorskip("transformers", reason="Needs transformers.")


def reviews(target):
    targets = [target] if isinstance(target, str) else target
    ignore = json.dumps([name for name in COLUMNS if name not in targets])
    columns = f"target = {json.dumps(target)}, ignore = {ignore}"
    columns += ', task = "regression"' * (target == "price")
    return f'data = {{kind = "csv", path = "reviews.csv", {columns}}}'


def train(run, table, model):
    Path("run.toml").write_text(
        f"{table}\nmodel = {{{model}}}\noptimizer.lr = 0.01\ntrain.epochs = 1"
    )
    run("train run.toml --out run")


def scores(answer):
    return {each["label"]: each["score"] for each in answer}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "options"),
    [("roberta", "label", ", lora = 2"), ("bert", ["cold", "wet"], ""), ("gpt2", "price", "")],
)
@pytest.mark.release
def test_a_moved_run_on_texts_gives_its_answers_in_a_pipeline(
    run, transformers, name, target, options
):
    write_model(name, tokenizer_class="PreTrainedTokenizerFast", pad_token="[UNK]")
    with_fields(Path(name), own=1)
    train(run, reviews(target), f'pretrained = "{name}"{options}')
    shutil.rmtree(name)
    Path("run").rename("moved")
    assert run("export moved --format hub").out.split() == [str(Path("moved/hub"))]
    pipeline = transformers.pipeline("text-classification", "moved/hub", top_k=None)
    assert pipeline.model.config.own == 1
    assert pipeline.model.config.problem_type.startswith(
        {"roberta": "single_label", "bert": "multi_label", "gpt2": "regression"}[name]
    )
    for answer, own in zip(pipeline(TEXTS), bj.run.load("moved").predict(TEXTS), strict=True):
        expected = {"price": own["prediction"]} if target == "price" else own["probabilities"]
        assert scores(answer) == pytest.approx(expected, rel=1e-6, abs=1e-5)
    model, exported = models.from_pretrained("moved"), models.from_pretrained("moved/hub")
    assert_trees_equal(model.params(), exported.params())
    assert model.config.labels == exported.config.labels
    assert models.from_pretrained("moved", dtype="bfloat16").head.weight.value.dtype == "bfloat16"
    with pytest.raises(ValueError, match="holds a run"):
        models.save_pretrained(model, "moved")


@pytest.mark.slow
def test_a_gpt2_on_short_rows_keeps_its_positions_its_pad_token_and_its_beam_search(run):
    write_model("gpt2")
    with_fields(Path("gpt2"), pad_token_id=0)
    generation = '{"num_beams": 4, "no_repeat_ngram_size": 3, "eos_token_id": [2, 3]}'
    Path("gpt2/generation_config.json").write_text(generation)
    Path("t.txt").write_text("good film bad plot " * 40)
    train(run, 'data = {kind = "text", path = "t.txt"}', 'pretrained = "gpt2", max_length = 8')
    for config in ("run.toml", "run/config.toml"):
        assert "already finished" in run(f"train {config} --out run --resume").err
    run("export run --format hub")
    fields = json.loads(Path("run/hub/config.json").read_text())
    assert (fields["n_positions"], fields["pad_token_id"]) == (64, 0)
    assert Path("run/hub/generation_config.json").read_text() == generation
    assert "--ignore-generation-config" in run("generate run --prompt good", status=2).err


@pytest.mark.slow
def test_links_among_a_runs_pretrained_files_are_neither_read_nor_written(run):
    write_model("bert")
    Path("bert/modules.json").write_text('[{"path": "1_Pooling"}]')
    for folder in ("bert/1_Pooling", "outside"):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(json.dumps({"of": folder}))
    train(run, f"train.threshold = 0.3\n{reviews('label')}", 'pretrained = "bert", freeze = true')
    outside, kept = Path("outside/config.json").absolute(), Path("run/pretrained")
    for name in ("vocab.txt", "1_Pooling/config.json"):
        (link := kept / name).unlink(missing_ok=True)
        link.symlink_to(outside)
        assert f"{link} is a link" in run("export run --format hub", status=2).err
        models.save_pretrained(bj.run.load("run").model, "saved")
        assert not Path("saved", name).exists()
        link.unlink()

    shutil.rmtree(kept)
    own_config = Path("run/config.toml").read_text()
    shutil.copytree("bert", "run/base")
    Path("run/base/merges.txt").symlink_to(outside)
    Path("run/config.toml").write_text(re.sub("pretrained = .*", 'pretrained = "base"', own_config))
    for command in ("export run --format hub", "train run/config.toml --out run --resume"):
        assert "merges.txt is a link" in run(command, status=2).err
    Path("run/config.toml").write_text(own_config)
    Path("run/hub").symlink_to(outside.parent)
    assert "is a link" in run("export run --format hub --out run", status=2).err
    Path("run/hub").unlink()

    kept.mkdir()
    (kept / "1_Pooling").symlink_to(outside.parent)
    (kept / "unused.safetensors").symlink_to(outside)
    (kept / "config.json").symlink_to(outside.with_name("new.json"))
    run("train run.toml --out run --resume --set train.epochs=2")
    assert [x.read_text() for x in outside.parent.iterdir()] == ['{"of": "outside"}']
    run("export run --format hub")
    assert json.loads(Path("run/hub/config.json").read_text())["decision_threshold"] == 0.3


@pytest.mark.slow
@pytest.mark.release
def test_a_regression_that_transformers_could_not_give_is_refused(run):
    write_model("llama")
    train(run, reviews("price"), 'pretrained = "llama"')
    assert "no bias that could add it" in run("export run --format hub", status=2).err
    assert not Path("run/hub").exists()
    own = bj.run.load("run")
    expected = [each["prediction"] for each in own.predict(TEXTS)]
    outputs = models.from_pretrained("run")(own.encode(TEXTS))
    np.testing.assert_allclose(outputs[:, 0], expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    "model", ['pretrained = "llama"', 'kind = "gpt", d_model = 8, n_layers = 1']
)
def test_a_run_on_a_text_writes_the_same_in_a_pipeline(run, transformers, model):
    write_model("llama", tokenizer_class="PreTrainedTokenizerFast", chat_template="{{ 1 }}")
    head = np.random.default_rng(0).standard_normal((13, 8), np.float32)
    with_tensors(Path("llama"), {"lm_head.weight": head})  # Though its config says tied.
    Path("llama/generation_config.json").write_text('{"repetition_penalty": 5.0}')
    Path("t.txt").write_text("good film bad plot " * 40)
    train(run, 'data = {kind = "text", path = "t.txt", length = 16}', model)
    run("export run --format hub --out tuned")
    pipeline = transformers.pipeline("text-generation", "tuned")
    tokens = pipeline.tokenizer("good").input_ids
    expected = models.from_pretrained("run").generate([tokens], 5, temperature=0)[0].tolist()
    (answer,) = pipeline("good", max_new_tokens=5, do_sample=False, return_tensors=True)
    assert answer["generated_token_ids"] == expected
    if "llama" in model:
        assert pipeline.tokenizer.chat_template == "{{ 1 }}"
    else:
        written = run("generate run --prompt good --tokens 5 --temperature 0").out
        assert pipeline.tokenizer.decode(expected) + "\n" == written


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(("name", "channels"), [("resnet", 1), ("vit", 3)])
def test_a_run_on_images_gives_its_answers_in_a_pipeline(run, transformers, key, name, channels):
    vit, resnet = CONFIGS["vit"].replace(input_shape=(3, 8, 12)), models.ResNetConfig(width=2)
    models.save_pretrained(
        drawn(lambda: (vit if name == "vit" else resnet).init(key), scale=0.2), name
    )
    processor = {"image_processor_type": "ConvNextImageProcessor", "image_mean": [0.1, 0.5, 0.7]}
    Path(name, "preprocessor_config.json").write_text(json.dumps(processor))
    rng, paths = np.random.default_rng(0), [Path(f"images/{x}/{n}.png") for x in "ab" for n in "12"]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (1, 20, channels), np.uint8).repeat(16, 0)
        Image.fromarray(pixels.squeeze()).save(path)
    table = 'data = {kind = "image_folder", path = "images", size = [8, 12], valid_fraction = 0}'
    train(run, table, f'pretrained = "{name}"')
    run("export run --format hub --out tuned")
    pipeline, own = transformers.pipeline("image-classification", "tuned"), bj.run.load("run")
    pixels = pipeline.preprocess(str(paths[0]))["pixel_values"].numpy()
    expected = own._trained.preprocessing.scaled(own.encode(paths[:1]))
    # The two libraries may round a resized pixel to neighbouring bytes.
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (1, 3, 8, 12)), atol=0.02)
    for answer, record in zip(pipeline(list(map(str, paths))), own.predict(paths), strict=True):
        assert scores(answer) == pytest.approx(record["probabilities"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("has_source", [True, False])
def test_a_released_run_exports_with_or_without_its_source(run, transformers, has_source):
    released = Path(__file__).parent / "released/0.2.0"
    shutil.copytree(released / "bert/unbroken", "runs/bert")
    if has_source:
        shutil.copytree(released / "data/bert", "data/bert")
        settings = '{"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 99}'
        Path("data/bert/tokenizer_config.json").write_text(settings)
    printed = run("export runs/bert --format hub --out tuned")
    assert ("has only the tokenizer" in printed.err) != has_source
    pipeline = transformers.pipeline("text-classification", "tuned", top_k=None)
    assert (pipeline.tokenizer.model_max_length == 99) == has_source
    for answer, own in zip(pipeline(TEXTS), bj.run.load("runs/bert").predict(TEXTS), strict=True):
        assert scores(answer) == pytest.approx(own["probabilities"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.release
def test_a_runs_code_needs_trust_and_another_model_is_refused(run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_mlp.py").write_text(
        "from burnjax import models\n"
        "def make(input_shape, d_output):\n"
        "    return models.MlpConfig(input_shape=input_shape, d_output=d_output)"
    )
    train(run, 'data.kind = "digits"', 'kind = "own_mlp:make"')
    with pytest.raises(bj.InputError, match="trust_code=True"):
        models.from_pretrained("run")
    with pytest.raises(bj.InputError, match="is a Mlp, which transformers lacks"):
        models.from_pretrained("run", trust_code=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["byte", "character", "word"])
def test_a_runs_own_tokenizer_gives_the_same_ids_in_transformers(transformers, kind):
    known = "ΟΔΟΣ Café_1, 猫が好き हिन्दी it's <pad>\n"
    tokenizer = {
        "byte": data.ByteTokenizer(),
        "character": data.CharacterTokenizer(known),
        "word": data.WordTokenizer.fit(known),
    }[kind]
    for name, content in tokenizer_files(tokenizer, tokenizer.padded_vocab_size, 99).items():
        Path(name).write_bytes(content)
    theirs, texts = (
        transformers.AutoTokenizer.from_pretrained("."),
        [f"{known} Cafe\u0301 ?!", "it"],
    )
    ids = theirs(texts, padding="max_length").input_ids
    assert ids == tokenizer.encode_padded(texts, 99).tolist()
    assert theirs.decode(tokenizer.encode(known)) == tokenizer.decode(tokenizer.encode(known))


@pytest.mark.parametrize(
    ("labels", "more", "order"),
    [
        (["YES", "no"], {}, [1, 0]),
        (["cat", "dog"], {}, None),
        (["no", "yes"], {"problem_type": "multi_label_classification"}, None),
    ],
)
def test_a_trained_head_stays_only_for_its_own_classes(key, labels, more, order):
    source = drawn(lambda: CONFIGS["bert"].replace(d_output=2, labels=labels).init(key))
    write_model("bert", source)
    with_fields(Path("bert"), **more)
    config, table = prepared(f'{reviews("label")}\nmodel.pretrained = "bert"')
    head = config.model.build(table.preprocessing, key).head.into_record()
    if order:
        assert_trees_equal(head, {id: x[order] for id, x in source.head.into_record().items()})
    else:
        assert not head["bias"].any()
