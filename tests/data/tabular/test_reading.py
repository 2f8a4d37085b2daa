import contextlib
import csv
import gzip
import io
import sqlite3
import uuid

import pyarrow as arrow
import pytest
from hypothesis import given, strategies as st
from pyarrow import parquet

from burnjax import InputError
from burnjax.data.tabular import conversion, delimited
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.reading import read_table

CLEAN = "city,size,y\nZürich,1.5,a\nRome,,b\nOslo,-3,a\n"
CELLS = {"city": ["Zürich", "Rome", "Oslo"], "size": ["1.5", "", "-3"], "y": ["a", "b", "a"]}


def cells(path, known=("y",), **options):
    columns = read_table(path, FileOptions(**options), known).columns
    return {name: column.text.to_pylist() for name, column in columns.items()}


SAVED = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "quoted": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "spaces": CLEAN.replace(",", " , "),
    "one space": CLEAN.replace(",,", ", ,"),
    "title": "Cities, by size\n\n" + CLEAN,
    "padded title": "Cities,,\n,,\n" + CLEAN,
    "title that is the target": "y\n" + CLEAN,
    "details": "Rows,3\nTarget,y\n" + CLEAN.replace("city,size,y", "city,size,y,"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "underlined header": CLEAN.replace("y\n", "y\n----,----,=\n"),
    "units": CLEAN.replace("y\n", "y\n-,$,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n"),
    **{marker: CLEAN.replace(",,", f",{marker},") for marker in ("NA", "n/a", "NULL", "nan", "?")},
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_is_read_however_it_was_saved(save, content):
    assert cells(save(content)) == CELLS


def test_dashes_are_skipped_with_a_note_only_under_the_header(save):
    found = read_table(save("x,y\n-,\n1,a\n-,-\n"), FileOptions())
    assert found.lines.tolist() == [3, 4]
    assert found.notes == ("Skipped row 2, which holds only dashes.",)
    assert cells(save("y\n-\n+\n")) == {"y": ["-", "+"]}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (CLEAN.encode("mac_roman"), {"encoding": "mac_roman"}),
        (CLEAN, {"encoding": "mac_roman"}),
        (CLEAN.encode("utf-16"), {"encoding": "mac_roman"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("iso2022_jp_2"), {"encoding": "iso2022_jp_2"}),
        (CLEAN.replace(",", "~"), {"delimiter": "~"}),
        (CLEAN.replace(",", "\t"), {"delimiter": "\\t"}),
        ("x,1,y\n" * 200 + CLEAN, {"header_row": 201}),
        (CLEAN + "Source: a census\n", {"last_row": 4}),
        (CLEAN.replace(",,", ",-999.0,"), {"missing": ["-999"]}),
    ],
)
def test_options_settle_the_rest(save, content, options):
    assert cells(save(content), **options) == CELLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n\n", "no rows of data"),
        ("y\n", "no rows of data"),
        ("x,y\n1,a\n\n2\n", r"row 4 has 1 field, but expected 2\. The column 'y'.*data\.last_row"),
        ('x,y\n"1\n",a\n2,5,b\n3,c\n', "row 4 has 3 fields, but expected 2.*quotes"),
        ("y,x,z\na,1,2\nb,1,5,\na,3,4\n", "row 3 has 4 fields"),
        ('x,y\n1,a\n"2,b\n3,c\n', r"row 3 has a quote that is not closed.*data\.quotes"),
        ('x\ty\n"Good" film\ta\n', "row 2 has a quote"),
        ('x,z,y\n"5,1,a\n6",2,b\n', r"row 2 is closed only in row 3.*data\.quotes"),
        ("```csv\nx,y\n1,a\n```\n", "line 1 is a Markdown code fence"),
        ("x,y, x\n1,2,3\n", "columns 1 and 3 are both named 'x'"),
        ("x,y\n1,a\nx,y\n2,b\n", "row 3 repeats the header"),
        ("5.1,3.5,a\n4.9,3.0,b\n", r"row 1 holds '5.1'.*data\.header_row = 0"),
        ("1,2,a\nx,z,y\n3,4,b\n", r"row 1 above them looks like data.*data\.header_row"),
        ("x,y\né,a\n".encode() + b"\xe9,b\n", r"line 3 is not UTF-8 text.*data\.encoding"),
        (b"x,y\n" + b"\xe9,b\n" * 9 + "é,a\n".encode(), "line 2 is not UTF-8"),
        (b"x,y\n\x81,a\n", "line 2 is not UTF-8"),
        (CLEAN.encode("cp1252"), r"line 2 is not UTF-8 text.*data\.encoding.*cp1252"),
        ("Город,y".encode("utf-16-le"), "utf-16-le"),
        (CLEAN.encode("utf-16")[:-1], "line 4 is not UTF-16 text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "as a gzip.*damaged"),
        (b"PK\x03\x04 a workbook", "not a readable workbook.*Save its table as"),
        (b"SQLite format 3\0 and no more", "not a readable SQLite file"),
    ],
)
def test_a_faulty_file_is_named_with_the_cause(save, content, message):
    path = save(content)
    with pytest.raises(InputError, match=message) as error:
        cells(path)
    assert str(path) in str(error.value)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        cells(tmp_path / "none.csv")
    with pytest.raises(InputError, match="is a folder"):
        cells(tmp_path)


