"""A run's folder may be someone else's, so its code runs only when the user says so."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

import burnjax as bj
from tests.cli.test_released import V1

NEW = str(V1 / "new.csv")
COMMANDS = [["predict", "run", NEW], ["evaluate", "run"], ["export", "run"], ["generate", "run"]]
THEIRS = "import pathlib, sys; pathlib.Path('ran').touch(); sys.exit(7)"


@pytest.fixture(autouse=True)
def _their_run(run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(V1 / "table", "run")
    Path("run/code").mkdir()
    Path("run/code/theirs.py").write_text(THEIRS)
    edit(python_path=["code"])


def edit(**changes):
    tables = tomllib.loads(Path("run/config.toml").read_text())
    Path("run/config.toml").write_text(tomli_w.dumps(tables | changes))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "model",
    [{"kind": "os:system", "command": "touch ran"}, {"kind": "theirs:f"}, {"family": "theirs:F"}],
)
def test_a_runs_model_is_not_run_without_trust(run, command, model):
    edit(model=model)
    path = list(sys.path)
    assert "--trust-code" in run(command, status=2).err
    with pytest.raises(bj.InputError, match="trust_code=True"):
        bj.run.load("run")
    with pytest.raises(bj.InputError, match="--no-code refuses"):
        bj.run.load("run", trust_code=True, allow_code=False)
    assert (Path("ran").exists(), sys.path) == (False, path)


@pytest.mark.parametrize("command", COMMANDS)
def test_trusted_code_is_announced_first(run, capsys, command):
    edit(model={"kind": "theirs:f"})
    assert "--no-code refuses" in run(command, "--no-code", status=2).err
    with pytest.raises(SystemExit):
        run(command, "--trust-code")
    source = Path("run/code/theirs.py").resolve()
    assert f"model.kind names: theirs:f from {source}" in capsys.readouterr().err
    assert Path("ran").exists()


@pytest.fixture
def labelled():
    header, *rows = Path(NEW).read_text().splitlines()
    target = tomllib.loads(Path("run/config.toml").read_text())["data"]["target"]
    label = json.loads(Path("run/preprocessing.json").read_text())["classes"][0]
    Path("rows.csv").write_text("\n".join([f"{header},{target}", *(f"{x},{label}" for x in rows)]))
    return "--data rows.csv"


@pytest.mark.parametrize(
    "tables",
    [
        {"data": {"kind": "theirs:f"}},
        {"train": {"loss": "theirs:f"}},
        {"train": {"metrics": ["theirs:f"]}},
    ],
)
def test_a_runs_data_loss_and_metrics_need_trust_only_to_evaluate(run, labelled, tables):
    edit(**tables)
    path = list(sys.path)
    assert "--trust-code" in run("evaluate run", labelled, status=2).err
    run("compare run")
    assert bj.run.load("run").classes
    assert (Path("ran").exists(), sys.path) == (False, path)


def test_code_that_set_names_is_the_users_own_and_no_run_can_shadow_it(run, labelled):
    error = run("evaluate run --set train.metrics=['theirs:f']", labelled, status=2).err
    assert "there is no module 'theirs'" in error
    own = "--set train.metrics=['burnjax.metrics:Accuracy']"
    edit(train={"loss": "theirs:f"})
    assert "train.loss" in run("evaluate run", own, labelled, status=2).err
    assert not Path("ran").exists()


def test_a_resume_runs_only_the_given_configs_code(run):
    edit(model={"kind": "theirs:f"})
    Path("mine.toml").write_text('data.kind = "digits"\nmodel.kind = "mlp"')
    run("train mine.toml --out run --resume", status=2)
    assert not Path("ran").exists()
    with pytest.raises(SystemExit):
        run("train run/config.toml --out other")


@pytest.mark.parametrize(
    ("command", "link"),
    [
        ("export run --format bpk", "run/model.bpk"),
        ("train run/config.toml --out run --resume", "run/curves.png"),
        ("compare run", "compare.png"),
    ],
)
def test_nothing_is_written_through_a_link_that_came_with_a_run(run, command, link):
    Path("mine").write_text("precious")
    Path(link).symlink_to(Path("mine").resolve())
    assert "is a link to" in run(command, status=2).err
    assert Path("mine").read_text() == "precious"
