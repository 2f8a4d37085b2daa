import numpy as np
import pytest
from numpy.testing import assert_array_equal

from burnjax import data
from burnjax.data.duplicates import array_groups, grouped_split


def one_hot(rng, rows, *levels):
    return np.hstack([np.eye(count)[rng.integers(count, size=rows)] for count in levels])


def with_lookups(rng, rows):
    """Two categories, and columns that follow from the first."""
    first, second = rng.integers(8, size=(2, rows))
    return np.column_stack([first, second, rng.normal(size=(8, 5))[first]])


DISTINCT = {
    "ten numbers": lambda rng: rng.normal(size=(150, 10)),
    "one number": lambda rng: rng.normal(size=(150, 1)),
    "blanks": lambda rng: np.where(rng.random((150, 10)) < 0.2, np.nan, rng.random((150, 10))),
    "answers": lambda rng: rng.integers(5, size=(150, 10)),
    "flags": lambda rng: rng.integers(2, size=(150, 14)),
    "small images": lambda rng: rng.integers(256, size=(150, 8, 8), dtype=np.uint8),
    "images": lambda rng: rng.integers(256, size=(150, 20, 20), dtype=np.uint8),
}
BY_CHANCE = {
    "categories": lambda rng, rows: rng.integers(4, size=(rows, 3)),
    "more categories": lambda rng, rows: rng.integers(6, size=(rows, 5)),
    "rare flags": lambda rng, rows: rng.random((rows, 12)) < 0.1,
    "one-hot": lambda rng, rows: one_hot(rng, rows, 10, 10),
    "more one-hot": lambda rng, rows: one_hot(rng, rows, 3, 4, 5),
    "lookups": with_lookups,
    "rounded": lambda rng, rows: rng.normal(size=(rows, 2)).round(1),
    "ages": lambda rng, rows: rng.integers((18, 0), (90, 2), size=(rows, 2)),
}


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("seed", range(3))
def test_duplicates_are_found(name, seed):
    rng = np.random.default_rng(seed)
    source = rng.permutation(450) % 150
    groups = array_groups([DISTINCT[name](rng)[source]])
    assert len(set(zip(source, groups, strict=True))) == 150


def test_so_is_a_single_one_and_an_oversampled_row():
    x = np.random.default_rng(0).normal(size=(200, 5))
    for repeats in (1, 100):
        groups = array_groups([np.vstack([x, *[x[7]] * repeats])])
        assert np.flatnonzero(groups == groups[7]).tolist() == [7, *range(200, 200 + repeats)]


@pytest.mark.parametrize("name", BY_CHANCE)
@pytest.mark.parametrize("rows", [100, 300, 3000])
def test_rows_that_are_alike_by_chance_are_not(name, rows):
    for seed in range(3):
        assert array_groups([BY_CHANCE[name](np.random.default_rng(seed), rows)]) is None


def test_a_group_too_large_to_hold_out_is_trained_on():
    groups, labels = np.minimum(np.arange(200), 100), np.arange(200) % 2
    for seed in range(10):
        kept, held = grouped_split(labels, groups, 0.1, seed)
        assert (len(kept), len(held), labels[held].sum()) == (180, 20, 10)
        assert held.max() < 100


def test_classes_of_one_repeated_row_each_are_still_validated():
    labels = np.arange(40) % 2
    assert_array_equal(
        grouped_split(labels, labels, 0.1, 0)[1], data.stratified_split(labels, 0.1)[1]
    )
