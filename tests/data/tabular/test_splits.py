import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from burnjax import InputError, data
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.prepare import prepare_table

MONTHS = [f"{1949 + i // 12}-{i % 12 + 1:02}" for i in range(100)]
VALUES = np.random.default_rng(0).normal(size=100).round(3)
FRACTIONS = {"valid_fraction": 0.1, "test_fraction": 0.2}


def rows_of(prepared):
    return {name: (rows.lines - 2).tolist() for name, rows in prepared.splits.items()}


@pytest.mark.parametrize("times", [MONTHS, np.arange(100) / 2], ids=["dates", "numbers"])
def test_a_split_by_time_holds_out_the_latest_rows(prepare, times):
    found = rows_of(prepare({"t": times[::-1], "y": VALUES}, split_by_time="t", **FRACTIONS))
    assert found == {"train": [*range(30, 100)], "valid": [*range(20, 30)], "test": [*range(20)]}


def test_rows_of_one_time_stay_together(prepare):
    found = rows_of(
        prepare({"t": np.arange(100) // 14, "y": VALUES}, split_by_time="t", **FRACTIONS)
    )
    assert (found["valid"], found["test"]) == ([*range(70, 84)], [*range(84, 100)])


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("sold", MONTHS),
        ("sold", MONTHS[::-1]),
        ("sold", sorted(MONTHS[:20] * 5)),
        ("sold", MONTHS[:10] * 10),  # Ten shops, one after another.
        ("year", [month[:4] for month in MONTHS]),
        ("year", range(1900, 2000)),
        ("season", range(1900, 2000)),
        ("sold", range(45_000, 45_100)),
    ],
)
def test_rows_in_time_order_are_split_by_time(prepare, name, times):
    table = {name: times, "x": VALUES, "y": VALUES.cumsum()}

    def split(**options):
        return rows_of(prepare(table, **options, **FRACTIONS))

    assert split() == split(ignore=[name]) == split(split_by_time=name)
    at_random = rows_of(prepare({"x": VALUES, "y": table["y"]}, **FRACTIONS))
    assert split(split_by_time=False) == at_random != split()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("sold", np.random.default_rng(0).permutation(MONTHS)),
        ("sold", sorted(MONTHS[:2] * 50)),
        ("day", np.arange(100) % 31),
        ("size", np.sort(VALUES)),
    ],
)
def test_other_orders_are_split_at_random(prepare, name, cells):
    table = {"x": VALUES[::-1], "y": VALUES}
    found = prepare(table | {name: cells}, **FRACTIONS)
    assert rows_of(found) == rows_of(prepare(table, **FRACTIONS))


def test_a_row_without_a_date_stays_with_its_neighbours(prepare):
    cells = ["" if i in (5, 95) else month for i, month in enumerate(MONTHS)]
    assert rows_of(prepare({"sold": cells, "y": VALUES}, **FRACTIONS))["test"] == [*range(80, 100)]


def test_texts_in_time_order_are_split_by_time_with_their_duplicates(prepare):
    says = [f"this is text {i % 99}" for i in range(100)]
    found = rows_of(prepare({"at": MONTHS, "says": says, "y": "ab" * 50}, True, valid_fraction=0.1))
    assert found["valid"] == [*range(89, 99)]


def test_the_split_does_not_depend_on_which_years_are_still_ahead(prepare):
    table = {"due": [f"{i % 12 + 1}/15/{60 + i // 12}" for i in range(100)], "x": VALUES}
    found = rows_of(prepare(table | {"y": VALUES}, ignore=["due"], **FRACTIONS))
    assert found["test"] == [*range(80, 100)]


def test_dates_that_give_the_class_away_are_refused(prepare):
    table = {"sold": MONTHS, "x": VALUES, "y": sorted("ab" * 50)}
    with pytest.raises(InputError, match=r"order of 'sold'.*data\.ignore"):
        prepare(table, **FRACTIONS)
    assert prepare(table, ignore=["sold"], **FRACTIONS).splits["valid"].targets.mean() == 0.5


