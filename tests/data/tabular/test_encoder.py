import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from burnjax import InputError
from burnjax.data import DataLoader
from burnjax.data.tabular import features
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.options import FileOptions

TABLE = "x,k,y\n1,red,b\n,blue,a\n3,red,b\n"


def everything(dataset):
    return dataset.batch(range(len(dataset)))


def squashed(scaled):
    return np.float32(scaled / np.sqrt(1 + np.square(scaled) / 25))


def unscaled(encoder):
    """With a std of 1 and no bounds, as the first release stored it, the inputs are the numbers."""
    plain = [features.Numeric(x.name, 0.0, 1.0, x.marks_blanks) for x in encoder.numeric]
    return encoder.replace(numeric=plain)


def test_inputs_are_numbers_then_blank_marks_then_categories(prepare):
    prepared = prepare(TABLE)
    inputs, labels = everything(prepared.splits["train"])
    one = squashed(1)
    expected = np.float32([[-one, 0, 0, 1], [0, 1, 1, 0], [one, 0, 0, 1]])
    assert_array_equal(inputs, expected, strict=True)
    assert_array_equal(labels, np.int32([1, 0, 1]), strict=True)
    assert "Filled blanks with the training mean: 1 in 'x'." in prepared.notes
    assert_array_equal(next(iter(DataLoader(prepared.splits["train"], 3)))[0], inputs)


def test_a_sorted_table_is_split_by_class_and_by_seed(prepare):
    table = {"x": ["", *np.sqrt(range(99))], "y": "a" * 80 + "b" * 20}
    splits, again, other = (
        prepare(table, valid_fraction=0.1, test_fraction=0.2, seed=seed).splits
        for seed in (1, 1, 2)
    )
    sizes = {name: np.bincount(everything(rows)[1]).tolist() for name, rows in splits.items()}
    assert sizes == {"train": [56, 14], "valid": [8, 2], "test": [16, 4]}
    assert sorted(np.concatenate([rows.lines for rows in splits.values()])) == list(range(2, 102))
    assert all(np.isfinite(everything(rows)[0]).all() for rows in splits.values())
    assert_array_equal(splits["valid"].lines, again["valid"].lines)
    assert set(splits["valid"].lines) != set(other["valid"].lines)


