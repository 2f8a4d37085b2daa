"""Which cells are one category, and which are blank."""

import numpy as np
import pytest

from burnjax import InputError, data

X = np.random.default_rng(0).normal(size=60).round(3)
MARKERS = ["NA", "None", "null", "N/A", "nan", "?"]


def one_hot(prepared, cells):
    """Return the category that each cell of the column `k` gets."""
    names = prepared.encoder.categorical[0].categories
    dataset = prepared.encoder.encode_rows({"k": cells, "x": [0.5] * len(cells)}).dataset
    ones = dataset._inputs.ones[:, -1]
    start = dataset._inputs.numbers.shape[1] + sum(x.marks_blanks for x in prepared.encoder.numeric)
    return [names[x - start] if x >= 0 else None for x in ones]


@pytest.mark.parametrize("word", MARKERS)
def test_a_class_may_be_spelled_like_a_missing_value(prepare, save, word):
    prepared = prepare({"x": X, "y": ["EU", word, "APAC", ""] * 15})
    classes = prepared.encoder.target.classes
    assert [classes[i] for i in prepared.splits["train"].targets] == ["EU", word, "APAC"] * 15
    scored = prepared.encoder.read(save(f"x,y\n1,{word}\n2,NULL\n3,\n"), True).dataset
    assert scored.targets.tolist() == [classes.index(word)]


RARE, YES_OR_NO = ["NA", "NA", *"ab" * 29], ["yes", "no", "NA"] * 20
FROM_R = ["NA", *X[1:]]


@pytest.mark.parametrize(
    ("x", "cells"), [(FROM_R, RARE), (FROM_R, YES_OR_NO), (X, ["NA", *"ab" * 29, "a"])]
)
def test_a_rare_marker_is_a_missing_target_in_a_file_from_r_or_in_one_row(prepare, x, cells):
    prepared = prepare({"x": x, "y": cells})
    assert "NA" not in prepared.encoder.target.classes
    assert len(prepared.splits["train"]) == 60 - cells.count("NA")


@pytest.mark.parametrize(
    ("x", "cells"), [(X, RARE), (X, YES_OR_NO), (FROM_R, ["EU", "NA", "APAC"] * 20)]
)
def test_a_target_that_may_be_missing_is_refused_until_the_key_says(prepare, x, cells):
    table = {"x": x, "y": cells}
    with pytest.raises(InputError, match=r"holds 'NA'.*data\.missing = \[\"NA\"\]"):
        prepare(table)
    assert "NA" in prepare(table, missing=[]).encoder.target.classes
    assert len(prepare(table, missing=["NA"]).splits["train"]) == 60 - cells.count("NA")


@pytest.mark.parametrize("values", [("0", "1"), ("TRUE", "FALSE"), ("1.5", "2.5", "7")])
def test_among_numbers_a_marker_is_a_missing_target(prepare, values):
    cells = ([*values, "NA"] * 20)[:60]
    assert len(prepare({"x": X, "y": cells}).splits["train"]) == 60 - cells.count("NA")


def test_a_label_may_be_spelled_like_a_missing_value(prepare):
    prepared = prepare({"x": X[:3], "y": ["EU;NA", "NA", ""]}, label_separator=";")
    assert prepared.splits["train"].targets.tolist() == [[1, 1], [0, 1], [0, 0]]
    with pytest.raises(InputError, match=r"data\.missing"):
        prepare({"x": X[:3], "y": ["EU;US", "NA", ""]}, label_separator=";")


@pytest.mark.parametrize("word", MARKERS)
def test_a_category_is_not_merged_with_the_blank(prepare, word):
    prepared = prepare({"x": [word, *X[1:]], "k": ["EU", word, ""] * 20, "y": X})
    assert one_hot(prepared, [word, None, "EU", "NULL"]) == [word, "", "EU", ""]
    assert one_hot(prepare({"x": X, "k": ["EU", word] * 30, "y": X}), [word, None]) == [word, None]


def test_a_file_that_writes_all_its_blanks_as_na_has_no_such_category(prepare):
    prepared = prepare({"x": ["NA", *X[1:]], "k": ["m", "f", "NA"] * 20, "y": X})
    assert one_hot(prepared, ["NA", None, "f"]) == ["", "", "f"]


@pytest.mark.parametrize(
    "codes",
    [("3.1", "3.10"), ("3.1", "3.10", "3.2"), ("038.1", "38.1"), ("250", "250.0", "250.00")],
)
def test_codes_of_one_value_are_kept_apart(prepare, save, codes):
    cells = [*codes] * (60 // len(codes))
    prepared = prepare({"x": X, "k": cells, "y": cells})
    assert prepared.encoder.target.classes == codes
    assert [codes[i] for i in prepared.splits["train"].targets] == cells
    assert one_hot(prepared, [*codes, codes[1] + "00"]) == [*codes, None]
    scored = prepared.encoder.read(save(f"x,k,y\n1,{codes[0]},{codes[1]}\n"), True).dataset
    assert scored.targets.tolist() == [1]
    with pytest.raises(InputError, match="Store the column as text"):
        one_hot(prepared, [float(codes[0])])


def test_many_codes_with_leading_zeros_are_classes(prepare):
    cells = ["038.1", *(f"{i}.1" for i in range(10, 39))] * 2
    assert len(prepare({"x": X, "y": cells}).encoder.target.classes) == 30


def test_a_new_file_may_respell_numbers_but_not_merge_them(prepare):
    prepared = prepare({"x": X, "k": ["3.10", "07"] * 30, "y": X}, categorical=["k"])
    assert one_hot(prepared, [3.1, 7.0]) == one_hot(prepared, ["3.1", "7"]) == ["3.10", "07"]
    assert one_hot(prepared, ["3.1", "3.10"]) == [None, "3.10"]


def test_measurements_in_mixed_spellings_stay_numbers(save):
    cells = ["2.5", "2.50", *X[2:]]
    table = data.load_table(save("x,y\n" + "".join(f"{x},{x}\n" for x in cells)), "y")
    assert table.classes == ()
    assert "Numeric: 'x'." in table.notes
