"""Which rows a run holds out, for each kind of data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import burnjax as bj
from burnjax import data
from burnjax.run.config.data.base import DataRequirements
from burnjax.run.config.data.custom import Custom
from burnjax.run.config.data.image_table import ImageTable
from burnjax.run.config.data.images import ImageFolder
from burnjax.run.config.data.npz import Npz
from burnjax.run.config.data.tabular import Csv
from burnjax.run.config.loader import read_tables

PIXELS = np.random.default_rng(0).integers(256, size=(30, 4, 4), dtype=np.uint8)
SOURCE = np.arange(90) % 30


def repeated():
    return data.ArrayDataset(PIXELS[SOURCE], SOURCE % 2)


def windows():
    series = data.WindowsDataset(np.arange(104, dtype=np.float32), 5)
    return data.MapperDataset(series, lambda window: (window[:-1], window[-1]))


def distinct_inputs(section):
    splits = section.prepare(DataRequirements(0)).splits.values()
    found = [{rows[i][0].tobytes() for i in range(len(rows))} for rows in splits]
    assert len(set.union(*found)) == 30
    return list(map(len, found))


def valid_scores(folder, columns, *overrides):
    """Train the five-line config on a table whose target is `y`."""
    rows = [columns, *zip(*columns.values(), strict=True)]
    (folder / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    config = '[data]\nkind = "csv"\npath = "t.csv"\ntarget = "y"\n[model]\nkind = "mlp"'
    (path := folder / "run.toml").write_text(config)
    return bj.run.train(path, folder / f"run{len(overrides)}", overrides=overrides)["valid"]


@pytest.mark.slow
def test_random_labels_score_by_chance_though_each_row_is_repeated(tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=150) for i in range(10)} | {"y": rng.integers(2, size=150)}
    source = rng.permutation(450) % 150
    scores = valid_scores(tmp_path, {name: x[source] for name, x in columns.items()})
    assert 0.2 < scores["accuracy"] < 0.8  # Of 15 distinct rows.


@pytest.mark.slow
def test_a_row_counter_does_not_give_sorted_classes_away(tmp_path):
    noise = np.random.default_rng(0).normal(size=300)
    columns = {"record": range(300), "noise": noise, "y": sorted("ab" * 150)}
    assert 0.25 < valid_scores(tmp_path, columns)["accuracy"] < 0.75  # Of 30 rows.


@pytest.mark.slow
def test_a_random_walk_is_predictable_only_between_known_days(tmp_path):
    walk = np.random.default_rng(0).normal(size=600).cumsum()
    columns = {"date": np.arange(600).astype("M8[D]"), "y": walk}
    assert valid_scores(tmp_path, columns)["r2"] < 0.35
    assert valid_scores(tmp_path, columns, "data.split_by_time=false")["r2"] > 0.9


def test_duplicate_arrays_stay_in_one_split(tmp_path):
    np.savez(path := tmp_path / "rows.npz", x=PIXELS[SOURCE], y=SOURCE % 2)
    assert distinct_inputs(Npz(path=str(path))) == [27, 3]
    assert distinct_inputs(Custom(kind=f"{__name__}:repeated")) == [27, 3]


def test_so_do_identical_image_files(tmp_path):
    lines = ["file,y"]
    for row, source in enumerate(SOURCE):
        (path := tmp_path / f"images/{source % 2}/{row}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(PIXELS[source]).save(path)
        lines.append(f"{path.relative_to(tmp_path)},{source % 2}")
    (table := tmp_path / "images.csv").write_text("\n".join(lines))
    assert distinct_inputs(ImageFolder(path=str(tmp_path / "images"))) == [27, 3]
    assert distinct_inputs(ImageTable(path=str(table), target="y", test_fraction=0.2)) == [21, 3, 6]


def test_held_out_windows_overlap_none_in_training():
    splits = Custom(kind=f"{__name__}:windows").prepare(DataRequirements(0)).splits
    assert (splits["train"][-1][1], splits["valid"][0][0][0], len(splits["valid"])) == (89, 90, 10)


def test_the_split_by_time_can_be_turned_off_from_the_shell(tmp_path):
    (path := tmp_path / "run.toml").write_text("")
    assert read_tables(path, ["data.split_by_time=false"])["data"]["split_by_time"] is False


def test_texts_of_rare_words_are_read_as_bytes(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "says,y\n" + "".join(f"w{i},{i % 2}\n" for i in range(40))
    )
    for keys, kind in ({}, "byte"), ({"tokenizer": "word"}, "word"):
        section = Csv(path=str(path), target="y", **keys)
        preprocessing = section.prepare(DataRequirements(0, tokens=True)).preprocessing
        assert preprocessing.tokenizer["kind"] == section.resolved(preprocessing).tokenizer == kind


@pytest.mark.slow
def test_a_new_run_finds_its_split_and_its_classes_again(run):
    shutil.copytree(Path(__file__).parent / "released/0.2.0_splits", ".", dirs_exist_ok=True)
    printed = run("train table.toml --out new")
    assert "the latest 12 rows are held out" in printed.err
    loss = json.loads(printed.out)["valid"]["loss"]
    assert json.loads(run("evaluate new").out)["loss"] == pytest.approx(loss, abs=1e-5)
    first = json.loads(run("predict new orders.csv --format jsonl").out.splitlines()[0])
    assert list(first["probabilities"]) == ["038.1", "38.1", "NA", "other"]
    assert "Resuming" in run("train table.toml --out new --resume --set train.epochs=2").err
