"""What a run refuses, and what it leaves alone when it does."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from burnjax import data, train
from burnjax.run import memory, plugins
from burnjax.run.commands import train as train_command
from burnjax.run.config.data import item_digests
from burnjax.run.config.data.base import DataRequirements
from burnjax.run.config.data.custom import Custom
from tests.cli.test_released import V1
from tests.cli.test_train import contents

TABLE = """
data = {kind = "csv", path = "rows.db", target = "label"}
model = {kind = "mlp", hidden = []}
train = {epochs = 1}
"""
LONGER = "train run/config.toml --out run --resume --set train.epochs=9"


@pytest.fixture
def finished(run):
    """A finished run with checkpoints, and rows to predict."""
    inputs = np.random.default_rng(0).normal(size=(20, 3))
    np.savez("rows.npz", x=inputs, y=np.arange(20) % 2)
    np.save("new.npy", inputs[:2])
    Path("run.toml").write_text(
        TABLE.replace('"csv", path = "rows.db", target = "label"', '"npz", path = "rows.npz"')
    )
    run("train run.toml --out run")
    return run("predict run new.npy").out


def test_a_refused_resume_changes_nothing(run, finished):
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    before = contents("run")
    assert "No checkpoint can be resumed" in run(LONGER, status=2).err
    assert contents("run") == before
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert "its checkpoints are gone" in run(LONGER, status=2).err
    assert contents("run") == before
    assert run("predict run new.npy").out == finished


@pytest.mark.slow
def test_an_interrupted_lengthening_keeps_the_model_and_the_scaling(run, finished, monkeypatch):
    stored = Path("run/preprocessing.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"mean": [1.0, 2.0, 3.0]}))
    before, seen, fit = stored.read_text(), [], train.Learner.fit
    finished = run("predict run new.npy").out

    def interrupted(self, model, loader, *arguments, **options):
        seen.append(loader.transform.__self__.preprocessing.mean)
        fit(self, model, loader, *arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(train.Learner, "fit", interrupted)
    run(LONGER, status=130)
    printed = run("predict run new.npy")
    assert printed.out == finished
    assert "last finished model" in printed.err
    assert (stored.read_text(), list(seen[0])) == (before, [1.0, 2.0, 3.0])


@pytest.mark.slow
def test_a_run_that_lost_its_folder_writes_nothing_into_the_new_one(run, finished, monkeypatch):
    def replace_the_folder(history):
        shutil.rmtree("run")
        shutil.copytree(V1 / "table", "run")
        return b""

    monkeypatch.setattr(train_command.plots, "draw_history", replace_the_folder)
    assert "deleted, moved or replaced" in run(LONGER, status=1).err
    assert [*contents("run").values()] == [*contents(V1 / "table").values()]


def test_the_fingerprint_of_a_database_is_of_its_rows(run):
    Path("run.toml").write_text(TABLE)
    writer = sqlite3.connect("rows.db", isolation_level=None)
    writer.execute("PRAGMA journal_mode=WAL")
    writer.execute("CREATE TABLE rows (x REAL, label TEXT)")
    writer.executemany("INSERT INTO rows VALUES (?, ?)", [(x / 7, "ab"[x % 2]) for x in range(30)])
    run("train run.toml --out run")
    writer.execute("PRAGMA wal_checkpoint")  # The file changes, but no row does.
    run("train run.toml --out run --resume")
    file = Path("rows.db").read_bytes()
    writer.execute("UPDATE rows SET x = x + 100")
    assert Path("rows.db").read_bytes() == file
    assert "data has changed" in run("evaluate run", status=2).err
    assert "not what the run began with" in run(LONGER, status=2).err
    writer.close()


OWN_DATA = """
import numpy as np
from burnjax import data

SHIFT, NOISE = 0, 0

