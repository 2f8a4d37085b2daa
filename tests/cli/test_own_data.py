"""From each kind of data to predictions."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from burnjax import data
from burnjax.run import load, plots
from tests.helpers import normal

ODD_CLASSES = ["=1+1", "[/red]$\\x$", "../a/b"]


def write_config(data_keys, model_keys='kind = "mlp"', train_keys=""):
    Path("run.toml").write_text(
        f"[data]\n{data_keys}\n[model]\n{model_keys}\n[train]\n{train_keys}"
    )


def write_table(path, header, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *rows])


def rows_of(printed):
    return list(csv.DictReader(io.StringIO(printed.out)))


def trained(run, *overrides):
    return json.loads(run("train run.toml --out run", *overrides).out)


def test_a_table_predicts_from_a_moved_folder_without_its_training_file(run):
    noise = normal(150).round(2)
    rows = [[noise[at] + 5 * (at // 50), "ab"[at % 2], ODD_CLASSES[at // 50]] for at in range(150)]
    rows[3][0] = "n/a"
    write_table("t.csv", ["x", "shade", "kind"], rows)
    write_config(
        'kind = "csv"\npath = "t.csv"\ntarget = "kind"', train_keys='metrics = ["f1", "auroc"]'
    )
    printed = run("train run.toml --out run")
    assert "Filled blanks" in printed.err
    valid = json.loads(printed.out)["valid"]
    assert valid["f1"] == valid["accuracy"] == valid["auroc"] == 1
    assert json.loads(run("evaluate run").out) == pytest.approx(
        {"split": "valid", "rows": 15, **valid}
    )
    assert Path("run/confusion.png").read_bytes().startswith(b"\x89PNG")
    provenance = json.loads(Path("run/provenance.json").read_text())
    assert provenance["environments"][0]["versions"]["jax"] == jax.__version__

    write_table("t.csv", ["x", "shade", "kind"], [*rows[:-1], [9.5, "a", ODD_CLASSES[2]]])
    assert "data is not what" in run("train run.toml --out run --resume", status=2).err
    assert "has changed" in run("evaluate run", status=2).err
    shutil.move("run", "moved")
    Path("t.csv").unlink()
    new = [["b", 1, "0,5"], ["zinc", 2, "5,25"], ["a", 3, "10"]]
    write_table("new.csv", ["shade", "extra", " x "], new, "utf-16", delimiter=";")
    printed = run("predict moved new.csv")
    assert "'zinc'" in printed.err
    assert [row["prediction"] for row in rows_of(printed)] == ["'=1+1", *ODD_CLASSES[1:]]
    lines = [json.loads(x) for x in run("predict moved new.csv --format jsonl").out.splitlines()]
    assert [(line["row"], line["prediction"]) for line in lines] == list(enumerate(ODD_CLASSES, 2))
    assert sum(lines[0]["probabilities"].values()) == pytest.approx(1)
    write_table("lacking.csv", ["shade"], [["a"]])
    failed = run("predict moved new.csv lacking.csv", status=2)
    assert (failed.out, "'x'" in failed.err) == ("", True)


@pytest.mark.slow
def test_a_table_as_people_save_it_trains_the_same_model_as_a_clean_one(run):
    sizes, shades = normal(40).round(2).tolist(), ["grün", "a;b", 'say "x"', "Café"] * 10
    rows = [[size, shade, "ny"[size > 0]] for size, shade in zip(sizes, shades, strict=True)]
    rows[2][0] = ""
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "y"', train_keys="epochs = 1")
    write_table("t.csv", ["size", "shade", "y"], rows, lineterminator="\n")
    run("train run.toml --out clean")

    commas = [[str(size).replace(".", ",") or "n/a", *rest] for size, *rest in rows]
    saved = [[], [" size", "shade ", "y"], *commas[:9], [], *commas[9:]]
    Path("run.toml").write_text(Path("run.toml").read_text(), "utf-8-sig", newline="\r\n")
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        write_table("t.csv", ["Sizes, 2026"], saved, encoding, delimiter=";", quoting=csv.QUOTE_ALL)
        run("train run.toml --set data.encoding=cp1252 --out", encoding)
        for name in ("model.safetensors", "metrics.jsonl"):
            assert Path(encoding, name).read_bytes() == Path("clean", name).read_bytes()


def test_names_are_drawn_as_typed(monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "matplotlib.backends.backend_agg.RendererAgg.draw_text",
        lambda self, gc, x, y, text, *_, ismath=False, **__: drawn.append((text, ismath)),
    )
    plots.draw_confusion(np.eye(3, dtype=int).tolist(), ODD_CLASSES, "valid")
    plots.draw_curves({"_$a$": [[{"step": 1, "$b$": 0.5}]]}, ["$b$"])
    assert {(name, False) for name in (*ODD_CLASSES, "_$a$", "$b$")} <= set(drawn)


@pytest.mark.slow
def test_a_regression_answers_in_the_units_of_its_column(run):
    x = normal(200).round(3)
    write_table("t.csv", ["x", "price"], zip(x, 5e4 + 1e3 * x, strict=True))
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "price"', 'kind = "mlp"\ndropout = 0')
    assert trained(run)["valid"]["r2"] > 0.98
    errors = [float(row["prediction"]) for row in rows_of(run("predict run t.csv"))] - (
        5e4 + 1e3 * x
    )
    figures = json.loads(run("evaluate run --data t.csv").out)
    assert figures["mae"] == pytest.approx(abs(errors).mean(), rel=1e-3)
    run("export run")
    exported = jax.export.deserialize(bytearray(Path("run/model.stablehlo").read_bytes()))
    assert exported.call(load("run").encode([{"x": 0}])) == pytest.approx(5e4, abs=200)


@pytest.mark.slow
def test_a_column_of_text_trains_a_classifier(run):
    rows = [[f"note {at}: this is {word}", word[0]] for at, word in enumerate(["good", "bad"] * 40)]
    write_table("t.csv", ["review", "mood"], rows)
    model = 'kind = "transformer_classifier"\nd_model = 16\nn_layers = 1'
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "mood"', model, "batch_size = 8")
    assert trained(run)["valid"]["accuracy"] == 1
    write_table("new.csv", ["review"], [["Note 900: this is BAD"], ["note 901: this is good"]])
    assert [row["prediction"] for row in rows_of(run("predict run new.csv"))] == ["b", "g"]
    predictor = load("run")
    assert predictor.model(predictor.encode(["this is bad", "good"])).argmax(1).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.release
def test_a_folder_of_images_reaches_93_percent_on_the_digits(run):
    for number, (image, label) in enumerate(zip(*data.load_digits().train[:], strict=True)):
        Path(f"images/d{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0] * 15).save(f"images/d{label}/{number}.png")
    write_config('kind = "image_folder"\npath = "images"', 'kind = "convnet"')
    assert trained(run)["valid"]["accuracy"] >= 0.93
    some = next(Path("images/d7").iterdir())
    Image.open(some).convert("RGB").resize((16, 24)).save("seven.BMP")
    shutil.move("images/d3", "threes")
    assert json.loads(run("evaluate run --data images").out)["accuracy"] >= 0.93
    shutil.rmtree("images")
    first, *others = rows_of(run("predict run seven.BMP threes"))
    assert (first["input"], first["prediction"]) == ("seven.BMP", "d7")
    assert np.mean([row["prediction"] == "d3" for row in others]) >= 0.93


@pytest.mark.slow
def test_a_text_trains_a_gpt_that_continues_it(run):
    Path("t.txt").write_text("abcdé " * 400, "utf-8")
    model = 'kind = "gpt"\nd_model = 16\nn_layers = 1\nmax_length = 8'
    write_config('kind = "text"\npath = "t.txt"\ntokenizer = "character"', model, "batch_size = 16")
    assert trained(run, "--set optimizer.lr=0.02")["valid"]["perplexity"] < 1.1
    assert json.loads(run("evaluate run --data t.txt").out)["perplexity"] < 1.1
    Path("t.txt").unlink()
    assert run("generate run --prompt cd --tokens 5 --temperature 0").out == "cdé abc\n"
    assert "top_k" in run("generate run --top-k 0", status=2).err
    assert "burnjax generate" in run("predict run run.toml", status=2).err


@pytest.mark.slow
def test_arrays_keep_their_labels_and_get_their_channels_first(run):
    labels = np.array([7, -1] * 30)
    images = normal(60, 6, 6, 3) + labels[:, None, None, None]
    np.savez(
        "a.npz", x_train=images, y_train=labels[:, None], x_test=images[:9], y_test=labels[:9, None]
    )
    model = 'kind = "convnet"\nchannels = [4]'
    write_config('kind = "npz"\npath = "a.npz"\naugment.flip = true', model, "batch_size = 8")
    assert trained(run)["test"]["accuracy"] == 1
    np.save("one.npy", images[1])
    assert [row["prediction"] for row in rows_of(run("predict run one.npy"))] == ["-1"]
    np.save("wrong.npy", images[:, 1:])
    assert "(3, 6, 6)" in run("predict run wrong.npy", status=2).err


OWN_CODE = """
import numpy as np
from burnjax import data, metrics, nn, train

