"""Run folders as releases wrote them. Add to `released/`, but never change what is there."""

import json
import shutil
from pathlib import Path

import pytest

from burnjax import store
from tests.helpers import assert_trees_close
from tests.train.helpers import lines_of

V1 = Path(__file__).parent / "released/v1"


def test_a_run_stopped_in_mid_epoch_resumes_to_what_its_release_gave(run):
    shutil.copytree(V1 / "stopped", "run")
    assert "Resuming after step 7" in run("train run/config.toml --out run --resume").err
    weights = [store.read(each / "model.safetensors") for each in (Path("run"), V1 / "unbroken")]
    assert_trees_close(*weights, 1e-4)
    assert lines_of(Path("run")) == [pytest.approx(x, abs=1e-4) for x in lines_of(V1 / "unbroken")]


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
