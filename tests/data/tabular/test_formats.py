"""Workbooks and JSON Lines give what a clean CSV file gives."""

import datetime
import json
import sys
import zipfile

import pytest
from numpy.testing import assert_array_equal

from burnjax import InputError
from burnjax.data.tabular import workbook
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.reading import read_table

openpyxl = pytest.importorskip("openpyxl", reason="Needs the extra 'excel'.")

NAMES = ["sale date", "city", "size", "y"]
ROWS = [
    [datetime.datetime(2024, 1, 10 + i), ["New York", "Rome"][i % 2], 1000.125 + i * i, i % 3 > 0]
    for i in range(12)
]
NBSP = "\N{NO-BREAK SPACE}"


def changed(column, change, rows=range(12)):
    return [
        [change(x) if at == column and row in rows else x for at, x in enumerate(cells)]
        for row, cells in enumerate(ROWS)
    ]


@pytest.fixture
def book(tmp_path):
    def book(rows, **others):
        made = openpyxl.Workbook()
        for title, cells in {"Data": rows, **others}.items():
            sheet = made.create_sheet(title)
            for row in cells:
                sheet.append(row)
        made.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return book


def assert_as_clean(prepare, found):
    clean = prepare(dict(zip(NAMES, zip(*ROWS, strict=True), strict=True))).splits["train"]
    for got, expected in zip(
        found.splits["train"].batch(range(12)), clean.batch(range(12)), strict=True
    ):
        assert_array_equal(got, expected)
    assert len(found.splits["train"]) == 12


SHEETS = {
    "clean": [NAMES, *ROWS],
    "title": [["Sales in 2024"], [], ["Author", "Accounts"], NAMES, *ROWS],
    "blank rows": [NAMES, [], *ROWS[:5], [None, " "], [], *ROWS[5:], [""] * 9],
    "starts at B2": [[], *([None, *row] for row in [NAMES, *ROWS])],
    "dates as text": [NAMES, *changed(0, lambda x: x.strftime("%d/%m/%Y"))],
    "serial numbers": [NAMES, *changed(0, lambda x: 45291 + x.day)],
    "some serial numbers": [NAMES, *changed(0, lambda x: 45291 + x.day, [1, 4])],
    "numbers as text": [NAMES, *changed(2, lambda x: f" {x:,} ".replace(",", NBSP), [2])],
    "no-break spaces": [
        [f"{name}{NBSP}" for name in NAMES],
        *changed(1, lambda x: NBSP + x.replace(" ", NBSP), [2, 3]),
    ],
}


@pytest.mark.parametrize("rows", SHEETS.values(), ids=SHEETS)
def test_a_sheet_and_its_csv_are_read_however_they_were_typed(prepare, book, rows):
    assert_as_clean(prepare, prepare(book(rows)))
    width = max(map(len, rows))
    cells = [["" if x is None else str(x) for x in [*row, *[""] * width][:width]] for row in rows]
    assert_as_clean(prepare, prepare("\r\n".join(map(",".join, cells))))


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize(("cell", "shown"), [("#DIV/0!", "#DIV/0!"), ("=1+1", "#UNSAVED_FORMULA!")])
def test_an_error_cell_is_named(prepare, book, column, cell, shown):
    path = book([["Title"], NAMES, *changed(column, lambda _: cell, [3])])
    with pytest.raises(
        InputError, match=f"row 6, column '{NAMES[column]}' holds '{shown}', which a"
    ):
        prepare(path)
    assert len(prepare(path, missing=[shown]).splits["train"]) == 12 - (column == 3)


def test_an_error_cell_in_an_ignored_column_does_no_harm(prepare, book):
    rows = [[*NAMES, "ratio"], *([*row, "#REF!"] for row in ROWS)]
    assert_as_clean(prepare, prepare(book(rows), ignore=["ratio"]))


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    return path


def test_a_formula_gives_its_saved_result(prepare, book):
    path = book([NAMES, *changed(2, lambda _: "=1000+1.125", [1])])
    assert_as_clean(prepare, prepare(rewritten(path, b"1.125</f>", b"1.125</f><v>1001.125</v>")))


@pytest.mark.parametrize("flag", [b' fullCalcOnLoad="1"', b""])
def test_a_formulas_zero_is_a_placeholder_only_if_nothing_was_calculated(prepare, book, flag):
    path = rewritten(book([NAMES, *changed(2, lambda _: "=1-1", [1, 2])]), b"</f>", b"</f><v>0</v>")
    path = rewritten(path, b' fullCalcOnLoad="1"', flag)
    if flag:
        with pytest.raises(InputError, match="row 3, column 'size' holds '#UNSAVED_FORMULA!'"):
            prepare(path)
    else:
        assert prepare(path).tables[0].columns["size"].numbers[1:3].tolist() == [0, 0]


def edited(path, merged=(), epoch=None):
    made = openpyxl.load_workbook(path)
    for cells in merged:
        made["Data"].merge_cells(cells)
    made.epoch = epoch or made.epoch
    made.save(path)
    return path


