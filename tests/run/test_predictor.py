"""`run.load`, `run.train`, and a run's ONNX file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pyarrow
import pytest
from PIL import Image

from burnjax import InputError, run
from burnjax.cli import main
from burnjax.onnx.exporter.converter import OP_RULES
from burnjax.run import predictor
from tests.helpers import write_idx_folder
from tests.onnx.support import in_runtime

RELEASED = Path(__file__).parents[1] / "cli/released/v1"


def answers(records):
    return [{key: x[key] for key in x.keys() - {"input", "row"}} for x in records]


@pytest.fixture(scope="module")
def houses(tmp_path_factory):
    """A regression on a file with decimal commas."""
    folder = tmp_path_factory.mktemp("houses")
    rows = [f"{at},125;{at % 3};{'ab'[at % 2]};{1000 + 10 * at}" for at in range(60)]
    (folder / "t.csv").write_text("\n".join(["area;zone;kind;price", *rows]))
    (folder / "new.csv").write_text("kind;zone;area\na;1;7,125\nb;;\n;2;9,5")
    (folder / "run.toml").write_text(
        'data = {kind = "csv", path = "t.csv", target = "price", categorical = ["zone"]}\n'
        'model = {kind = "mlp", hidden = [4]}'
    )
    summary = run.train(folder / "run.toml", folder / "run", overrides=["train.epochs=1"])
    assert summary["status"] == "finished"
    return folder


def test_rows_in_memory_give_what_a_file_gives(houses, capsys):
    assert main(["predict", str(houses / "run"), str(houses / "new.csv"), "--format=jsonl"]) == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    loaded = run.load(houses / "run")
    assert answers(loaded.predict(houses / "new.csv")) == answers(printed)
    compiled, expected = (
        predictor._outputs._cache_size(),
        answers(loaded.predict(str(houses / "new.csv"))),
    )
    dicts = [
        {"area": 7.125, "zone": 1, "kind": "a"},
        {"kind": "b"},
        {"area": np.float32(9.5), "zone": 2},
    ]
    frame = pd.DataFrame(dicts, index=[7, 3, 5])
    forms = (
        dicts,
        iter(dicts),
        frame,
        frame.convert_dtypes(),
        frame.to_dict("list"),
        pyarrow.table(frame),
    )
    for rows in forms:
        assert answers(loaded.predict(rows)) == expected
    assert loaded.predict(dicts[0]) == [{"row": 0} | expected[0]]
    assert loaded.predict(frame[:0]) == loaded.predict([]) == []
    assert predictor._outputs._cache_size() == compiled


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"area": 1, "kind": "a"}], "no column 'zone'"),
        (np.ones((2, 3)), "without column names, but the model reads area, zone, kind"),
        (
            {"area": [1, "big"], "zone": [1, 1], "kind": ["a", "a"]},
            "row 1, column 'area' holds 'big'",
        ),
        ({"area": [1], "zone": [1, 2]}, "expected one length"),
    ],
)
def test_bad_rows(houses, rows, message):
    with pytest.raises(InputError, match=message):
        run.load(houses / "run").predict(rows)


def test_texts_are_texts_and_paths_are_files(tmp_path):
    loaded = run.load(RELEASED / "texts", batch_size=2)
    column = loaded._trained.preprocessing.table.text
    pd.DataFrame({column: ["good, this", "new.csv"]}).to_csv(tmp_path / "t.csv", index=False)
    expected = answers(loaded.predict(tmp_path / "t.csv"))
    assert answers(loaded.predict(["good, this", "new.csv"])) == expected
    assert answers(loaded.predict("new.csv")) == expected[1:]
    assert tuple(expected[0]["probabilities"]) == loaded.classes


@pytest.mark.slow
def test_images_as_arrays_and_files_and_in_onnx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx_folder(Path("images"))
    Path("run.toml").write_text(
        'data = {kind = "idx", path = "images"}\nmodel = {kind = "convnet", channels = [2]}'
    )
    run.train("run.toml", "run", overrides=["train.epochs=1"])
    loaded = run.load("run")
    images = np.random.default_rng(0).integers(
        0, 256, (3, *loaded._trained.preprocessing.input_shape), np.uint8
    )
    for at, image in enumerate(images):
        Image.fromarray(image[0]).save(f"{at}.png")
    records = loaded.predict(images)
    assert answers(loaded.predict(["0.png", "1.png", "2.png"])) == answers(records)
    with pytest.raises(InputError, match="takes rows of"):
        loaded.predict(images[..., 1:])

    assert main(["export", "run", "--format", "onnx"]) == 0
    scores = np.exp(in_runtime("run/model.onnx", images.astype(np.float32))[0])
    expected = [list(x["probabilities"].values()) for x in records]
    np.testing.assert_allclose(scores / scores.sum(1, keepdims=True), expected, atol=1e-5)
    metadata = {x.key: x.value for x in onnx.load("run/model.onnx").metadata_props}
    assert tuple(json.loads(metadata["classes"])) == loaded.classes


def test_a_regression_in_onnx_is_in_the_targets_units(houses, tmp_path):
    assert main(["export", str(houses / "run"), "--format=onnx", f"--out={tmp_path}"]) == 0
    loaded, row = run.load(houses / "run"), {"area": 3, "zone": 0, "kind": "a"}
    encoded = loaded._trained.preprocessing.table.encode_rows(row)[0].batch([0])[0]
    (found,) = in_runtime(tmp_path / "model.onnx", encoded)
    assert found.item() == pytest.approx(loaded.predict(row)[0]["prediction"], rel=1e-5)


def test_a_file_that_fails_its_check_is_not_kept(houses, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(OP_RULES, "relu", lambda g, x: g("Abs", x))
    assert main(["export", str(houses / "run"), "--format=onnx", f"--out={tmp_path}"]) == 2
    assert "is not kept" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["texts", "gpt"])
def test_a_released_run_on_tokens_exports_with_a_free_length(tmp_path, name):
    assert main(["export", str(RELEASED / name), "--format=onnx", f"--out={tmp_path}"]) == 0
    assert np.isfinite(in_runtime(tmp_path / "model.onnx", np.ones((3, 2), np.int64))[0]).all()
