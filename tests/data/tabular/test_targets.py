"""Several targets, and inputs that give a target away."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from burnjax import InputError

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 200)).round(4)
CLASSES = np.where(RNG.random(200) < 0.15, "fraud", "legit")
LABELS = [[1, 1], [0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ({"x": range(4), "y": ["b; a", "b", "", "a;"]}, {"label_separator": ";"}),
        (
            {"x": range(4), "a": [1, 0, 0, 1], "b": ["Yes", "yes", "no", "no"]},
            {"target": ["a", "b"]},
        ),
        ('{"x":0,"y":["b","a"]}\n{"x":1,"y":["b"]}\n{"x":2,"y":[]}\n{"x":3,"y":["a"]}', {}),
    ],
)
def test_several_labels_a_row(prepare, content, options):
    prepared = prepare(content, **options)
    assert prepared.encoder.target.classes == ("a", "b")
    assert prepared.splits["train"].targets.tolist() == LABELS


def test_labels_that_were_taken_for_classes_are_noted(prepare):
    notes = prepare({"x": X, "y": ["a", "b", "a|b", "b"] * 50}).notes
    assert "'a|b' is one class. For several labels, set data.label_separator." in notes


def test_several_numbers_are_each_standardized(prepare):
    targets = (
        prepare({"x": X, "a": NOISE, "b": 1e6 + 9 * X}, target=["a", "b"]).splits["train"].targets
    )
    assert_allclose(targets.T, [(x - x.mean()) / x.std() for x in (NOISE, X)], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["x", "y"]}, "row 2, column 'y' holds 'legit'"),
        ({"target": ["y", "x"], "task": "multilabel"}, "holds 'legit', but expected 0 or 1"),
        ({"target": ["x", "x"]}, "names 'x' twice"),
        ({"task": "multilabel"}, r"data\.label_separator"),
    ],
)
def test_targets_that_do_not_fit(prepare, options, message):
    with pytest.raises(InputError, match=message):
        prepare({"z": NOISE, "x": X, "y": CLASSES}, **options)


@pytest.mark.parametrize(
    ("leak", "target"),
    [
        (CLASSES == "fraud", CLASSES),
        ([f"{name}{i % 9}" for i, name in enumerate(CLASSES)], CLASSES),
        (np.where(CLASSES == "fraud", abs(NOISE), 0), CLASSES),
        (np.where(CLASSES == "fraud", NOISE.astype(str), ""), CLASSES),
        (np.exp(NOISE).round(2), NOISE),
        (-1.19 * NOISE, NOISE),
    ],
)
def test_a_column_that_restates_the_target_is_named(prepare, leak, target):
    notes = prepare({"x": X, "leak": leak, "y": target}).notes
    assert "the target follows from 'leak' alone" in "".join(notes)


@pytest.mark.parametrize("target", [X + NOISE / 3, X + NOISE / 3 > 0, np.arange(200) < 2])
def test_a_column_that_is_only_useful_is_not(prepare, target):
    table = {"x": X, "k": [f"k{i // 2}" for i in RNG.permutation(200)], "y": target}
    assert "leakage" not in "".join(prepare(table).notes)
