import numpy as np
import pytest

from burnjax import InputError


def values(prepared):
    feature = prepared.encoder.numeric[0]
    return np.nan_to_num(feature.values(prepared.tables[0].columns["x"]), nan=feature.mean)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+1", ".5", "-2e3"], [1, 0.5, -2000]),
        (["1,5", "1,234", "-2"], [1.5, 1.234, -2]),
        (["1,234.5", "2,000", "7"], [1234.5, 2000, 7]),
        (["1,234,567", "2,000", "12,34,567"], [1234567, 2000, 1234567]),
        (["1.234,5", "2.000", "7"], [1234.5, 2000, 7]),
        (["1\u00a0234,5", "2\u202f000", "3'000"], [1234.5, 2000, 3000]),
        (["1.234", "2.345", "3.456"], [1.234, 2.345, 3.456]),
        (["0,123", "2,345", "3"], [0.123, 2.345, 3]),
        (["\u22121.5", "(2.5)", "\uff13"], [-1.5, -2.5, 3]),
        (["$1,200.50", "-$3", "$-4"], [1200.5, -3, -4]),
        (["5%", "12.5 %", "0"], [0.05, 0.125, 0]),
        (["1", "-", "3", "None"], [1, 2, 3, 2]),
    ],
)
def test_numbers_as_people_write_them(prepare, cells, expected):
    prepared = prepare({"x": cells, "y": "abab"[: len(cells)]})
    np.testing.assert_allclose(values(prepared), expected, atol=2e-7 * np.ptp(expected))


@pytest.mark.parametrize(
    "slip", ["1O", "inf", "-Infinity", "1e999", "1_000", "10²", "5%", "€5", "1,2,3"]
)
@pytest.mark.parametrize("levels", [2, 30])
def test_one_slip_among_numbers_is_an_error(prepare, slip, levels):
    cells = [i % levels for i in range(30)]
    cells[4] = slip
    with pytest.raises(InputError, match=rf"row 6, column 'x' holds '{slip}'.*data\.categorical"):
        prepare({"x": cells, "y": "ab" * 15})


def test_a_frequent_word_among_many_numbers_is_an_error_until_it_is_called_missing(prepare):
    table = {"x": [*range(20), *["unknown"] * 40], "y": "ab" * 30}
    with pytest.raises(InputError, match=r"row 22.*'unknown'.*data\.missing"):
        prepare(table)
    assert prepare(table, missing=["unknown"]).encoder.numeric[0].mean == 9.5


@pytest.mark.parametrize(
    ("content", "if_point", "if_comma"),
    [('x,y\n"1,234",a\n5,b\n', 1234, 1.234), ("x;y\n1.234;a\n5;b\n", 1.234, 1234)],
)
def test_an_unclear_mark_needs_the_option(prepare, content, if_point, if_comma):
    with pytest.raises(InputError, match=r"row 2, column 'x' holds '1.234'.*data\.decimal"):
        prepare(content)
    assert values(prepare(content, decimal="."))[0] == pytest.approx(if_point)
    assert values(prepare(content, decimal=","))[0] == pytest.approx(if_comma)


def test_another_column_settles_the_mark_or_contradicts_it(prepare):
    assert values(prepare("x;z;y\n1.234;0,5;a\n5;1;b\n"))[0] == pytest.approx(1234)
    mixed = "x;z;y\n1.5;1,2;a\n5;1;b\n"
    with pytest.raises(InputError, match=r"'1\.5', as with a decimal point.*'z' holds '1,2'"):
        prepare(mixed)
    assert values(prepare(mixed, categorical=["z"]))[0] == pytest.approx(1.5)


@pytest.mark.parametrize("last", ["Total,3,99", ",21,210"])
def test_a_row_of_totals_is_refused_until_last_row_settles_it(prepare, last):
    content = "k,x,y\n" + "".join(f"{'ab'[i % 2]},{i},{10 * i}\n" for i in range(1, 7)) + last
    with pytest.raises(InputError, match=r"row 8, column.*data\.last_row = 7"):
        prepare(content)
    assert [len(prepare(content, last_row=n).splits["train"]) for n in (7, 8)] == [6, 7]


def test_a_row_gets_no_prediction_if_both_its_label_and_its_sums_make_it_a_total(prepare, save):
    rows = "k,x\n" + "".join(f"a,{x}\n" for x in range(1, 7))
    encoder = prepare("k,x,y\na,1,p\nb,2,q\na,5,q\n").encoder
    with pytest.raises(InputError, match=r"row 8.*sum up.*data\.last_row = 7"):
        encoder.read(save(rows + "Total,21\n"), with_targets=False)
    for last in ("Total,3\n", "b,21\n"):
        assert len(encoder.read(save(rows + last), with_targets=False).dataset) == 7
