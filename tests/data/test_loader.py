import threading

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from burnjax import InputError, data
from tests.helpers import assert_trees_equal, needs_torch


def two_epochs(seed=0):
    loader = data.DataLoader(np.arange(7), 3, shuffle=True, seed=seed)
    return [[batch.tolist() for batch in loader] for _ in range(2)]


def test_shuffling_covers_each_item_differs_by_epoch_and_repeats():
    first, second = two_epochs()
    assert [len(batch) for batch in first] == [3, 3, 1]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(7))
    assert first != second
    assert two_epochs() == [first, second] != two_epochs(seed=1)


def test_an_epoch_can_be_entered_halfway():
    loader = data.DataLoader(np.arange(7), 3, shuffle=True)
    assert [batch.tolist() for batch in loader.epoch(1, skip=1)] == two_epochs()[1][1:]


def test_items_are_stacked_field_by_field():
    items = [{"tokens": [index, index + 1], "label": index} for index in range(3)]
    (batch,) = data.DataLoader(items, 3)
    assert batch["tokens"].tolist() == [[0, 1], [1, 2], [2, 3]]
    assert batch["label"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.ArrayDataset(np.ones(3), np.ones(4)), "same number of rows"),
        (lambda: data.DataLoader((np.ones(3), np.ones(3)), 2), "ArrayDataset"),
        (lambda: data.DataLoader(np.ones(3), 0), "batch_size=0"),
        (lambda: data.DataLoader(np.ones(3), 1, workers=-1), "workers=-1"),
        (lambda: data.DataLoader(np.ones(3), 1, lengths=[1, 2]), "each of the 3 items"),
        (lambda: data.DataLoader(7, 1), "a length and indexing"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@settings(max_examples=100)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.floats(0, 0.99))
def test_a_split_is_stratified_and_loses_no_class(labels, fraction):
    labels = np.array(labels)
    kept, held = data.stratified_split(labels, fraction)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    for label in set(labels):
        assert abs((labels[held] == label).sum() - fraction * (labels == label).sum()) <= 1


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("count", [7, 300, 70_000])
def test_the_shuffled_order_is_numpys_for_the_seed_and_epoch(count):
    order = data.DataLoader(range(count), 64, shuffle=True, seed=3).order(2)
    assert np.array_equal(np.concatenate(order), np.random.default_rng([3, 2]).permutation(count))


def test_an_unshuffled_order_takes_no_memory():
    order = data.DataLoader(range(10**12 + 1), 2).order(0)
    assert (len(order), listed(order[-2:])) == (
        10**12 // 2 + 1,
        [[10**12 - 2, 10**12 - 1], [10**12]],
    )


def test_drop_last_leaves_only_full_batches():
    loader = data.DataLoader(np.arange(7), 3, drop_last=True)
    assert (len(loader), listed(loader)) == (2, [[0, 1, 2], [3, 4, 5]])


def test_length_buckets_pad_little_and_stay_shuffled():
    lengths = np.random.default_rng(0).integers(1, 1000, 2003)
    loader = data.DataLoader(np.arange(2003), 8, shuffle=True, lengths=lengths)
    first, second = listed(loader), listed(loader)
    assert [len(batch) for batch in first] == [8] * 250 + [3]
    assert sorted(np.concatenate(first)) == list(range(2003))
    longest = np.array([lengths[batch].max() for batch in first])
    assert 8 * longest.sum() < 1.05 * lengths.sum()
    assert 0.4 < (np.diff(longest) > 0).mean() < 0.6
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 10


def test_augmentation_depends_on_seed_epoch_and_index_alone():
    def draws(batch_size, epoch=0, **options):
        loader = data.DataLoader(
            np.arange(20), batch_size, augment=lambda item, rng: item + rng.random(), **options
        )
        return np.sort(np.concatenate(list(loader.epoch(epoch)))) % 1

    assert np.array_equal(draws(3), draws(7, shuffle=True, workers=2))
    assert len({*draws(3), *draws(3, epoch=1), *draws(3, seed=1)}) == 60


