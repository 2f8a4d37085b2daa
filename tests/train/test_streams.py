import itertools
import shutil

import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, train
from tests.helpers import assert_trees_equal
from tests.train.helpers import ONES, AtStep, crash, learner, lines_of, scalar, squared_error


class Endless:
    def __iter__(self):
        return (np.sin(at) for at in itertools.count())


class WithState:
    """An iterator with Grain's protocol."""

    def __init__(self, shift=0):
        self.at, self.reads, self.shift = 0, 0, shift

    def __iter__(self):
        return self

    def __next__(self):
        self.at, self.reads = self.at + 1, self.reads + 1
        return np.sin(np.arange(3 - (self.at % 4 == 0)) + self.at + self.shift)

    def get_state(self):
        return {"at": np.int64(self.at), "tag": b"\xff"}

    def set_state(self, state):
        assert state["tag"] == b"\xff"
        self.at = state["at"]


def places(result):
    return [(entry["step"], entry["epoch"], entry["split"]) for entry in result.history]


def test_max_steps_counts_across_epochs():
    result = learner(squared_error, max_steps=7, epochs=2).fit(scalar(), ONES, ONES[:1])
    assert result.model.w.value == pytest.approx(1 - 0.9**7)
    assert places(result)[-3:] == [(6, 2, "valid"), (7, 3, "train"), (7, 3, "valid")]
    assert result.step == result.state.step == 7
    assert places(learner(squared_error, max_steps=3).fit(scalar(), ONES)) == [(3, 1, "train")]


def test_a_finished_run_resumes_to_itself_and_lengthens_to_an_unbroken_one(tmp_path):
    def fit(max_steps, directory=tmp_path):
        rate = optax.exponential_decay(0.5, 1, 0.9)
        trainer = learner(
            squared_error, optax.sgd(rate), schedule=rate, max_steps=max_steps, directory=directory
        )
        return trainer.fit(scalar(), ONES, ONES[:1], resume=directory is not None)

    assert fit(4).history == fit(4).history == lines_of(tmp_path)
    assert fit(8).history == fit(8, None).history == lines_of(tmp_path)
    with pytest.raises(bj.InputError, match=r"max_steps is 5, but .* has reached step 8"):
        fit(5)


def test_an_iterator_that_ends_early_keeps_its_model_and_says_so(capsys):
    assert learner(squared_error, max_steps=9).fit(scalar(), iter(ONES)).step == 3
    assert "ended after step 3, short of max_steps=9" in capsys.readouterr().err


def assert_resumes(directory, make_loader, loss=squared_error, **options):
    breaker = AtStep(0, crash)
    trainer = learner(
        loss,
        optax.adam(0.1),
        directory=directory,
        callbacks=[breaker],
        max_steps=17,
        checkpoint_every=1,
        log_every=4,
        **options,
    )
    whole = trainer.fit(scalar(), make_loader())
    shutil.rmtree(directory)
    for breaker.step in (2, 4, 12, 17):
        with pytest.raises(RuntimeError, match="crash"):
            trainer.fit(scalar(), make_loader(), resume=True)
    breaker.step = 0
    resumed = trainer.fit(scalar(), loader := make_loader(), resume=True)
    assert_trees_equal(resumed.state, whole.state)
    assert resumed.history == whole.history == lines_of(directory)
    return loader


@pytest.mark.parametrize(
    "stream", [Endless, pytest.param(lambda: iter(Endless()), marks=pytest.mark.slow)]
)
def test_an_endless_stream_resumes_bit_for_bit(tmp_path, stream):
    assert_resumes(tmp_path / "run", lambda: data.DataLoader(stream(), 3, shuffle_buffer=5))


def test_an_iterator_with_a_state_is_not_read_again(tmp_path):
    assert assert_resumes(tmp_path / "run", WithState, pad_batches=True).reads < 12
    trainer = learner(squared_error, optax.adam(0.1), directory=tmp_path / "run", max_steps=20)
    with pytest.raises(bj.InputError, match="training data is not what the run began with"):
        trainer.fit(scalar(), WithState(shift=1), resume=True)


def test_a_stream_that_does_not_repeat_goes_on_only_on_request(tmp_path, capsys):
    class Live:
        def __iter__(self):
            return (rng.normal(size=2) for _ in itertools.count())

    def fit(max_steps, **options):
        trainer = learner(squared_error, directory=tmp_path, max_steps=max_steps)
        return trainer.fit(scalar(), Live(), resume=True, **options)

    rng = np.random.default_rng(0)
    fit(4)
    with pytest.raises(bj.InputError, match=r"does not repeat the first 4 .*strict=False"):
        fit(6)
    assert fit(6, strict=False).state.step == 6
    assert "goes on with other batches" in capsys.readouterr().err


def of_column(model, batch):
    return train.Output((model.w.value - batch["x"]) ** 2)


ROWS = [{"x": float(np.sin(at)), "text": f"row {at}"} for at in range(23)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["map", "iter", "items"])
def test_grain_resumes_bit_for_bit(tmp_path, kind):
    grain = pytest.importorskip("grain", reason="Needs Grain.")
    rows = grain.MapDataset.source(ROWS).shuffle(1).repeat()
    loaders = {
        "map": lambda: rows.batch(3),
        "iter": lambda: rows.to_iter_dataset().filter(lambda row: row["x"] < 0.9).batch(3),
        "items": lambda: data.DataLoader(rows, 3, shuffle_buffer=4),
    }
    assert_resumes(tmp_path / "run", loaders[kind], of_column)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batches", "items"])
def test_a_hugging_face_stream_resumes_bit_for_bit(tmp_path, kind):
    datasets = pytest.importorskip("datasets", reason="Needs Hugging Face's datasets.")

    def make():
        rows = datasets.Dataset.from_list(ROWS).to_iterable_dataset(2)
        rows = rows.shuffle(seed=0, buffer_size=4)
        return rows.batch(3) if kind == "batches" else data.DataLoader(rows, 3, shuffle=True)

    assert_resumes(tmp_path / "run", make, of_column)


@pytest.mark.slow
def test_a_pytorch_stream_resumes_bit_for_bit(tmp_path):
    torch = pytest.importorskip("torch", reason="Needs PyTorch.")

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    assert_resumes(tmp_path / "theirs", lambda: torch.utils.data.DataLoader(Rows(), 3), of_column)
    assert_resumes(tmp_path / "ours", lambda: data.DataLoader(Rows(), 3), of_column)


@pytest.mark.slow
def test_a_pytorch_stream_with_a_length_is_shuffled_whole_only_if_it_has_indices():
    torch = pytest.importorskip("torch", reason="Needs PyTorch.")

    class Sized(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

        def __len__(self):
            return 9

    class Indexed(Sized):
        def __getitem__(self, index):
            return index

    def shuffled(dataset):
        return next(iter(data.DataLoader(dataset, 9, shuffle=True))).tolist()

    assert shuffled(Indexed()) == shuffled(np.arange(9))
    assert shuffled(Sized()) == shuffled(iter(range(9)))
