import errno
import os
import shutil
import signal
import threading

import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import metrics, train
from tests.helpers import assert_trees_equal, make_block
from tests.train.helpers import (
    ONES,
    AtStep,
    crash,
    learner,
    lines_of,
    loader,
    saved_steps,
    scalar,
    squared_error,
)


def fit(directory, batches=ONES, valid=None, **options):
    trainer = learner(squared_error, directory=directory, **{"epochs": 4, **options})
    return trainer.fit(scalar(), batches, valid, resume=True)


def test_no_update_is_lost_or_doubled(tmp_path):
    fit(tmp_path, epochs=2)
    assert fit(tmp_path).model.w.value == pytest.approx(0.71757, abs=1e-5)
    assert [line["step"] for line in lines_of(tmp_path)] == [3, 6, 9, 12]


def test_a_run_broken_at_any_step_ends_bit_for_bit_the_same(key, tmp_path):
    breaker = AtStep(0, crash)
    trainer = learner(
        optimizer=optax.chain(optax.add_noise(0.01, 0.5, key), optax.adamw(0.1)),
        metrics=[metrics.Accuracy()],
        directory=tmp_path / "run",
        callbacks=[breaker],
        epochs=3,
        accumulate=2,
        ema_decay=0.9,
        restore_best=True,
        checkpoint_every=2,
        log_every=3,
        validate_every=4,
    )

    def run():
        return trainer.fit(make_block(key), loader(2, shuffle=True), loader(), resume=True)

    whole = run()
    shutil.rmtree(tmp_path / "run")
    for breaker.step in range(1, 10):
        with pytest.raises(RuntimeError, match="crash"):
            run()
    breaker.step = 0
    resumed = run()
    assert_trees_equal(resumed.model, whole.model)
    assert resumed.history == whole.history == lines_of(tmp_path / "run")


def test_the_newest_and_the_best_stay_and_early_stopping_outlasts_a_resume(tmp_path):
    options = {"valid": [np.array([0.28])], "patience": 3, "epochs": 9, "keep_checkpoints": 1}
    with pytest.raises(RuntimeError):
        fit(tmp_path, callbacks=[AtStep(10, crash)], **options)
    assert saved_steps(tmp_path) == [3, 9]
    for _ in range(2):
        result = fit(tmp_path, **options)
        assert (result.step, result.model.w.value) == (3, pytest.approx(0.271))
        assert saved_steps(tmp_path) == [3, 12]


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-9] + bytes(9), lambda b: b""])
def test_a_damaged_checkpoint_falls_back_and_says_so(tmp_path, capsys, damage):
    whole = fit(tmp_path)
    older, newest = sorted(tmp_path.glob("checkpoints/*"))
    newest.write_bytes(damage(newest.read_bytes()))
    assert fit(tmp_path).history == whole.history == lines_of(tmp_path)
    assert f"past a damaged one. {newest}" in capsys.readouterr().err.replace("Cannot read ", "")
    for path in (older, newest):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(bj.InputError, match="No checkpoint can be resumed"):
        fit(tmp_path)
    assert lines_of(tmp_path) == whole.history


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(train.Interrupted, match=f"{number.name} stopped the run after step 4"):
        fit(tmp_path, callbacks=[AtStep(4, lambda _: signal.raise_signal(number))])
    assert saved_steps(tmp_path) == [3, 4]
    assert signal.getsignal(number) is handler
    assert fit(tmp_path).history == fit(tmp_path / "whole").history


def test_a_validation_cut_short_by_a_signal_is_made_up(tmp_path):
    class Signaller(train.Callback):
        def on_entry(self, progress, entry):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(train.Interrupted):
        fit(tmp_path, valid=ONES, epochs=1, callbacks=[Signaller()])
    assert [line["split"] for line in lines_of(tmp_path)] == ["train"]
    assert fit(tmp_path, valid=ONES).history == fit(tmp_path / "whole", valid=ONES).history


def test_a_full_disk_is_reported_and_loses_no_checkpoint(tmp_path, monkeypatch):
    def fsync(descriptor):
        assert threading.current_thread() is not threading.main_thread()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fit(tmp_path, epochs=2)
    fills_up = AtStep(7, lambda _: monkeypatch.setattr(os, "fsync", fsync))
    with pytest.raises(OSError, match=r"step-0000000009\.safetensors: No space left"):
        fit(tmp_path, callbacks=[fills_up])
    monkeypatch.undo()
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2
    assert saved_steps(tmp_path) == [3, 6]
    assert fit(tmp_path).history == fit(tmp_path / "whole").history


def test_a_directory_in_use_is_refused(tmp_path):
    errors = []

    def intrude():
        with pytest.raises(bj.InputError, match="in use") as caught:
            fit(tmp_path)
        errors.append(caught.value)

    def start_another(progress):
        (thread := threading.Thread(target=intrude)).start()
        thread.join()

    fit(tmp_path, callbacks=[AtStep(1, start_another)])
    assert len(errors) == 1


def test_a_used_directory_or_another_run_is_refused(key, tmp_path):
    def resume(width=4, batches=None, **options):
        trainer = learner(directory=tmp_path, **{"epochs": 2, **options})
        return trainer.fit(make_block(key, width), batches or loader(), resume=True)

    resume()
    with pytest.raises(bj.InputError, match="resume=True"):
        learner(directory=tmp_path).fit(make_block(key), loader())
    for change, message in [
        ({"width": 5}, r"float32\[4, 4\] for model/linear\.weight"),
        ({"batches": loader(5)}, "batch_size was 4, and is now 5"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"epochs": 1}, "only lengthen"),
    ]:
        with pytest.raises(bj.InputError, match=message):
            resume(**change)


class Reshuffled:
    """Like PyTorch's loader, it has a new order each time."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(2.0 ** np.arange(8))[:, None])


@pytest.mark.parametrize("broken_at", [7, 15])
def test_a_loader_that_does_not_repeat_itself_still_shows_each_row_once(
    tmp_path, capsys, broken_at
):
    def add_up(*callbacks):
        options = {
            "directory": tmp_path,
            "epochs": 2,
            "checkpoint_every": 1,
            "callbacks": callbacks,
        }
        trainer = learner(
            lambda model, x: train.Output(-model.w.value * x), optax.sgd(1), **options
        )
        return trainer.fit(scalar(), batches, resume=True)

    batches = Reshuffled()
    with pytest.raises(RuntimeError):
        add_up(AtStep(broken_at, crash))
    assert add_up().model.w.value == 2 * 255
    assert "does not repeat" in capsys.readouterr().err


def test_a_loader_that_repeats_itself_goes_on_in_mid_epoch(tmp_path, capsys):
    batches, taken = [np.arange(rows) + 1.0 for rows in (2, 3, 1, 2)], []
    with pytest.raises(RuntimeError):
        fit(tmp_path, batches, checkpoint_every=1, callbacks=[AtStep(7, crash)])
    resumed = fit(tmp_path, batches, callbacks=[AtStep(6, crash), AtStep(7, taken.append)])
    assert taken
    assert resumed.history == fit(tmp_path / "whole", batches).history