def rows(seed, count):
    x = np.random.default_rng(seed).normal(size=(count, 2)).astype("float32")
    return data.ArrayDataset(x, x @ [[2.0], [-1.0]] + 10)

def line(key, input_shape, d_output, bias):
    return nn.LinearConfig(input_shape[0], d_output, bias=bias).init(key)

def absolute(model, batch):
    x, y = batch
    return train.Output(abs(model(x) - y).mean(1), model(x), y)

class Miss(metrics.Mae):
    name = "miss"
"""


def test_data_model_loss_and_metric_may_be_the_users_own(run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    train_keys = 'loss = "mine:absolute"\nmetrics = ["mine:Miss"]\nepochs = 20'
    write_config('kind = "mine:rows"\ncount = 300', 'kind = "mine:line"\nbias = true', train_keys)
    Path("project").mkdir()
    shutil.move("run.toml", "project")
    Path("project/mine.py").write_text(OWN_CODE)
    valid = json.loads(run("train project/run.toml --out run --set optimizer.lr=0.1").out)["valid"]
    assert valid["miss"] == valid["mae"] < 0.02
    np.save("x.npy", [[1.0, 1.0]])
    (row,) = rows_of(run("predict run x.npy --trust-code"))
    assert float(row["prediction"]) == pytest.approx(11, abs=0.05)
    for override, message in [
        ("model.kind=mine:lin", "Did you mean 'line'"),
        ("data.kind=yours:rows", "no module 'yours'"),
        ("data.colour=1", "unexpected keyword argument 'colour'"),
        ("train.metrics=['mine:rows']", "missing a required argument"),
        ("train.metrics=['auroc']", "Choose from mae, rmse, r2"),
    ]:
        assert message in run("train project/run.toml --set", override, status=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.kind=lstm", r"which needs mlp."),
        ("model.kind=gpt", "data.text"),
        ("data.target=yy", "Did you mean 'y'"),
        ("train.monitor=acuracy", "Did you mean 'accuracy'"),
        ("train.devices=9", "has only 4"),
        ("data={kind='text',path='t.csv',length=8}", "which needs gemma3 or gpt or llama"),
    ],
)
def test_parts_that_do_not_fit_are_explained_and_write_nothing(run, override, message):
    write_table("t.csv", ["x", "y"], [[at / 7, at % 2] for at in range(40)])
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "y"')
    assert message in run("train run.toml --out run --set", override, status=2).err
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "figure", "least"), [("breast_cancer", "accuracy", 0.93), ("diabetes", "r2", 0.35)]
)
@pytest.mark.release
def test_the_defaults_do_well_on_real_tables(run, name, figure, least):
    datasets = pytest.importorskip("sklearn.datasets", reason="Needs scikit-learn.")
    table = getattr(datasets, f"load_{name}")()
    write_table("t.csv", [*table.feature_names, "y"], np.column_stack([table.data, table.target]))
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "y"')
    scores = [
        json.loads(run(f"train run.toml --set seed={seed}").out)["valid"] for seed in range(5)
    ]
    assert np.mean([each[figure] for each in scores]) >= least
