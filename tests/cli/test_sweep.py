import csv
import io
import json
import statistics
from pathlib import Path

import pytest

import burnjax as bj
from burnjax.cli import main
from burnjax.run.commands import sweep
from tests.helpers import write_idx_folder


@pytest.fixture(autouse=True)
def _config(run):
    write_idx_folder(Path("images"))
    text = 'data = {kind = "idx", path = "images"}\nmodel = {kind = "mlp", hidden = []}\n'
    Path("run.toml").write_text(text + "train = {epochs = 2}")


@pytest.mark.slow
def test_a_sweep_resumes_grows_and_is_compared_over_seeds(run, monkeypatch):
    started = []

    def in_this_process(config, out):
        started.append(out)
        return main(["train", str(config), "--resume", f"--out={out}"])

    monkeypatch.setattr(sweep, "run_trial", in_this_process)
    run("sweep run.toml --out s --vary optimizer.lr=0.001,0.1")
    assert "Add --resume" in run("sweep run.toml --out s --seeds 2", status=2).err
    run("sweep run.toml --out s --vary optimizer.lr=0.001,0.1 --seeds 2 --resume")
    assert len(started) == len(set(started)) == 4

    best, worst = json.loads(run("compare s --format json").out)
    assert (best["config"], worst["config"]) == ({"optimizer.lr": 0.1}, {"optimizer.lr": 0.001})
    losses = [
        json.loads(Path(x, "summary.json").read_text())["valid"]["loss"] for x in best["runs"]
    ]
    spread = {"mean": statistics.mean(losses), "std": statistics.stdev(losses)}
    assert best["results"]["valid loss"] == pytest.approx(spread)
    header, first, _ = run("compare s --plot p.png").out.splitlines()
    assert header.split()[:2] == ["optimizer.lr", "finished"]
    assert f"{spread['mean']:#.4g} ± " in first
    assert Path("p.png").read_bytes() == Path("s/compare.png").read_bytes()
    row = next(csv.DictReader(io.StringIO(run("compare s --format csv").out)))
    assert float(row["valid loss std"]) == pytest.approx(spread["std"])


@pytest.mark.slow
def test_a_failed_trial_does_not_end_the_sweep(run):
    printed = run("sweep run.toml --out s --vary optimizer.lr=1e38,0.1", status=1)
    assert [line.split()[:4] for line in printed.out.splitlines()[1:]] == [
        ["0.1", "1", "of", "1"],
        ["1e+38", "0", "of", "1"],
    ]


def test_a_random_search_is_seeded_and_keeps_its_earlier_draws():
    vary = {
        "a": {"b": {"min": 1e-4, "max": 1.0, "log": True}},
        "n": {"min": 1, "max": 3},
        "k": ["x", "y"],
    }
    many = sweep.Sweep(vary=vary, trials=300).variants(0)
    assert sweep.Sweep(vary=vary, trials=5).variants(0) == many[:5]
    assert sweep.Sweep(vary=vary, trials=5).variants(1) != many[:5]
    assert ({each["n"] for each in many}, {each["k"] for each in many}) == ({1, 2, 3}, {"x", "y"})
    assert 3e-3 < statistics.median(each["a.b"] for each in many) < 3e-2
    with pytest.raises(bj.InputError, match=r"needs sweep\.trials"):
        sweep.Sweep(vary=vary).variants(0)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep run.toml", "nothing to sweep"),
        ("sweep run.toml --vary optimizer.lrr=1,2", "Did you mean 'lr'"),
        ("sweep run.toml --vary model.kind=a,b", "cannot be 'a'"),
        ("sweep run.toml --seeds 20000", "limit is 10,000"),
        ("compare images", "neither a run"),
    ],
)
def test_a_fault_exits_with_2_and_writes_nothing(run, command, message):
    assert message in run(command, status=2).err
    assert not Path("runs").exists()