def test_regression_is_split_by_quantile_and_fitted_on_the_training_rows(prepare):
    x, y = 1e12 + np.sqrt(range(100)), np.arange(100) ** 2 / 2
    prepared = prepare({"x": x, "k": range(100), "y": y}, categorical=["k"], valid_fraction=0.1)
    train, valid = (prepared.splits[name].lines - 2 for name in ("train", "valid"))
    encoder = prepared.encoder
    assert (valid // 10).tolist() == list(range(10))
    assert (encoder.numeric[0].mean, encoder.numeric[0].std) == (x[train].mean(), x[train].std())
    assert (encoder.target.mean, encoder.target.std) == (y[train].mean(), y[train].std())
    assert encoder.categorical[0].categories == tuple(map(str, train))
    clipped = x[valid].clip(x[train].min(), x[train].max())
    inputs, scaled = everything(prepared.splits["valid"])
    assert_allclose(inputs[:, 0], squashed((clipped - x[train].mean()) / x[train].std()), rtol=1e-6)
    assert not inputs[:, 1:91].any()
    assert_allclose(scaled * y[train].std() + y[train].mean(), y[valid], atol=1e-3)


def test_each_quantile_bin_fills_in_turn(prepare):
    inputs, _ = everything(prepare({"x": np.arange(13) ** 2, "y": "ab" * 6 + "a"}).splits["train"])
    bins = inputs[:, 1:] + 0.5
    assert_allclose(bins[::2], np.tri(7, 6, -1), atol=1e-5)
    assert ((bins[1::2].diagonal() > 0.2) & (bins[1::2].diagonal() < 0.6)).all()


def test_an_outlier_does_not_flatten_the_other_rows(prepare):
    inputs, _ = everything(prepare({"x": [*range(99), 1e12], "y": "ab" * 50}).splits["train"])
    assert inputs[:99, 0].std() > 0.7
    assert inputs[98, 0] < inputs[99, 0] <= 5


def test_a_value_outside_the_training_range_is_clipped_and_noted(prepare, save):
    table = {"size": [50, 90, 70, 60], "floors": [5] * 4, "y": "abab"}
    encoder = prepare(table, numeric=["floors"]).encoder
    rows, notes, _ = encoder.read(save("size,floors\n90,5\n9000,5\n90,900\n"), False)
    assert_array_equal(everything(rows)[0], [rows[0][0]] * 3)
    assert notes == [
        "Outside the training range, and so clipped to it: 'size' in row 3, 'floors' in row 4."
    ]


def test_equal_numbers_are_not_divided_by_their_rounding_error(prepare):
    assert prepare({"x": [0.1, 0.1, 0.1, ""], "y": "abab"}).encoder.numeric[0].std == 1


def test_rare_categories_are_pooled_and_the_width_is_limited(prepare, monkeypatch):
    table = {"k": [f"k{i}" for i in [*range(1100), *range(100, 1100)]], "y": "ab" * 1050}
    prepared = prepare(table, categorical=["k"])
    assert prepared.encoder.width == features.MAX_CATEGORIES
    assert prepared.splits["train"].batch([99, 100])[0].sum(1).tolist() == [0, 1]
    assert "100 rows got no category, being not among the 1,000 commonest" in prepared.notes[-1]
    monkeypatch.setattr("burnjax.data.tabular.prepare.MAX_FEATURES", 999)
    with pytest.raises(InputError, match="1,000 features, but the limit is 999"):
        prepare(table, categorical=["k"])


@pytest.mark.parametrize("options", [{}, {"target": "x"}, {"wants_text": True, "text": "k"}])
def test_json_round_trip(prepare, options):
    encoder = prepare(TABLE + "0.1,red,a\n", **options).encoder
    assert Encoder.from_json(encoder.to_json()) == encoder


@pytest.mark.parametrize(
    "change",
    [
        {"version": 4},
        {"text": "k"},
        {"target": {"name": "y", "classes": []}},
        {"numeric": [{"name": "x", "mean": 0.0, "std": 0.0, "marks_blanks": False}]},
    ],
)
def test_damaged_json_is_refused(prepare, change):
    text = prepare(TABLE).encoder.to_json()
    for damaged in (json.dumps(json.loads(text) | change), "[]"):
        with pytest.raises(InputError, match="Invalid Encoder"):
            Encoder.from_json(damaged)


@pytest.mark.parametrize(
    "content",
    ["x,k\n2.5,blue", "K;extra;X;y\nblue;?;2,5;\n", "New rows\n\nk\tx\r\nblue\t2.5\r\n"],
)
def test_a_new_file_is_matched_by_name(prepare, save, content):
    rows, *_ = prepare(TABLE).encoder.read(save(content), with_targets=False)
    assert [part.tolist() for part in everything(rows)] == [[[squashed(0.5), 0, 1, 0]]]


def test_unseen_categories_and_blanks_are_reported(prepare, save):
    path = save("x,k,y\n,green,a\n2,red,\n")
    encoder = prepare(TABLE).encoder
    rows, notes, _ = encoder.read(path, with_targets=False)
    assert everything(rows)[0].tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
    assert "1 in 'x'" in notes[0]
    assert "1 row got no category, being unseen in the training rows: 'green'" in notes[1]
    rows, notes, _ = encoder.read(path, with_targets=True)
    assert (rows.lines.tolist(), rows[0][1]) == ([2], 0)
    assert notes[0].startswith("Dropped 1 row")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,kk,y\n1,red,a\n", "no column 'k', which the model was trained on. Did you mean 'kk'"),
        ("x,k\n1,red\n", "no column 'y'"),
        ("x,k,y\n1,red,c\n", "row 2, column 'y' holds 'c', but the model's classes are 'a', 'b'"),
        ("x,k,y\none,red,a\n", "row 2, column 'x' holds 'one'"),
        ("x,k,y\n1e60,red,a\n", "row 2, column 'x' holds '1e60', which overflows"),
        ("x,k,y\n1,red,a\n1,red,a\n2,Total,a\n", "row 4, column 'k' holds 'Total'"),
    ],
)
def test_a_faulty_new_file(prepare, save, content, message):
    with pytest.raises(InputError, match=message):
        unscaled(prepare(TABLE).encoder).read(save(content), with_targets=True)


def test_one_column_does_not_stand_in_for_two(prepare, save):
    with pytest.raises(InputError, match="no column 'X'"):
        prepare("x,X,y\n1,2,a\n3,5,b\n").encoder.read(save("x\n1\n"), with_targets=False)


def test_categories_match_across_spellings(prepare, save):
    encoder = prepare("k,b,y\n01,TRUE,1\n2.5,FALSE,0\n", categorical=["k"]).encoder
    rows, notes, _ = encoder.read(save("k;b;y\n1.0;1;1.0\n2,50;false;0.0\n"), with_targets=True)
    assert [part.tolist() for part in everything(rows)] == [[[1, 0, 0, 1], [0, 1, 1, 0]], [1, 0]]
    assert notes == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n1,5\n2,5\n", [1.5, 2.5]),
        ("x\n1,234", [1.234]),
        ("x\n1.234", [1234]),
        ("x,z\n1.234,a", [1.234]),
        ('x\n2\n\n3\n""\n\n\n', [2, 0, 3, 0]),
    ],
)
def test_the_training_file_settles_a_file_of_one_column(prepare, save, content, expected):
    encoder = unscaled(prepare("x;y\n-1,0;a\n1,0;b\n").encoder)
    assert_allclose(everything(encoder.read(save(content), False)[0])[0][:, 0], expected)


def test_a_new_file_saved_another_way_is_not_guessed_at(prepare, save):
    encoder, path = unscaled(prepare("x,y\n-1.0,a\n1.0,b\n").encoder), save("x;z\n1,234;a\n")
    with pytest.raises(InputError, match=r"data\.decimal"):
        encoder.read(path, False)
    assert encoder.read(path, False, FileOptions(decimal=","))[0][0][0] == pytest.approx([1.234])


def test_without_a_header_columns_go_by_place(prepare, save):
    encoder = unscaled(prepare("a,-1,-2\nb,1,2\n", header_row=0, target="column_1").encoder)
    for content in ("b,3,8\n", "3,8\n"):
        assert encoder.read(save(content), False)[0][0][0].tolist() == [3, 8]
    with pytest.raises(InputError, match="1 column, but expected the 3"):
        encoder.read(save("3\n"), False)
