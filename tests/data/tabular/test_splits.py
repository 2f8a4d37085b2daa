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


@pytest.mark.parametrize("name", ["month", "year"])
def test_a_random_split_of_rows_in_time_order_is_noted(prepare, name):
    times = MONTHS if name == "month" else [month[:4] for month in MONTHS]

    def is_noted(cells, **options):
        notes = prepare({name: cells, "y": VALUES}, valid_fraction=0.1, **options).notes
        return f'data.split_by_time = "{name}"' in "".join(notes)

    assert is_noted(times)
    assert not is_noted(times, split_by_time=name)
    assert not is_noted(np.random.default_rng(0).permutation(times))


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