def test_merged_cells_all_hold_the_value(book):
    rows = [["Towns"], ["city", "low", "high", None, "y"], ["Rome", 1, 2, None, "a"]]
    rows += [[None, 3], [], [None, 4, 5, None, "b"], ["North"], [None, 6, 7, None, "c"]]
    merged = ["A1:E1", "C2:D2", "C3:D3", "A3:A6", "B4:C4", "E3:E5", "A7:E7", "C6:D6"]
    table = read_table(edited(book(rows), merged), FileOptions(), ["y"])
    assert {name: x.text.to_pylist() for name, x in table.columns.items()} == {
        "city": ["Rome", "Rome", "Rome", "North", ""],
        "low": ["1", "3", "4", "", "6"],
        "high": ["2", "3", "5", "", "7"],
        "unnamed_4": [""] * 5,
        "y": ["a", "a", "b", "", "c"],
    }


@pytest.mark.parametrize("bare", [range(12), [1, 4]])
def test_a_serial_date_counts_from_the_workbooks_epoch(prepare, book, bare):
    epoch = datetime.datetime(1904, 1, 1)
    path = edited(book([NAMES, *changed(0, lambda x: (x - epoch).days, bare)]), epoch=epoch)
    prepared = prepare(path)
    assert prepared.encoder.dates == prepare(book([NAMES, *ROWS])).encoder.dates


def test_the_sheet_with_the_target_is_read_and_one_of_two_must_be_named(prepare, book):
    assert_as_clean(prepare, prepare(book([["From the ledger"]], Sales=[NAMES, *ROWS])))
    path = book([NAMES, *ROWS], Notes=[NAMES, ROWS[0]])
    with pytest.raises(InputError, match=r"2 sheets\. Set data\.sheet.*Data, Notes"):
        prepare(path)
    assert_as_clean(prepare, prepare(path, sheet="Data"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([NAMES], "no rows of data"),
        ([NAMES, *ROWS, [*ROWS[0], None, "see me"]], "row 14 holds 'see me' to the right"),
        ([NAMES, *ROWS, NAMES], "row 14 repeats the header"),
        ([NAMES, *ROWS, ["Total", None, 12507.5, 8]], "row 14.*sum up"),
    ],
)
def test_a_faulty_sheet(prepare, book, rows, message):
    with pytest.raises(InputError, match=message):
        prepare(book(rows))


def test_a_workbook_that_expands_too_far_is_refused(prepare, book, monkeypatch):
    far = rewritten(book([NAMES, *ROWS]), b'r="D13"', b'r="XFD13"')
    far = rewritten(far, b'<row r="13"', b'<row r="1000000"')
    with pytest.raises(InputError, match="limit of 20,000,000 cells"):
        prepare(far)
    monkeypatch.setattr(workbook, "MAX_UNZIPPED_BYTES", 2**16)
    with pytest.raises(InputError, match="limit of 65,536 bytes"):
        prepare(rewritten(book([NAMES, *ROWS]), b"<sheetData>", b"<sheetData>" + b" " * 2**16))


def test_a_workbook_without_openpyxl_names_the_extra(prepare, book, monkeypatch):
    path = book([NAMES, *ROWS])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"burnjax\[excel\]"):
        prepare(path)


def test_json_lines(prepare, save):
    rows = [dict(zip(NAMES, row, strict=True)) for row in changed(2, str, [3])]
    lines = [json.dumps(row | {"meta": {"a": 1}}, default=str) for row in rows]
    assert_as_clean(prepare, prepare("\r\n\r\n".join(lines).encode("utf-8-sig")))
    for text in ("\n".join([*lines[:2], lines[2][:-1]]), "\n\n" + json.dumps(rows, default=str)):
        with pytest.raises(InputError, match=r"row 3 starts with.*JSON Lines"):
            prepare(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '```json\n{"x": 1, "y": "a"}\n{"x": 2, "y": "b"}\n```\n',
            "line 1 is a Markdown code fence",
        ),
        ('\n```\r\n[\n  {\n    "x": 1', "line 2 is a Markdown code fence"),
        ('Here it is:\n\n{"x": 1, "y": "a"}\n', "row 1 starts with 'Here it is:'.*JSON Lines"),
        ('{"x": 1, "y": "a"}\n{"x": 2, "y": "b",}\n', "row 2 .* at column 1[89]"),
        ('{"x": 1, "y": "a", "x": 2}\n', "row 1 .*the key 'x' has two values"),
    ],
)
def test_a_line_that_is_no_json_is_named_with_the_reason(prepare, text, message):
    with pytest.raises(InputError, match=message):
        prepare(text)


def test_a_column_of_json_is_no_json_lines(save):
    table = read_table(save('body\n{"a": 1}\n'), FileOptions(), ["body"])
    assert table.columns["body"].text.to_pylist() == ['{"a": 1}']


@pytest.mark.parametrize(
    "cells", [[{"n": 1}, {"n": "a"}], [[1], [2]], [b"\xff", b"1"], [1, {"n": 1}]]
)
def test_nested_values_and_bytes_in_an_input_are_no_blanks(prepare, cells):
    encoder = prepare("x,y\n1.5,a\n2,b\n").encoder
    with pytest.raises(InputError, match="column 'x' holds"):
        encoder.encode_rows({"x": cells})


def test_a_key_that_a_line_lacks_is_a_blank(prepare):
    prepared = prepare('{"x": 1, "y": "a"}\n{"y": "b"}\n{"x": 3, "y": "a"}\n')
    assert "Filled blanks with the training mean: 1 in 'x'." in prepared.notes
