import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnjax import data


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
