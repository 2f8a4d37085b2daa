"""A failure at each write of a run, a resume and a lengthened run."""

import errno
import hashlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from burnjax.cli import main
from burnjax.run import plots
from burnjax.train import learner
from burnjax.train.checkpoint.manager import CheckpointManager

CONFIG = """
data = {kind = "npz", path = "rows.npz"}
model = {kind = "mlp", hidden = [4], dropout = 0.2}
train = {epochs = 2, batch_size = 8, keep_checkpoints = 1, checkpoint_every = 2, patience = 5}
"""
RESULTS = ("model.safetensors", "metrics.jsonl", "summary.json", "config.toml")


class Writes:
    """Calls `action` before each change to a file under `run`, whichever code makes it."""

    action = None

    def __call__(self, event, arguments):
        if self.action is None or event not in ("open", "os.rename", "os.remove"):
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        path = Path(os.path.relpath(str(arguments[0])))  # A save resolves its path.
        if path.parts[0] == "run" and not path.is_dir() and (event == "open" or path.exists()):
            action, self.action = self.action, None
            try:
                action(event, path)
            finally:
                self.action = action


@pytest.fixture(scope="module")
def writes():
    sys.addaudithook(hook := Writes())
    return hook


@pytest.fixture
def _quick_runs(monkeypatch):
    """Compile and draw once, and write checkpoints in turn, so that the writes have one order."""
    compiled, compile_steps, save = {}, learner.CompiledSteps, CheckpointManager.save

    def cached(objective, options, *rest):
        key = options.epochs, len(objective.metrics)
        return compiled.setdefault(key, compile_steps(objective, options, *rest))

    monkeypatch.setattr(learner, "CompiledSteps", cached)
    monkeypatch.setattr(CheckpointManager, "save", lambda self, *a: (save(self, *a), self.wait()))
    for name in ("draw_history", "draw_confusion"):
        monkeypatch.setattr(plots, name, lambda *arguments: b"picture")


def train(epochs):
    return main(f"train run.toml --out run --resume --set train.epochs={epochs}".split())


def predicts():
    return main(["predict", "run", "new.npy"]) == 0


def put(folder):
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree(folder, "run")


def results():
    return {name: hashlib.sha256(Path("run", name).read_bytes()).digest() for name in RESULTS}


@pytest.mark.slow
@pytest.mark.usefixtures("_quick_runs")
@pytest.mark.parametrize("start", ["new", "interrupted", "finished"])
def test_a_failed_write_or_a_kill_loses_nothing(tmp_path, monkeypatch, writes, start):
    monkeypatch.chdir(tmp_path)
    inputs = np.random.default_rng(0).normal(size=(26, 3))
    np.savez("rows.npz", x=inputs, y=np.arange(26) % 2)
    np.save("new.npy", inputs[:2])
    Path("run.toml").write_text(CONFIG)
    Path("run").mkdir()

    def interrupt(event, path):
        if "step-0000000004" in path.name:
            raise KeyboardInterrupt

    if start != "new":
        monkeypatch.setattr(writes, "action", interrupt if start == "interrupted" else None)
        assert train(2) == (130 if start == "interrupted" else 0)
    writes.action, epochs, killed = None, 3 if start == "finished" else 2, []
    shutil.copytree("run", "start")
    did_predict = predicts()
    assert did_predict == (start == "finished")

    def note_what_a_kill_would_leave(event, path):
        killed.append(shutil.copytree("run", f"killed-{len(killed)}"))
        if event == "open":  # The write is cut short.
            with Path(killed[-1], *path.parts[1:]).open("ab") as file:
                file.write(b'{"step": ')

    monkeypatch.setattr(writes, "action", note_what_a_kill_would_leave)
    assert train(epochs) == 0
    writes.action, unbroken = None, results()
    assert len(killed) > 20

    for number, folder in enumerate(killed):
        calls = iter(range(len(killed) + 9))

        def fail(event, path, number=number, calls=calls):
            if next(calls) == number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        for is_killed in (True, False):
            put(folder if is_killed else "start")
            if not is_killed:
                writes.action = fail
                assert train(epochs) == 1
                writes.action = None
            assert predicts() or not did_predict, (number, is_killed)
            assert train(epochs) == 0
            assert results() == unbroken, (number, is_killed)
