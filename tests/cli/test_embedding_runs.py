"""Runs of ModernBERT, DINOv2, CLIP and SigLIP, and contrastive runs on tables of pairs."""

import itertools
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import burnjax as bj
from burnjax import data, models, store
from burnjax.run.config.run_config import RunConfig
from burnjax.run.trained import load_run
from burnjax.testing.assertions import compiled
from tests.cli.test_fine_tuning import WORDS, write_model
from tests.helpers import assert_trees_equal
from tests.models.encoders import tiny, write_json, write_modules

pytest.importorskip("transformers", reason="Needs burnjax[hub].")

PROCESSOR = {
    "image_processor_type": "CLIPImageProcessor",
    "size": {"shortest_edge": 10},
    "crop_size": {"height": 8, "width": 8},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.4],
}
PHRASES = [" ".join(x) for x in itertools.product(WORDS[5:10], repeat=2)]
COLOURS = {"good": (250, 0, 0), "bad": (0, 250, 0), "film": (0, 0, 250)}
PAIRS = 'data = {kind = "text_pairs", path = "pairs.csv", valid_fraction = 0.2}\n'
CAPTIONS = 'data = {kind = "image_text_pairs", path = "captions.csv", valid_fraction = 0.25}\n'


@pytest.fixture(autouse=True)
def _pairs(run):
    write_table("pairs.csv", ["query", "document"], [[x, f"end {x} :"] for x in PHRASES])


def write_table(path, names, rows):
    Path(path).write_text("\n".join(",".join(row) for row in [names, *rows]))