@pytest.mark.parametrize("identifier", [None, "id", "record", "code"])
def test_duplicates_stay_in_one_split(prepare, identifier):
    rng = np.random.default_rng(0)
    source = rng.permutation(450) % 150
    table = {f"x{i}": rng.normal(size=150).round(4)[source] for i in range(10)}
    table["y"] = rng.integers(2, size=150)[source]
    if identifier:
        table[identifier] = [f"u{i}" if identifier == "code" else i for i in range(450)]
    found = [set(source[rows]) for rows in rows_of(prepare(table, **FRACTIONS)).values()]
    assert (list(map(len, found)), len(set.union(*found))) == ([105, 15, 30], 150)


def test_so_do_texts_that_differ_in_case_and_spaces(prepare):
    says = [f"{start} is text {i}" for i in range(50) for start in ("this", "This ")]
    found = rows_of(prepare({"says": says, "y": "aabb" * 25}, True, **FRACTIONS))
    assert [len({row // 2 for row in rows}) for rows in found.values()] == [35, 5, 10]


def test_rows_of_a_few_categories_are_split_one_by_one(prepare):
    rng = np.random.default_rng(0)
    table = {name: rng.choice([*"abcd"], 100) for name in "klm"} | {"y": "ab" * 50}
    distinct = {"x": VALUES, "y": table["y"]}
    assert rows_of(prepare(table, **FRACTIONS)) == rows_of(prepare(distinct, **FRACTIONS))


def test_a_split_by_group_shares_no_group_and_follows_the_seed(prepare):
    table = {"patient": np.arange(100) % 20, "x": VALUES, "y": "ab" * 50}
    first, other = (prepare(table, split_by_group="patient", seed=x, **FRACTIONS) for x in (0, 1))
    groups = [{row % 20 for row in rows} for rows in rows_of(first).values()]
    assert (list(map(len, groups)), len(set.union(*groups))) == ([14, 2, 4], 20)
    assert rows_of(first) != rows_of(other)
    assert first.encoder.input_names == ["x"]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (
            ["", *MONTHS[1:]],
            {"split_by_time": "t"},
            "row 2, column 't' holds '', but data.split_by",
        ),
        ("ab" * 50, {"split_by_time": "t"}, "row 2, column 't' holds 'a'"),
        ("ab" * 50, {"split_by_group": "t"}, "too few values"),
        (MONTHS, {"split_by_group": "t", "split_by_time": "t"}, "but expected one"),
        (MONTHS, {"split_by_time": "tt"}, "Did you mean 't'"),
    ],
)
def test_a_split_that_cannot_be_made(prepare, cells, options, message):
    with pytest.raises(InputError, match=message):
        prepare({"t": cells, "x": VALUES[::-1], "y": VALUES}, **options, **FRACTIONS)


def test_load_table_takes_separate_files_and_encodes_new_rows(save):
    train = save("x,k,y\n" + "".join(f"{i},{'ab'[i % 2]},{i * 2.5}\n" for i in range(20)))
    test = save("k;y;x\nb;7,5;3\n")
    table = data.load_table(train, "y", test_path=test, test_fraction=0.5)
    assert (len(table.train), len(table.valid), len(table.test), table.classes) == (18, 2, 1, ())
    inputs, targets = table.test.batch([0])
    assert_array_equal(table.transform(test), inputs)
    assert_array_equal(table.transform([{"x": 3, "k": "b"}]), inputs)
    assert_allclose(table.inverse_transform_targets(targets), [7.5], rtol=1e-6)
    assert len(data.load_table(train, "y", valid_path=test).train) == 20


def test_numbers_lose_their_text_unless_it_may_be_the_fingerprint(save):
    path = save("x,y\n-999.00,a\n-,b\n2.50,a\n-999,b\n")
    options = TableOptions(target="y", missing=["-999"], valid_fraction=0)
    alone = prepare_table(path, options)
    beside = prepare_table(path, options, held_out={"test": save('{"x": 1, "y": "a"}')})
    assert_array_equal(alone.tables[0].columns["x"].raw, [-999, np.nan, 2.5, np.nan])
    assert list(beside.tables[0].contents())[:2] == ["x", "['-999.00', '-', '2.50', '-999']"]
    assert_array_equal(*(x.splits["train"].batch(range(4))[0] for x in (alone, beside)))


def test_new_rows_may_have_a_column_of_lists(save):
    table = data.load_table(save("x,y\n1.5,a\n2.5,b\n"), "y", valid_fraction=0)
    inputs = table.transform({"x": [1.5, 2.5], "tags": [["a"], []]})
    assert_array_equal(inputs, table.train.batch([0, 1])[0])
