"""A run's report says what its scores are of, and what a trivial model would get."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from burnjax import run as runs
from tests.cli.test_own_data import rows_of, trained, write_config, write_table
from tests.helpers import normal

sklearn = pytest.importorskip("sklearn.metrics", reason="Needs scikit-learn's metrics.")

TABLE = 'kind = "csv"\npath = "t.csv"\ntarget = "y"\ntest_path = "t.csv"\nvalid_fraction = 0.0'
X, NOISE = np.random.default_rng(0).normal(size=(2, 400)).round(3)
IS_RARE = X + NOISE > 1.7


def write_payments(rare="fraud", common="legit"):
    labels = np.where(IS_RARE, rare, common)
    write_table(
        "t.csv", ["id", "x", "y"], zip([f"{i:04}" for i in range(400)], X, labels, strict=True)
    )
    write_config(TABLE, train_keys='epochs = 4\nmetrics = ["f1", "recall", "auc_pr"]')
    return labels


def predicted(run, *flags):
    return [row["prediction"] for row in rows_of(run("predict run t.csv", *flags))]


def test_the_rare_class_is_scored_and_named_beside_a_baseline(run):
    labels = write_payments()
    printed = run("train run.toml --out run")
    summary, answers = json.loads(printed.out), predicted(run)
    assert 0 < summary["test"]["f1"] < 0.7
    assert summary["test"]["f1"] == pytest.approx(
        sklearn.f1_score(labels, answers, pos_label="fraud")
    )
    assert summary["positive_class"] == "fraud"
    assert summary["baseline"] == {"split": "test", "accuracy": (~IS_RARE).mean()}
    rare = IS_RARE.sum()
    assert f"'fraud' ({rare}), 'legit' ({400 - rare})" in printed.err
    assert "are of, is 'fraud'" in printed.err
    assert f"against {(~IS_RARE).mean():.4g}" in printed.err

    other = json.loads(run("evaluate run --set train.positive_class=legit").out)
    assert other["f1"] == pytest.approx(sklearn.f1_score(labels, answers, pos_label="legit"))
    rows = rows_of(run("predict run t.csv --set train.threshold=0.2 --keep x"))
    expected = ["fraud" if float(row["probability_fraud"]) > 0.2 else "legit" for row in rows]
    assert [row["prediction"] for row in rows] == expected != answers
    area = sklearn.average_precision_score(IS_RARE, [float(x["probability_fraud"]) for x in rows])
    assert summary["test"]["auc_pr"] == pytest.approx(area, abs=1e-3)
    lowered = json.loads(run("evaluate run --set train.threshold=0.2").out)
    assert lowered["recall"] == pytest.approx(
        sklearn.recall_score(labels, expected, pos_label="fraud")
    )
    assert (rows[7]["id"], rows[7]["x"]) == ("0007", str(X[7]))
    assert runs.load("run").predict([{"id": 5, "x": 0.0}])[0]["id"] == 5
    assert "Did you mean 'x'" in run("predict run t.csv --keep xx", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rare", "common", "positive"), [("0", "1", "1"), ("No", "Yes", "Yes"), ("z", "a", "z")]
)
def test_yes_is_positive_even_if_it_is_common(run, rare, common, positive):
    write_payments(rare, common)
    assert trained(run, "--set train.epochs=1")["positive_class"] == positive


@pytest.mark.slow
@pytest.mark.parametrize("weights", ['"balanced"', "{fraud=8}"])
def test_class_weights_weigh_the_loss(run, weights):
    labels = write_payments()
    test = trained(run, f"--set train.class_weights={weights}")["test"]
    shares = [float(row["probability_legit"]) for row in rows_of(run("predict run t.csv"))]
    ratio = 8 if "8" in weights else (~IS_RARE).sum() / IS_RARE.sum()
    expected = sklearn.log_loss(labels, shares, sample_weight=np.where(IS_RARE, ratio, 1))
    assert test["loss"] == pytest.approx(expected, rel=1e-4)
    assert test["recall"] > 0.7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set train.positive_class=fraude", "Did you mean 'fraud'"),
        ("--set train.class_weights={froud=2}", "Did you mean 'fraud'"),
        ("--set train.threshold=0.3 --set data.target=x", "needs two classes"),
        ("--set model.kind=convnet", "image_table"),
        ("--set data.target=column_1", "data.header_row = 0"),
    ],
)
def test_a_key_that_does_not_fit(run, flags, message):
    write_payments()
    assert message in run("train run.toml --out run", flags, status=2).err
    assert not Path("run").exists()


@pytest.mark.slow
def test_several_numeric_targets_are_named_and_have_a_baseline(run):
    targets = np.stack([100 + 10 * X, -X], 1)
    write_table("t.csv", ["x", "a", "b"], np.column_stack([X, targets]))
    write_config(TABLE.replace('"y"', '["a", "b"]'), train_keys="epochs = 8")
    summary, rows = trained(run), rows_of(run("predict run t.csv"))
    answers = [[float(row[f"prediction_{name}"]) for name in "ab"] for row in rows]
    assert 0.95 < summary["test"]["r2"] == pytest.approx(sklearn.r2_score(targets, answers))
    errors = targets - targets.mean(0)
    expected = {"mae": abs(errors).mean(), "rmse": np.sqrt((errors**2).mean()), "r2": 0}
    assert summary["baseline"] == pytest.approx({"split": "test", **expected}, abs=1e-5)


@pytest.mark.slow
def test_several_labels_a_row(run):
    actual = np.stack([X > 0, NOISE > -0.5, X > 1], 1)
    cells = ["|".join(np.array(["a", "b", "c"])[row]) for row in actual]
    write_table("t.csv", ["x", "z", "y"], zip(X, NOISE, cells, strict=True))
    keys = 'epochs = 6\nthreshold = 0.4\nmetrics = ["hamming_score", "auc_pr"]'
    write_config(TABLE + '\nlabel_separator = "|"', train_keys=keys)
    summary = trained(run)
    answers = [[label in cell.split("|") for label in "abc"] for cell in predicted(run)]
    assert (
        0.9
        < summary["test"]["f1"]
        == pytest.approx(sklearn.f1_score(actual, answers, average="micro"))
    )
    assert summary["test"]["hamming_score"] == pytest.approx(np.mean(actual == answers))
    rows = rows_of(run("predict run t.csv"))
    scores = [[float(row[f"probability_{label}"]) for label in "abc"] for row in rows]
    area = sklearn.average_precision_score(actual, scores, average="micro")
    assert summary["test"]["auc_pr"] == pytest.approx(area, abs=1e-4)
    constant = sklearn.f1_score(actual, [[1, 1, 0]] * 400, average="micro")
    assert summary["baseline"]["f1"] == pytest.approx(constant)


@pytest.mark.slow
def test_a_timestamp_is_learned_from(run):
    times = np.datetime64("2024-01-01T00") + np.arange(2000, dtype="m8[h]")
    hour, is_workday = np.arange(2000) % 24, np.arange(2000) // 24 % 7 < 5
    rentals = np.where(is_workday, 300 * np.isin(hour, [8, 17]), 100 * (hour > 10)) + normal(2000)
    write_table("t.csv", ["time", "y"], zip(times.astype("M8[s]"), rentals, strict=True))
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "y"\nsplit_by_time = "time"')
    assert trained(run)["valid"]["r2"] > 0.95


@pytest.mark.slow
def test_chinese_is_learned_and_lost_text_is_noted(run):
    rng = np.random.default_rng(0)
    texts = [
        "".join(rng.choice(list("我们看了这部电影很真的是"), 7)) + "好差"[i % 2] for i in range(300)
    ]
    write_table("t.csv", ["text", "y"], zip(texts, "ab" * 150, strict=True))
    model = 'kind = "transformer_classifier"\nd_model = 16\nn_layers = 1'
    write_config('kind = "csv"\npath = "t.csv"\ntarget = "y"', model)
    printed = run("train run.toml --out run")
    assert json.loads(printed.out)["valid"]["accuracy"] == 1
    assert "is lost" not in printed.err
    Path("new.csv").write_text("text\nnothing like it\n")
    assert "Most of the text is lost: 100%" in run("predict run new.csv").err


@pytest.mark.slow
def test_images_that_a_table_lists(run):
    Path("photos").mkdir()
    for index in range(40):
        Image.fromarray(np.full((4, 4), 200 * (index % 2) + index, np.uint8)).save(
            f"photos/{index}.png"
        )
    write_table(
        "t.csv", ["id", "file", "y"], [[i, f"photos\\{i}.png", "ab"[i % 2]] for i in range(40)]
    )
    write_config('kind = "image_table"\npath = "t.csv"\ntarget = "y"')
    assert trained(run)["valid"]["accuracy"] == 1
    assert predicted(run) == list("ab" * 20)
    assert json.loads(run("evaluate run --data t.csv").out)["accuracy"] == 1
    assert rows_of(run("predict run photos/3.png"))[0]["prediction"] == "b"
    by_id = "--set data.image=id --set data.image_dir=photos --set train.epochs=1"
    assert "36 train" in run("train run.toml --out other", by_id).err
    Path("photos/5.png").unlink()
    assert "row 7 lists 'photos" in run("predict run t.csv", status=2).err