class Rows:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return np.float32([index + SHIFT, NOISE * np.random.rand()]), index % 2
"""


@pytest.mark.parametrize("noise", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_other_inputs_from_a_function_are_refused_unless_it_draws_them(run, monkeypatch, noise):
    name = f"rows_with_noise_{noise}"
    Path(f"{name}.py").write_text(OWN_DATA.replace("0, 0", f"0, {noise}"))
    Path("run.toml").write_text(
        f'data.kind = "{name}:Rows"\nmodel = {{kind = "mlp", hidden = []}}\ntrain.epochs = 1'
    )
    run("train run.toml --out run")
    run("train run.toml --out run --resume")
    monkeypatch.setattr(sys.modules[name], "SHIFT", 5)
    run("train run.toml --out run --resume", status=0 if noise else 2)


class Lazy:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"tokens": self.rows[index].tolist(), "text": "a"}


def noisy(item):
    return item + np.random.default_rng().random()


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (Lazy, 100),
        (lambda rows: data.ArrayDataset(rows, np.arange(100) % 2), 100),
        (data.ArrayDataset, 1000),  # More than are read.
        (lambda rows: data.MapperDataset(rows, noisy), 100),
    ],
)
def test_a_change_to_any_item_of_a_functions_data_is_noticed(monkeypatch, make, count):
    def fingerprint(rows):
        monkeypatch.setattr(plugins, "call", lambda *_: make(rows))
        return Custom(kind="own:rows").prepare(DataRequirements(0)).fingerprint()

    monkeypatch.setattr(item_digests, "_MAX_ITEMS", 100)
    rows = np.arange(2.0 * count).reshape(count, 2)
    stored = vars(fingerprint(rows))
    assert fingerprint(rows.copy()).matches(stored)
    rows[1, 0] += 1
    assert not fingerprint(rows).matches(stored)
    assert fingerprint(rows).matches(stored | {"checks": {}})  # As a run of 0.2.0 stored it.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.hidden=[1000000,1000000000]"], "1,000,011,065,000,010 parameters"),
        (["train.epochs=1000000000000"], "the limit is 2,147,483,647"),
        (["schedule.kind=step", "schedule.step_size=10000000000000"], "is too large"),
    ],
)
def test_a_size_beyond_reach_exits_with_2_and_leaves_no_folder(run, settings, message):
    Path("run.toml").write_text('data.kind = "digits"\nmodel.kind = "mlp"')
    flags = [f"--set={each}" for each in settings]
    assert message in run("train run.toml --out run", flags, status=2).err
    assert not Path("run").exists()


def test_a_model_that_fits_but_not_with_its_optimizer_is_refused(run, monkeypatch):
    monkeypatch.setattr(memory, "max_bytes", lambda mesh: 2 * 4 * 650)
    Path("run.toml").write_text('data.kind = "digits"\nmodel = {kind = "mlp", hidden = []}')
    assert "has 650 parameters" in run("train run.toml --out run", status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "wording", ["RESOURCE_EXHAUSTED:", "INTERNAL: Error dispatching computation:"]
)
def test_each_wording_of_a_lack_of_memory_gives_the_models_size(run, monkeypatch, wording):
    def fail(*_, **__):
        raise jax.errors.JaxRuntimeError(f"{wording} Out of memory allocating 9 bytes.")

    monkeypatch.setattr(train.Learner, "fit", fail)
    Path("run.toml").write_text('data.kind = "digits"\nmodel = {kind = "mlp", hidden = []}')
    assert "9 bytes. The model has 650 parameters" in run("train run.toml", status=1).err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Needs ulimit -v.")
@pytest.mark.parametrize(
    ("setting", "status", "message"),
    [
        ("model.hidden=[60000,60000]", 2, "14.4 GB"),
        ("model.hidden=[4000000]", 1, "300,000,010 parameters"),  # The weights alone would fit.
        ("model.hidden=[400000]", 1, "Out of memory"),  # Only the step does not fit.
    ],
)
def test_a_lack_of_memory_ends_the_run(tmp_path, setting, status, message):
    config = 'data.kind = "digits"\nmodel.kind = "mlp"\ntrain.batch_size = 1000'
    (tmp_path / "run.toml").write_text(config)
    script = f'ulimit -v 4000000; exec "$0" -m burnjax train run.toml --set "{setting}"'
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run(["sh", "-c", script, sys.executable], check=False, **options)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


STUCK = """
import ctypes
from burnjax.train.signals import noting_signals

with noting_signals():
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.pthread_mutex_lock(mutex)
    print(flush=True)
    libc.pthread_mutex_lock(mutex)  # No Python handler runs from here on.
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Deadlocks on one of glibc's mutexes.")
def test_a_second_signal_ends_a_process_that_is_stuck():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            for _ in range(2):
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.terminate()
            assert process.wait(30) == 128 + signal.SIGTERM
        finally:
            process.kill()