def test_shares_of_each_batch_make_up_the_batch():
    loader = data.DataLoader(np.arange(8), 4, shuffle=True, augment=lambda x, rng: rng.random())
    left, right = (
        listed(loader.read((indices[share] for indices in loader.order(1)), 1))
        for share in (slice(2), slice(2, 4))
    )
    assert [a + b for a, b in zip(left, right, strict=True)] == listed(loader.epoch(1))


def test_workers_keep_the_order_when_a_later_batch_finishes_first():
    later_done = threading.Event()

    def read(item):
        if item == 3:
            later_done.set()
        assert item > 0 or later_done.wait(10)
        return item

    loader = data.DataLoader(data.MapperDataset(range(6), read), 2, workers=2)
    assert listed(loader) == [[0, 1], [2, 3], [4, 5]]


def test_workers_read_little_ahead_and_end_with_the_iterator():
    before, asked = set(threading.enumerate()), []
    loader = data.DataLoader(np.arange(1000), 1, workers=2)
    batches = loader.read((asked.append(each) or each for each in loader.order(0)), 0)
    next(batches)
    assert set(threading.enumerate()) > before
    batches.close()
    assert len(asked) == 5
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: InputError("Bad cell."), "Item 5 of the dataset: Bad cell."),
        (AssertionError, "Item 5 of the dataset"),
        (lambda: OSError(2, "Gone", "a"), "[Errno 2] Item 5 of the dataset: Gone: 'a'"),
        (lambda: KeyError("name"), "'name' Item 5 of the dataset raised this."),
    ],
)
def test_an_items_error_keeps_its_type_and_gains_the_index(make, message, workers):
    def read(item):
        if item == 5:
            raise make()
        return item

    batches = iter(data.DataLoader(data.MapperDataset(range(9), read), 4, workers=workers))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(type(make())) as caught:
        next(batches)
    assert " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])]) == message


class Whole:
    """Its batches are negated, to show which way they were read. Item 5 is broken."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return -self.batch(np.array(index))

    def batch(self, indices):
        if (indices == 5).any():
            raise InputError("Broken.")
        return -indices


def test_whole_batches_are_asked_for_where_no_step_needs_items():
    assert next(iter(data.DataLoader(Whole(), 3))).tolist() == [0, -1, -2]
    assert listed(data.DataLoader(data.PartialDataset(Whole(), 1, 3), 3)) == [[-1, -2]]
    assert next(iter(data.DataLoader(Whole(), 3, batcher=list))) == [0, 1, 2]
    with pytest.raises(InputError, match="Item 5 of the dataset: Broken"):
        list(data.DataLoader(Whole(), 3))


def test_uneven_items_name_the_fix():
    with pytest.raises(ValueError, match=r"Items 0 and 2 .* \(1,\) and \(2,\).*PaddingBatcher"):
        list(data.DataLoader([[1], [2], [3, 4]], 3))


@needs_torch
def test_a_pytorch_dataset_gives_numpy_batches():
    import torch

    rows = torch.utils.data.TensorDataset(torch.arange(6.0).reshape(3, 2), torch.arange(3))
    (batch,) = data.DataLoader(rows, 3, workers=1)
    assert_trees_equal(batch, (np.arange(6, dtype=np.float32).reshape(3, 2), np.arange(3)))


def test_a_grain_dataset_is_read_by_item_despite_its_batch_method():
    grain = pytest.importorskip("grain", reason="Needs Grain.")
    rows = grain.MapDataset.range(3).map(lambda x: {"x": np.full(2, x), "y": x})
    (batch,) = data.DataLoader(rows, 3)
    assert_trees_equal(batch, {"x": np.array([[0, 0], [1, 1], [2, 2]]), "y": np.arange(3)})
    with pytest.raises(IndexError):  # Grain itself wraps around.
        data.MapperDataset(rows, dict)[3]
