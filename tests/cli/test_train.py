import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from burnjax import data, models, store, train
from burnjax.cli import main
from tests.helpers import BACKENDS, write_idx_folder

DIGITS = Path(__file__).parents[2] / "configs" / "digits.toml"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx_folder(tmp_path / "images")
    text = 'data = {kind = "idx", path = "images"}\nmodel = {kind = "mlp", hidden = [8]}\n'
    Path("run.toml").write_text(text + "train = {epochs = 3, batch_size = 16}")
    return "run.toml"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.slow
def test_the_digits_train_on_the_other_backends(backend, tmp_path, capsys):
    config = tmp_path / "digits.toml"
    config.write_text(f'backend = "{backend}"\n{DIGITS.read_text()}')
    assert main(["train", str(config), "--set", "train.epochs=3", "--out", f"{tmp_path}/run"]) == 0
    assert json.loads(capsys.readouterr().out)["test"]["accuracy"] >= 0.9


@pytest.mark.slow
def test_the_digits_reach_97_percent_and_the_folder_predicts_alone(tmp_path, capsys, key):
    assert main(["train", str(DIGITS), "--out", str(tmp_path)]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("finished", 15 * 21)
    assert summary["test"]["accuracy"] >= 0.97
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["split"] for line in lines] == ["train", "valid"] * 15 + ["test"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    options = tomllib.loads((tmp_path / "config.toml").read_text())["model"]
    assert options.pop("kind") == "convnet"
    model = store.load(models.ConvNetConfig(**options).init(key), tmp_path / "model.safetensors")
    scaling = json.loads((tmp_path / "preprocessing.json").read_text())
    images, labels = data.load_digits().test[:]
    predictions = model.valid()((images - scaling["mean"]) / scaling["std"]).argmax(-1)
    assert np.mean(np.asarray(predictions) == labels) == summary["test"]["accuracy"]


@pytest.mark.slow
def test_the_resolved_config_reproduces_the_run(config):
    assert main(["train", config, "--set", "seed=5", "--set", "backend=reference"]) == 0
    (first,) = Path("runs").iterdir()
    assert main(["train", str(first / "config.toml"), "--out", "again"]) == 0
    np.testing.assert_equal(
        *(store.read(Path(run, "model.safetensors")) for run in (first, "again"))
    )


def test_an_interrupted_run_resumes_and_a_finished_one_is_left_alone(config, monkeypatch, capsys):
    assert main(["train", config, "--out", "whole", "--resume"]) == 0

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train.Learner, "evaluate", interrupt)
        assert main(["train", config, "--out", "run"]) == 130
    assert json.loads(Path("run/summary.json").read_text())["status"] == "interrupted"
    assert main(["train", config, "--out", "run", "--resume"]) == 0
    for name in ("metrics.jsonl", "summary.json"):
        assert Path("run", name).read_text() == Path("whole", name).read_text()

    before = contents("run")
    assert main(["train", config, "--out", "run", "--resume"]) == 0
    assert main(["train", config, "--out", "run"]) == 2
    assert "Add --resume" in capsys.readouterr().err
    assert main(["train", config, "--out", "run", "--resume", "--set", "optimizer.lr=0.5"]) == 2
    assert "optimizer.lr was 0.003, and is now 0.5" in capsys.readouterr().err
    assert contents("run") == before


def test_a_run_that_diverges_exits_with_1(config, capsys):
    assert main(["train", config, "--out", "run", "--set", "optimizer.lr=1e30"]) == 1
    assert "stopped being finite" in capsys.readouterr().err
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"
    assert not Path("run/model.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run.toml", "--set", "train.epoks=1"], "Did you mean 'epochs'"),
        (["run.toml", "--set", "train.epochs=x"], "should be an integer"),
        (["run.toml", "--set", "model.d_output=5"], "the data needs 3"),
        (["run.toml", "--set", "data.path=nowhere"], "nowhere: No such file"),
        (["run.toml", "--set", "data.path=cut"], "train-images-idx3-ubyte is truncated"),
        (["run.toml", "--resume"], "needs --out"),
        (["run.toml", "--out", "run.toml"], "is a file"),
        (["run.toml", "--out", "run.toml/inside"], "Cannot make the folder"),
        (["run.toml", "--out", "cut", "--resume"], "would overwrite"),
        (["missing.toml"], "missing.toml: No such file"),
        (["images"], "Is a directory"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(config, capsys, arguments, message):
    write_idx_folder(Path("cut"))
    Path("cut/config.toml").write_text("# A file of the user's.")
    cut = Path("cut/train-images-idx3-ubyte")
    cut.write_bytes(cut.read_bytes()[:-10])
    before = set(Path().rglob("*"))
    assert main(["train", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"]])
def test_help_does_not_import_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "burnjax", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "burnjax" in done.stdout
    assert "burnjax.cli" in imported
    assert "jax" not in imported


@pytest.mark.slow
def test_max_steps_ends_a_run_within_an_epoch_and_may_be_raised(config, run):
    def train_for(steps, out, status=0):
        flags = f"--set train.max_steps={steps} --set schedule.kind=constant --out {out} --resume"
        return run(f"train {config} {flags}", status=status)

    summary = json.loads(train_for(3, "raised").out)
    assert (summary["steps"], summary["model_step"], "valid" in summary) == (3, 3, True)
    assert "train.max_steps was 3, and is now 2" in train_for(2, "raised", status=2).err
    assert train_for(23, "raised").out == train_for(23, "whole").out
    for name in ("model.safetensors", "metrics.jsonl"):
        assert Path("raised", name).read_bytes() == Path("whole", name).read_bytes()
