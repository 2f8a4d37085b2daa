"""Runs of 0.2.0 on a workbook and on 16-bit images, which are read otherwise today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from burnjax.run import load
from tests.train.helpers import lines_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def released(run):
    pytest.importorskip("openpyxl", reason="Needs the extra 'excel'.")
    shutil.copytree(Path(__file__).parent / "released/0.2.0_readers", ".", dirs_exist_ok=True)


def probabilities(run, folder, path):
    lines = run("predict", folder, path, "--format=jsonl").out.splitlines()
    return [json.loads(line)["probabilities"] for line in lines]


@pytest.mark.parametrize(("name", "path"), [("table", "visits.xlsx"), ("images", "scans")])
def test_a_stored_run_reads_its_data_as_it_did(run, name, path):
    """The sheet has two-digit years, time zones, durations, merged cells and placeholders."""
    expected = json.loads(Path(f"{name}.json").read_text())
    assert probabilities(run, name, path) == [pytest.approx(x, abs=1e-5) for x in expected]
    run(f"train {name}.toml --out {name} --resume --set train.epochs=2")
    resumed = map(json.loads, Path(f"{name}_resumed.jsonl").read_text().splitlines())
    for found, line in zip(lines_of(Path(name)), resumed, strict=True):
        assert found["loss"] == pytest.approx(line["loss"], abs=1e-5)


@pytest.mark.parametrize(
    "data", ["", "--set data.kind=image_table --set data.path=t.csv --set data.target=y"]
)
def test_a_new_run_keeps_images_that_8_bits_would_make_black(run, data):
    paths = sorted(Path("scans").glob("*/*.png"))
    images = np.array([np.asarray(Image.open(path)) // 32 for path in paths])
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    Path("t.csv").write_text("file,y\n" + "".join(f"{x},{x.parent.name}\n" for x in paths))
    run("train images.toml --out new --set data.valid_fraction=0", data)
    predictor, scores = load("new"), run("evaluate new --data", "t.csv" if data else "scans").out
    for rows in (Path("scans"), Path("t.csv") if data else images):
        np.testing.assert_allclose(predictor.encode(rows) * 257, images[:, None], rtol=1e-6)
    found = zip(predictor.predict(Path("scans")), "aaabbb", strict=True)
    loss = -np.mean([np.log(x["probabilities"][label]) for x, label in found])
    assert json.loads(scores)["loss"] == pytest.approx(loss, abs=1e-5)