def write_images():
    rows, rng = [], np.random.default_rng(0)
    for (name, colour), number in itertools.product(COLOURS.items(), range(8)):
        (path := Path(f"images/{name}/{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        noise = rng.integers(0, 100, (12 + number, 15, 3))
        Image.fromarray(np.uint8(0.6 * np.array(colour) + noise)).save(path)
        rows.append([str(path), name])
    write_table("captions.csv", ["image", "caption"], rows)
    return [path for path, _ in rows]


def write(name):
    write_model(name, tiny(name), tokenizer_class="PreTrainedTokenizerFast")
    if name in ("dinov2", "clip", "siglip"):
        write_json(Path(name, "preprocessor_config.json"), PROCESSOR)


def configure(table, model, epochs=3):
    text = f"{table}model = {{{model}}}\noptimizer.lr = 0.01\n"
    Path("run.toml").write_text(f"{text}train = {{epochs = {epochs}, batch_size = 8}}")


def prepared(text):
    config = RunConfig.from_tables(tomllib.loads(text), "the test")
    return config, config.data.prepare(config.model.requirements(0))


def assert_learns():
    entries = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    first, *_, last = (entry["loss"] for entry in entries if entry["split"] == "valid")
    assert last < first


def predictions(run, *arguments):
    lines = run("predict run --format jsonl", *arguments).out.splitlines()
    return np.array([json.loads(line)["prediction"] for line in lines])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [("bert", ""), pytest.param("modernbert", ", lora = 2", marks=pytest.mark.release)],
)
def test_text_pairs_tune_an_embedder_that_predicts_and_is_exported(run, name, more):
    write(name)
    dense = ("Dense", {"in_features": 8, "out_features": 6})
    if name == "bert":
        write_modules(Path(name), ("Pooling", {"pooling_mode": "max"}), dense)
    configure(PAIRS, f'pretrained = "{name}", dropout = 0, attention_dropout = 0{more}')
    run("train run.toml --out run")
    assert_learns()
    summary = json.loads(Path("run/summary.json").read_text())["valid"]
    scores = json.loads(run("evaluate run").out)
    assert [scores[x] for x in ("mrr", "recall_at_1")] == [summary["mrr"], summary["recall_at_1"]]

    shutil.move(name, "gone")
    run("export run --format hub")
    model, tokens = models.from_pretrained("run/hub"), data.load_tokenizer("run/hub")
    assert model.config.pooling.modes == (("max",) if name == "bert" else ("mean",))
    tokens = tokens.encode_padded(PHRASES, 6)
    expected = compiled(lambda x: x.embed(tokens, mask_pad=tokens == 0))(model)
    np.testing.assert_allclose(predictions(run, "pairs.csv"), expected, atol=1e-5)
    [answer] = bj.run.load("run", batch_size=8).predict(PHRASES[1:2])
    np.testing.assert_allclose(answer["prediction"], expected[1], atol=1e-5)
    if name == "bert":
        before, after = (store.read(f"{x}/2_Dense/model.safetensors") for x in ("gone", "run/hub"))
        assert not np.array_equal(before["linear.weight"], after["linear.weight"])
    assert "--format hub" in run("export run --format stablehlo", status=2).err


@pytest.mark.slow
@pytest.mark.release
def test_a_stopped_run_on_pairs_resumes_to_the_same_bits(run, monkeypatch):
    write("bert")
    configure(PAIRS, 'pretrained = "bert"')
    run("train run.toml --out unbroken --set train.checkpoint_every=2")
    calls, read = itertools.count(), data.DataLoader._gather

    def failing(*arguments):
        if next(calls) == 8:
            raise OSError("The disk is gone.")
        return read(*arguments)

    monkeypatch.setattr(data.DataLoader, "_gather", failing)
    with pytest.raises(OSError, match="The disk is gone"):
        bj.run.train("run.toml", "run", overrides=["train.checkpoint_every=2"])
    assert list(Path("run/checkpoints").glob("step-*"))
    run("train run.toml --out run --resume --set train.checkpoint_every=2")
    assert_trees_equal(*(store.read(f"{x}/model.safetensors") for x in ("run", "unbroken")))


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "more"), [("clip", ", lora = 2"), ("siglip", ""), ("siglip", ", lora = 2")]
)
def test_images_and_texts_tune_a_dual_encoder(run, name, more):
    write(name)
    paths = write_images()
    configure(CAPTIONS, f'pretrained = "{name}"{more}', epochs=4)
    run("train run.toml --out run")
    assert_learns()
    run("export run --format hub")
    model, pixels = models.from_pretrained("run/hub"), data.load_image_processor("run/hub")(paths)
    tokens = data.load_tokenizer("run/hub").encode_padded([*COLOURS], 8)
    both = compiled(lambda x: (x.encode_images(pixels), x.encode_texts(tokens)))(model)
    write_table("texts.csv", ["text"], [[x] for x in COLOURS])
    for source, expected in zip(["captions.csv", "texts.csv"], both, strict=True):
        unit = expected / np.linalg.norm(expected, axis=1)[:, None]
        np.testing.assert_allclose(predictions(run, source), unit, atol=1e-5)
    np.testing.assert_allclose(
        predictions(run, paths[0])[0], predictions(run, "captions.csv")[0], atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.release
def test_dinov2_is_tuned_on_its_processors_crops(run):
    write("dinov2")
    paths = sorted(write_images())
    configure(
        'data = {kind = "image_folder", path = "images"}\n', 'pretrained = "dinov2", lora = 2'
    )
    run("train run.toml --out run")
    assert_learns()
    run("export run --format hub")
    assert json.loads(Path("run/hub/preprocessor_config.json").read_text()) == PROCESSOR
    pixels = data.load_image_processor("run/hub")(paths)
    np.testing.assert_allclose(
        load_run(Path("run")).preprocessing.scaled(bj.run.load("run").encode(paths)),
        pixels,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "kind",
    ['image_folder", path = "images"', 'image_table", path = "captions.csv", target = "caption"'],
)
def test_dinov2s_processor_gives_way_to_a_size(kind):
    write("dinov2")
    crops = [data.ImageProcessor(PROCESSOR)._pixels(Path(x)) for x in write_images()]
    for more, shape in [("", (3, 8, 8)), (", size = [12, 16]", (3, 12, 16))]:
        _, found = prepared(f'data = {{kind = "{kind}{more}}}\nmodel.pretrained = "dinov2"')
        image = found.splits["train"][0][0]
        assert image.shape == found.preprocessing.input_shape == shape
        assert any(np.array_equal(image, crop) for crop in crops) == (not more)


def test_a_querys_rows_and_a_reversed_pair_stay_in_one_split():
    write("bert")
    rows = [[x, f"{x} {end}"] for x in PHRASES for end in (":", "end")]
    write_table("pairs.csv", ["anchor", "positive"], rows + [row[::-1] for row in rows])
    splits = prepared(f'{PAIRS}model.pretrained = "bert"')[1].splits
    train, valid = ({tuple(x.input_ids[1:3]) for x in pairs} for pairs in splits.values())
    assert len(valid) == 5
    assert not train & valid


def test_the_folders_limit_case_and_default_prompt_apply():
    write("bert")
    write_modules(Path("bert"), ("Pooling", {}))
    write_json(Path("bert/sentence_bert_config.json"), {"max_seq_length": 5, "do_lower_case": True})
    prompts = {"prompts": {"chat": "user "}, "default_prompt_name": "chat"}
    write_json(Path("bert/config_sentence_transformers.json"), prompts)
    write_table("pairs.csv", ["query", "document"], [["GOOD bad film", "Plot"]] * 2)
    table = 'data = {kind = "text_pairs", path = "pairs.csv", document_prefix = "end "}\n'
    pair = prepared(f'{table}model.pretrained = "bert"')[1].splits["train"][0]
    words = [" ".join(WORDS[x] for x in tokens) for tokens in (pair.input_ids, pair.labels)]
    assert words == ["[CLS] user good bad [SEP]", "[CLS] end plot [SEP]"]
    assert pair.is_truncated


def test_a_column_of_scores_is_not_passed_over_in_silence(caplog):
    write("bert")
    write_table("pairs.csv", ["query", "document", "score"], [[x, x, "0"] for x in PHRASES])
    prepared(f'{PAIRS}model.pretrained = "bert"')
    assert "counts as a matching pair, and score is not read" in caplog.text


@pytest.mark.parametrize(
    ("table", "name", "message"),
    [
        (PAIRS, "clip", "a clip model, which has no embed"),
        (CAPTIONS, "bert", "need a CLIP or a SigLIP"),
        (CAPTIONS, "clip", "row 2 lists 'images/good/0.png', but"),
        (PAIRS.replace("pairs.csv", "captions.csv"), "bert", "Name the right one in data.query"),
        ('data = {kind = "image_folder", path = "images"}\n', "siglip", "needs convnet or dinov2"),
    ],
)
def test_data_that_does_not_fit_is_refused(run, table, name, message):
    write(name)
    Path(write_images()[0]).unlink()
    configure(table, f'pretrained = "{name}"')
    assert message in run("train run.toml --out run", status=2).err
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "table", "more"),
    [
        ("modernbert", 'data = {kind = "csv", path = "labelled.csv", target = "label"}\n', ""),
        ("qwen3", PAIRS, '--set train.precision="bfloat16" --set train.devices=2'),
        ("dinov2", 'data = {kind = "image_folder", path = "images", channels = 1}\n', ""),
    ],
    ids=["a classifier", "a decoder on two devices", "grey images"],
)
def test_other_runs_with_lora_learn_and_are_exported(run, name, table, more):
    write(name)
    write_images()
    write_table("labelled.csv", ["text", "label"], [[x, str("good" in x)] for x in PHRASES * 2])
    configure(table, f'pretrained = "{name}", lora = 2')
    run("train run.toml --out run", more)
    assert_learns()
    run("export run --format hub")
    exported, own = models.from_pretrained("run/hub"), models.from_pretrained("run")
    assert exported.params().keys() == own.params().keys()
    assert name != "qwen3" or exported.config.pooling.modes == ("lasttoken",)
