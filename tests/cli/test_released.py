"""Run folders as releases wrote them. Add to `released/`, but never change what is there."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn, store
from burnjax.run import run_dir
from burnjax.run.config.fine_tuning import PretrainedOptions, adapted
from tests.helpers import assert_trees_close
from tests.train.helpers import lines_of

V1 = Path(__file__).parent / "released/v1"
STOPPED = V1.with_name("v1_stopped")
V0_2 = V1.with_name("0.2.0")


def assert_resumes(run, folder, step, released):
    printed = run(f"train {folder}/config.toml --out {folder} --resume")
    assert f"Resuming after step {step}" in printed.err
    weights = [store.read(each / "model.safetensors") for each in (Path(folder), released)]
    assert_trees_close(*weights, 1e-4)
    assert lines_of(Path(folder)) == [pytest.approx(x, abs=1e-4) for x in lines_of(released)]


def test_a_run_stopped_in_mid_epoch_resumes_to_what_its_release_gave(run):
    shutil.copytree(V1 / "stopped", "run")
    assert_resumes(run, "run", 7, V1 / "unbroken")


@pytest.mark.parametrize(("name", "step"), [("gpt", 7), ("images", 4), ("texts", 7)])
@pytest.mark.slow
def test_so_does_each_kind_of_data(run, name, step):
    shutil.copytree(STOPPED, "runs")
    assert_resumes(run, f"runs/{name}/stopped", step, STOPPED / name / "unbroken")


@pytest.mark.parametrize("config", ["run.toml", "stopped/config.toml"])
@pytest.mark.parametrize(
    "name", ["payments", *(pytest.param(x, marks=pytest.mark.slow) for x in ("notes", "insects"))]
)
def test_a_run_keeps_the_inference_and_the_defaults_of_its_release(run, name, config):
    """Today they would differ: in dates, outliers, `null`, Chinese, and `training_set`."""
    shutil.copytree(STOPPED, "runs")
    folder = Path("runs", name, "stopped")
    assert "Resuming after" in run(f"train runs/{name}/{config} --out {folder} --resume").err
    released = STOPPED / name / "unbroken"
    assert_trees_close(*(store.read(x / "model.safetensors") for x in (folder, released)), 1e-4)
    assert lines_of(folder) == [pytest.approx(x, abs=1e-4) for x in lines_of(released)]


def test_a_table_keeps_its_columns_and_its_unbounded_inputs(run):
    folder = STOPPED / "payments"
    printed = run(["predict", str(folder / "unbroken"), str(folder / "new.csv"), "--format=jsonl"])
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    for found, expected in zip(
        *(map(json.loads, x) for x in (printed.out.splitlines(), lines)), strict=True
    ):
        assert list(found) == ["input", *expected]
        assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)


def test_a_key_that_is_newer_than_a_run_counts_as_its_default(run):
    shutil.copytree(STOPPED, "runs")
    config = Path("runs/images/stopped/config.toml")
    text = config.read_text()
    for line in (
        'backend = "xla"',
        "min_delta = 0.0",
        "min_lr = 0.0",
        "cutout = 0",
        "dropout = 0.2",
    ):
        assert f"{line}\n" in text
        text = text.replace(f"{line}\n", "")
    config.write_text(text)
    changed = f"train {config} --out {config.parent} --resume --set schedule.min_lr=0.001"
    assert "schedule.min_lr was 0.0, and is now 0.001" in run(changed, status=2).err
    assert_resumes(run, config.parent, 4, STOPPED / "images/unbroken")


@pytest.mark.parametrize("name", ["table", "texts"])
def test_a_classifier_predicts_what_its_release_did(run, name):
    printed = run(["predict", str(V1 / name), str(V1 / "new.csv"), "--format=jsonl"])
    found = [json.loads(line)["probabilities"] for line in printed.out.splitlines()]
    expected = json.loads((V1 / f"{name}.json").read_text())
    assert found == [pytest.approx(each, abs=1e-5) for each in expected]


def test_a_gpt_continues_its_text(run):
    flags = "--prompt cd --tokens 5 --temperature 0"
    assert run(["generate", str(V1 / "gpt")], flags).out == "cdé abc\n"


def test_the_runs_can_be_compared(run):
    rows = json.loads(run(["compare", str(V1)], "--format json --plot curves.png").out)
    statuses = sorted(status for row in rows for status in row["runs"].values())
    assert statuses == [*["finished"] * 4, "interrupted"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["labels", "quantities", "bert", "qlora"])
def test_runs_on_dates_and_on_pretrained_models_resume(run, name):
    shutil.copytree(V0_2, "runs")
    assert_resumes(run, f"runs/{name}/stopped", 3, V0_2 / name / "unbroken")


@pytest.mark.parametrize(
    ("name", "scores"),
    [("labels", "probabilities"), ("quantities", "prediction"), ("bert", "probabilities")],
)
def test_they_predict_what_their_release_did(run, name, scores):
    folder = V0_2 / name
    printed = run(["predict", str(folder / "unbroken"), str(folder / "new.csv"), "--format=jsonl"])
    found, expected = (
        [json.loads(line)[scores] for line in text.splitlines()]
        for text in (printed.out, (folder / "predictions.jsonl").read_text())
    )
    assert found == [pytest.approx(each, rel=1e-5) for each in expected]


@pytest.mark.parametrize(("version", "expected"), [("0.10.2", 63), ("0.12.2", 64)])
def test_a_run_of_adapters_rounds_its_base_as_its_release_did(tmp_path, version, expected):
    """The release's ties depended on its jax, and its checkpoints hold no base."""
    shutil.copytree(V0_2 / "qlora/stopped", folder := tmp_path / "run")
    provenance = folder / "provenance.json"
    provenance.write_text(provenance.read_text().replace("0.10.2", version))
    model = nn.Sequential(nn.Linear(bj.Param(np.float32([[15, 7.5]])), layout="col"))
    options, stored = PretrainedOptions(quantize=8), run_dir.read_preprocessing(folder)
    found = adapted(model, options, [], stored, jax.random.key(0)).into_record()
    assert found["layers.0.weight.data"].ravel().tolist() == [127, expected]


