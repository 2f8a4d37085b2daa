import numpy as np
import pytest

from burnjax import InputError
from burnjax.data.task_inference import array_classes, dataset_classes, is_label_column


@pytest.mark.parametrize(
    ("values", "rows", "expected"),
    [
        ([0.5, 1e6], 2, True),
        ([-100, 0, 100], 6, True),
        ([0, 1, 2], 5, False),
        ([0, 1, 101], 99, False),
        ([0, 1, 1.5], 99, False),
        (range(20), 99, True),
        (range(21), 99, False),
    ],
)
def test_a_column_holds_labels_if_it_has_two_values_or_few_small_ones(values, rows, expected):
    assert is_label_column(np.array(values, float), rows) == expected


@pytest.mark.parametrize(
    ("targets", "task", "expected"),
    [
        ([3.0, 7.0], None, ["3", "7"]),
        ([0.5, 1.0], None, []),
        ([0.5, 1.0], "classification", ["0.5", "1"]),
        ([0, 1], "regression", []),
        ([0, 1, 2] * 3, None, []),
        ([*range(21)] * 4, None, range(21)),
        ([*map(float, range(21))] * 4, None, []),
        ([[0, 1], [1, 0]], None, []),
    ],
)
def test_an_array_holds_labels_if_whole_numbers_repeat(targets, task, expected):
    assert array_classes(np.array(targets), task) == tuple(map(str, expected))


def test_a_datasets_integers_are_class_numbers():
    assert dataset_classes(np.array([0, 2, 2]), None, (), "f") == ("0", "1", "2")
    assert dataset_classes(np.array([0, 1]), None, ["a", "b", "c"], "f") == ("a", "b", "c")
    assert dataset_classes(np.array([0.0, 1.0]), None, (), "f") == ()
    with pytest.raises(InputError, match="f gave targets of int64 from -1 to 1"):
        dataset_classes(np.array([-1, 1]), None, (), "f")


@pytest.mark.parametrize("targets", [np.eye(3), np.ones(3)], ids=["one-hot", "constant"])
def test_classification_needs_one_label_a_row_and_two_classes(targets):
    with pytest.raises(InputError, match="needs one a row, of 2 to 100,000 classes"):
        array_classes(targets, "classification")
