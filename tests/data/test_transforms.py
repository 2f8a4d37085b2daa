import numpy as np
import pytest

from burnjax import data

LETTERS = list("abcde")
VIEWS = {
    "ABCDE": data.MapperDataset(LETTERS, str.upper),
    "eaa": data.SelectionDataset(LETTERS, [4, 0, 0]),
    "bcd": data.PartialDataset(LETTERS, 1, 4),
    "de": data.PartialDataset(LETTERS, 3),
    "abcdez": data.ComposedDataset([[], LETTERS, [], ["z"]]),
    "": data.WindowsDataset(LETTERS, 6),
}


@pytest.mark.parametrize("expected", VIEWS)
def test_a_view_indexes_as_a_list_does(expected):
    view, count = VIEWS[expected], len(expected)
    assert (len(view), "".join(view)) == (count, expected)
    assert "".join(view[index] for index in range(-count, 0)) == expected
    for index in (count, -count - 1):
        with pytest.raises(IndexError, match=f"index {index}, but has {count} items"):
            view[index]


def test_views_read_only_what_is_asked_for():
    read = []
    source = data.MapperDataset(range(100), read.append)
    view = data.ShuffledDataset(data.SamplerDataset(data.ComposedDataset([source]), 50))
    data.PartialDataset(view, 3)[0]
    assert len(read) == 1


def test_shuffling_and_sampling_follow_the_seed():
    for make in (data.ShuffledDataset, lambda rows, seed: data.SamplerDataset(rows, 20, seed=seed)):
        first, again, other = (list(make(range(20), seed)) for seed in (1, 1, 2))
        assert first == again != other
    assert sorted(data.ShuffledDataset(range(300))) == list(range(300))
    assert len(set(data.SamplerDataset(range(20), 20))) < 20


def test_sampling_without_replacement_uses_up_each_round():
    drawn = list(data.SamplerDataset(range(5), 13, replacement=False))
    assert [len(set(drawn[at : at + 5])) for at in (0, 5, 10)] == [5, 5, 3]


def test_a_split_loses_nothing():
    assert ["".join(part) for part in data.PartialDataset.split(LETTERS, 3)] == ["a", "bc", "de"]


@pytest.mark.parametrize(
    "convert", [list, lambda rows: data.ArrayDataset(*zip(*rows, strict=True))]
)
def test_windows_stack_each_field(convert):
    windows = data.WindowsDataset(convert([(step, -step) for step in range(8)]), 3, stride=2)
    assert np.array(list(windows))[:, 1].tolist() == [[0, -1, -2], [-2, -3, -4], [-4, -5, -6]]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: data.SelectionDataset(LETTERS, [0, 5]), IndexError, "index 5"),
        (lambda: data.SelectionDataset(LETTERS, range(-1, 2)), IndexError, "index -1"),
        (lambda: data.SelectionDataset(LETTERS, [True, False]), TypeError, "flatnonzero"),
        (lambda: data.PartialDataset(LETTERS, 2, 6), IndexError, "stop <= 5"),
        (lambda: data.SamplerDataset([], 2), ValueError, "empty"),
        (lambda: data.WindowsDataset(LETTERS, 0), ValueError, "size=0"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