def test_a_run_of_adapters_on_4_bits_continues_its_text(run):
    printed = run(
        ["generate", str(V0_2 / "qlora/unbroken")], "--prompt good --tokens 3 --temperature 0"
    )
    assert printed.out == "good film plot plot\n"


@pytest.mark.parametrize("name", ["table", pytest.param("text", marks=pytest.mark.slow)])
def test_a_run_whose_data_was_read_as_windows_1252_needs_no_key(run, name):
    """One of the text's two files is in UTF-8."""
    shutil.copytree(V1.with_name("0.2.0_cp1252"), ".", dirs_exist_ok=True)
    loss = json.loads(Path(name, "summary.json").read_text())["valid"]["loss"]
    assert json.loads(run("evaluate", name).out)["loss"] == pytest.approx(loss, abs=1e-5)
    run("evaluate", name, "--data", {"table": "towns.csv", "text": "texts"}[name])
    longer = f"train {name}.toml --set train.epochs=2 --out"
    assert "Resuming after step" in run(longer, name, "--resume").err
    assert "data.encoding" in run(longer, "new", status=2).err


def test_such_a_run_predicts_alike_from_windows_1252_and_utf_8(run):
    shutil.copytree(V1.with_name("0.2.0_cp1252"), ".", dirs_exist_ok=True)
    table, expected = Path("towns.csv"), run("predict table towns.csv").out
    table.write_text(table.read_text("cp1252"), "utf-8")
    assert run("predict table towns.csv").out == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "arrays"])
def test_a_run_keeps_its_split_and_its_categories(run, name):
    """Today they would differ: in duplicates, time order, a row counter, `NA` and `3.10`."""
    shutil.copytree(V1.with_name("0.2.0_splits"), ".", dirs_exist_ok=True)
    loss = json.loads(Path(name, "summary.json").read_text())["valid"]["loss"]
    assert json.loads(run("evaluate", name).out)["loss"] == pytest.approx(loss, abs=1e-5)
    expected = map(json.loads, Path(f"{name}_resumed.jsonl").read_text().splitlines())
    expected = [pytest.approx(x, abs=1e-4) for x in expected]
    for copy, config in ("own", f"{name}/config.toml"), ("first", f"{name}.toml"):
        shutil.copytree(name, copy)
        run(f"train {config} --out {copy} --resume --set train.epochs=2")
        assert lines_of(Path(copy)) == expected


def test_a_run_on_a_folder_keeps_its_tokens(run):
    """Today a token would part its documents, its copy would move, and its chat be refused."""
    shutil.copytree(V1.with_name("0.2.0_documents"), ".", dirs_exist_ok=True)
    loss = json.loads(Path("run/summary.json").read_text())["valid"]["loss"]
    assert json.loads(run("evaluate run").out)["loss"] == pytest.approx(loss, abs=1e-5)
    for config in ("run.toml", "run/config.toml"):
        assert "already finished" in run("train", config, "--out run --resume").err
    assert "holds chats" in run("train run.toml --out new", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--set train.sharding=data --set train.mesh={fsdp=2,tensor=2}"]
)
def test_the_shards_of_two_processes_resume_on_one_device_or_on_a_mesh(run, flags):
    shutil.copytree(released := V1.with_name("0.2.0_processes"), ".", dirs_exist_ok=True)
    assert "Resuming after step 5" in run("train run.toml --out stopped --resume", flags).err
    weights = (store.read(Path(x, "model.safetensors")) for x in ("stopped", "unbroken"))
    assert_trees_close(*weights, 1e-5)
    expected = lines_of(released / "unbroken")
    assert lines_of(Path("stopped")) == [pytest.approx(x, abs=1e-4) for x in expected]
