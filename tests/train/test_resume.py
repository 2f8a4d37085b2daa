import errno
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, metrics, nn, train
from burnjax.train.batches import checksums
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.distributed import DeviceMesh
from tests.helpers import assert_trees_close, assert_trees_equal, make_block
from tests.train.helpers import (
    ONES,
    AtStep,
    X,
    Y,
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
        (
            {"width": 5, "batches": [(np.ones((4, 5)), np.arange(4))]},
            r"float32\[4, 4\] for model/linear\.weight",
        ),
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


@pytest.mark.parametrize("broken_at", [0, 4, 5])
def test_without_validation_the_restored_weights_are_those_that_were_measured(tmp_path, broken_at):
    rates = jnp.array([0.5, 0.8, 30, 3, 3])
    options = {"optimizer": optax.sgd(rates.__getitem__), "patience": 2, "epochs": 9}

    def run(*callbacks):
        trainer = learner(squared_error, directory=tmp_path, callbacks=callbacks, **options)
        return trainer.fit(scalar(1.0), [np.zeros(1)], resume=True)

    if broken_at:
        with pytest.raises(RuntimeError):
            run(AtStep(broken_at, crash))
    result = run()
    assert min(entry["loss"] for entry in result.history) == pytest.approx(0.005)
    assert (result.model.w.value**2 / 2, result.step) == (pytest.approx(0.005), 2)


@pytest.mark.parametrize("valid", [None, [np.array([0.4])]])
def test_a_stop_in_mid_epoch_leaves_no_trace_in_the_resumed_run(tmp_path, valid):
    options = {"valid": valid, "patience": 2, "epochs": 9}
    stopped = fit(tmp_path, callbacks=[AtStep(5, train.Progress.stop)], **options)
    assert stopped.history[-1]["step"] == 5
    assert stopped.step == (5 if valid else 2)
    resumed, whole = fit(tmp_path, **options), fit(tmp_path / "whole", **options)
    assert resumed.history == whole.history == lines_of(tmp_path)
    assert (resumed.step, resumed.model.w.value) == (whole.step, whole.model.w.value)


def test_a_resume_with_another_setup_is_refused_unless_it_is_meant(key, tmp_path):
    def resume(batches=None, valid=(X, Y), dropout=0.5, strict=True, **options):
        trainer = learner(directory=tmp_path, **{"epochs": 2, **options})
        model, valid = make_block(key, dropout=dropout), valid and [valid]
        return trainer.fit(model, batches or loader(11), valid, resume=True, strict=strict)

    def doubled(model, batch):
        return train.Output(2 * train.classification(model, batch).loss)

    resume(epochs=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for change, message in [
        ({"batches": data.DataLoader(data.ArrayDataset(X + 1, Y), 11)}, "The training data"),
        ({"valid": (X, Y[::-1])}, "The validation data"),
        ({"valid": None}, "The validation data"),
        ({"dropout": 0.4}, "prob was 0.5, and is now 0.4"),
        ({"optimizer": optax.sgd(0.11)}, "another learning rate"),
        ({"loss": doubled}, "computes something else"),
    ]:
        with pytest.raises(bj.InputError, match=message):
            resume(**change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    assert resume(optimizer=optax.sgd(0.11), strict=False).step == 2


def in_pytorch(inputs, targets):
    torch = pytest.importorskip("torch", reason="Needs PyTorch.")
    rows = torch.utils.data.TensorDataset(*map(torch.tensor, (inputs, targets)))
    return torch.utils.data.DataLoader(rows, 8, shuffle=True)


class Lazy:
    def __init__(self, size, item):
        self.size, self.item = size, item

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.item(index)


LOADERS = {
    "lazy": lambda x, y: data.DataLoader(Lazy(100, lambda at: (x[at], y[at])), 8),
    "arrays": lambda x, y: data.DataLoader(data.ArrayDataset(x, y), 8),
    "batches": lambda x, y: [(x[at : at + 8], jnp.array(y[at : at + 8])) for at in range(0, 96, 8)],
    "items": lambda x, y: data.DataLoader([*zip(x.tolist(), y.tolist(), strict=True)], 8),
    "view": lambda x, y: data.DataLoader(data.PartialDataset(data.ArrayDataset(x, y), 0, 96), 8),
    "pytorch": in_pytorch,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_change_past_the_first_batches_is_refused(tmp_path, kind):
    inputs, targets = np.ones((100, 1)), np.arange(100.0)
    negated = np.where(targets < 24, targets, -targets)
    trainer = learner(train.regression, directory=tmp_path)

    def resume(*splits, strict=True):
        loaders = [LOADERS[kind](inputs, each) for each in splits]
        return trainer.fit(nn.Linear(bj.Param([[0.0]])), *loaders, resume=True, strict=strict)

    first = resume(targets, targets)
    assert_trees_equal(resume(targets.copy(), targets).model, first.model)
    for splits, name in [((negated, targets), "training"), ((targets, negated), "validation")]:
        with pytest.raises(bj.InputError, match=f"The {name} data is not what the run began"):
            resume(*splits)
    assert resume(negated, targets, strict=False).step == first.step


def test_a_lazy_dataset_is_sampled_all_over_and_may_be_random(tmp_path):
    def checksum(changed):
        lazy = Lazy(10**9, lambda at: {"x": -at if at in changed else at})
        return checksums.checksum_of_items(data.DataLoader(lazy, 8))

    assert checksum(()) == checksum(()) != checksum(range(9 * 10**8, 91 * 10**7))
    rng, trainer = np.random.default_rng(0), learner(train.regression, directory=tmp_path)
    noisy = data.DataLoader(Lazy(100, lambda at: (rng.normal(size=1), 1.0)), 8)
    first, again = (trainer.fit(nn.Linear(bj.Param([[0.0]])), noisy, resume=True) for _ in "ab")
    assert_trees_equal(again.model, first.model)


def test_all_data_in_memory_is_hashed_and_none_on_disk(tmp_path, monkeypatch):
    def datasets(last):
        values = np.append(np.arange(2999) / 7, last)
        (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{x},{x}\n" for x in values))
        return [
            data.ComposedDataset([values[:5], data.WindowsDataset(values, 2)]),
            data.MapperDataset([{"text": str(x)} for x in values], len),
            data.ArrayDataset(values.astype(str).astype(object)),
            data.SelectionDataset(values[:9], [0, int(last)]),
            data.load_table(tmp_path / "rows.csv", "y").train,
        ]

    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 100)
    first, again, other = (map(checksums.checksum_in_memory, datasets(x)) for x in (1, 1, 2))
    assert all(a == b != c for a, b, c in zip(first, again, other, strict=True))
    np.save(tmp_path / "x.npy", X)
    on_disk = data.ArrayDataset(np.load(tmp_path / "x.npy", mmap_mode="r")[1:])
    assert checksums.checksum_in_memory(data.DataLoader(on_disk, 2)) is None


def test_a_released_checkpoint_resumes_and_is_still_checked(tmp_path):
    def resume(directory=tmp_path, loss=squared_error, lr=0.1, shift=0):
        trainer = learner(loss, optax.adam(lr), directory=directory, epochs=2)
        return trainer.fit(scalar(), [np.arange(2.0) + shift] * 3, resume=True)

    def doubled(model, batch):
        return train.Output(2 * squared_error(model, batch).loss)

    shutil.copytree(Path(__file__).with_name("released") / "0.2.0", tmp_path, dirs_exist_ok=True)
    for change, message in [
        ({"shift": 1}, "The training data"),
        ({"lr": 0.11}, "another learning rate"),
        ({"loss": doubled}, "computes something else"),
    ]:
        with pytest.raises(bj.InputError, match=message):
            resume(**change)
    assert saved_steps(tmp_path) == [3]
    assert_trees_close(resume().model, resume(tmp_path / "unbroken").model, 1e-6)


def test_only_a_longer_run_may_stretch_its_schedule(tmp_path):
    def run(epochs, steps):
        return fit(
            tmp_path, optimizer=optax.sgd(optax.linear_schedule(0.1, 0, steps)), epochs=epochs
        )

    run(2, 6)
    with pytest.raises(bj.InputError, match="schedule"):
        run(2, 12)
    assert run(4, 12).step == 12


def test_the_fingerprint_takes_no_batch_from_a_stream(tmp_path):
    assert (
        fit(tmp_path, iter(ONES * 2), iter(ONES), epochs=1).history
        == fit(tmp_path / "list", ONES * 2, ONES, epochs=1).history
    )


def test_a_run_that_lost_its_directory_stops_and_spares_the_next(tmp_path):
    def replace(progress):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        with ThreadPoolExecutor() as threads:
            threads.submit(fit, tmp_path / "run", epochs=1).result()

    with pytest.raises(OSError, match="deleted, moved or replaced"):
        fit(tmp_path / "run", callbacks=[AtStep(2, replace)])
    assert (saved_steps(tmp_path / "run"), len(lines_of(tmp_path / "run"))) == ([3], 1)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_checkpoint_does_not_grow_with_the_history(tmp_path, capsys, is_lost):
    def run(directory, epochs):
        options = {"metrics": [metrics.ConfusionMatrix(40)], "log_every": 1, "restore_best": True}
        trainer = learner(directory=directory, epochs=epochs, **options)
        result = trainer.fit(nn.Linear(bj.Param(np.eye(4, 40))), [(X, Y)] * 50, resume=True)
        return result, max(directory.glob("checkpoints/*")).stat().st_size

    _, early = run(tmp_path, 3)
    if is_lost:
        (tmp_path / "metrics.jsonl").write_text("edited")
    (result, late), (whole, _) = run(tmp_path, 12), run(tmp_path / "whole", 12)
    assert late < 1.05 * early
    assert_trees_equal(result.model, whole.model)
    assert (result.history != whole.history) == is_lost == ("changed" in capsys.readouterr().err)
    assert (tmp_path / "metrics.unusable").exists() == is_lost


def test_a_second_signal_stops_at_once(tmp_path):
    def signal_twice(progress):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(train.Interrupted, match="without saving"):
        fit(tmp_path, callbacks=[AtStep(4, signal_twice)])
    assert saved_steps(tmp_path) == [3]


def test_only_the_writer_copies_the_state_to_its_host():
    mesh = DeviceMesh()
    mesh.is_first = False
    state = train.Step(squared_error, optax.adam(0.1)).init(scalar())
    arrays = Checkpoint.take(state, Position({}), mesh, None).arrays
    assert set(arrays.values()) == {None}