@pytest.mark.parametrize("options", [{"delimiter": ";;"}, {"encoding": "zip"}, {"encoding": "x"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="but expected"):
        FileOptions(**options)


@pytest.mark.slow
def test_limits(save):
    limit_before = csv.field_size_limit()
    long = "a" * 2**20
    assert cells(save(f"x,y\n{long},b\n"))["x"] == [long]
    too_long = b"x,y\n1,b\n" + b"a" * (2 * delimited.MAX_ROW_BYTES + 1) + b",b\n"
    with pytest.raises(InputError, match="a row over the limit of 16,777,216"):
        cells(save(gzip.compress(too_long, 1)))
    with pytest.raises(InputError, match="50,001 columns, but the limit is 50,000"):
        cells(save("x," * conversion.MAX_COLUMNS + "y\n" + "1," * conversion.MAX_COLUMNS + "a"))
    assert csv.field_size_limit() == limit_before


def test_columns_without_names_are_numbered(save):
    assert list(cells(save(",x,y\n0,1,a\n"))) == ["unnamed_1", "x", "y"]
    assert list(cells(save("0,1,2\n5,6,7\n"), known=["2"])) == ["0", "1", "2"]
    expected = {"column_1": ["1,5", "3,5"], "column_2": ["2,5", "4,5"]}
    assert cells(save("1,5;2,5\n3,5;4,5\n"), header_row=0) == expected


def test_a_new_encoder_guesses_no_encoding_for_a_later_file(prepare, save):
    encoder = prepare(CLEAN).encoder
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        encoder.read(save(CLEAN.encode("cp1252")), with_targets=False)


def test_guesses_are_noted_and_rows_keep_their_lines(save):
    content = 'Title\nx,y\n"é,a\nb",c\n\nd,e\n'.encode("cp1252")
    read = read_table(save(content), FileOptions(encoding="cp1252"), ["y"])
    assert read.lines.tolist() == [3, 6]
    for note, words in zip(read.notes, ["cp1252", "row 2", "first in row 3"], strict=True):
        assert words in note


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_the_only_non_ascii_character_may_come_late(save, encoding, pack):
    content = "x,y\n" + f"{'a' * 1000},b\n" * 1100 + "€,c\n"
    assert cells(save(pack(content.encode(encoding))), encoding="cp1252")["x"][-1] == "€"


@pytest.mark.parametrize("end", ["\n", "\r"])
def test_what_lies_below_the_last_row_may_have_another_encoding(save, end):
    content = CLEAN.replace("\n", end).encode() + "© a census".encode("cp1252")
    assert cells(save(content), last_row=4) == CELLS
    assert cells(save(content), last_row=4, encoding="cp1252") == CELLS


def test_quotes_may_be_plain_text(save):
    assert cells(save('x\ty\n"Good" film\ta\n'), quotes=False)["x"] == ['"Good" film']


@given(
    texts=st.lists(st.text('ab1 ,;|\t"\né').map(str.strip), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;|\t"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([["x", "y"], *([t, "k"] for t in texts)])
    path = tmp_path_factory.mktemp("written") / "table.csv"
    path.write_bytes(content.getvalue().encode())
    assert cells(path)["x"] == texts


def test_sqlite_is_read_and_left_as_it_was(tmp_path):
    path = tmp_path / "odd ?#% name.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute('CREATE TABLE "my ""towns""" (city, size, y)')
        rows = [("Zürich", 1.5, "a"), ("Rome", None, "b"), ("Oslo", -3, "a")]
        database.executemany('INSERT INTO "my ""towns""" VALUES (?, ?, ?)', rows)
        before = path.read_bytes()
        assert cells(path) == CELLS
        assert cells(path, last_row=2)["y"] == ["a", "b"]
        assert path.read_bytes() == before
        database.execute("CREATE TABLE photos AS SELECT x'00ff' AS photo")
    with pytest.raises(InputError, match=r"2 tables\. Set data\.table.*photos"):
        cells(path)
    with pytest.raises(InputError, match="Did you mean 'photos'"):
        cells(path, table="photo")
    assert cells(path, table="photos") == {"photo": [""]}


def test_parquet_is_read(tmp_path, save):
    columns = {
        "city": arrow.array(CELLS["city"]).dictionary_encode(),
        "size": [1.5, float("nan"), -3.0],
        "y": CELLS["y"],
        "narrow": arrow.array([0.1, None, 2], arrow.float32()),
        "nested": [[1], [], None],
    }
    parquet.write_table(arrow.table(columns), path := tmp_path / "table.pq")
    assert cells(path) == CELLS | {"narrow": ["0.1", "", "2"], "nested": [""] * 3}
    assert read_table(path, FileOptions(decimal=",")).columns["size"].numbers[0] == 1.5
    with pytest.raises(InputError, match="not a readable Parquet file"):
        cells(save(path.read_bytes()[:-20]))


def test_a_cell_of_several_lines_may_hold_the_delimiter(save):
    assert cells(save('n,x,y\n1,"Hi, Al\nBye, Jo",a\n'))["x"] == ["Hi, Al\nBye, Jo"]


@pytest.mark.parametrize("kind", [arrow.large_string(), arrow.string(), arrow.large_binary(), None])
def test_text_beyond_32_bit_offsets_is_read_like_any_other(prepare, tmp_path, monkeypatch, kind):
    columns = {
        "size": ["1,5", " 2", "NA"],
        "city": ["Zu\u0308rich", "Rome", None],
        "day": ["1/31/24", "2/1/24", "2/5/24"],
        "y": ["a", "b", "a"],
    }
    arrays = {name: arrow.array(x, kind) for name, x in columns.items()}
    arrays = arrays if kind else {name: x.dictionary_encode() for name, x in arrays.items()}
    parquet.write_table(arrow.table(arrays), path := tmp_path / "table.parquet")
    expected = prepare(path).encoder
    assert [len(x) for x in (expected.numeric, expected.categorical, expected.dates)] == [1, 1, 1]
    monkeypatch.setattr(conversion, "_MAX_STRING_BYTES", 0)
    prepared = prepare(path)
    assert {x.raw.type for x in prepared.tables[0].columns.values()} == {arrow.large_string()}
    assert prepared.encoder == expected


def test_a_failed_conversion_is_no_column_of_blanks(tmp_path):
    class Failing:
        type = arrow.large_string()

        def __len__(self):
            return 1

        def cast(self, kind):
            raise arrow.ArrowInvalid("input array too large")

    with pytest.raises(arrow.ArrowInvalid, match="too large"):
        conversion.make_table(tmp_path, ["x"], [Failing()], FileOptions())


def test_a_uuid_is_text(tmp_path):
    ids = arrow.array([uuid.UUID(int=255).bytes, None], arrow.uuid())
    parquet.write_table(arrow.table({"id": ids}), path := tmp_path / "table.parquet")
    assert cells(path) == {"id": [str(uuid.UUID(int=255)), ""]}
