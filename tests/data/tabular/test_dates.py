import datetime
import zoneinfo
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet

from burnjax import InputError
from burnjax.data.tabular import dates
from burnjax.data.tabular.options import FileOptions

START = datetime.datetime(2023, 12, 30, 0, 30)
TIMES = [START + datetime.timedelta(days=11 * i, hours=5 * i) for i in range(40)]
DAYS = [time.replace(hour=0, minute=0) for time in TIMES]
EXCEL = datetime.datetime(1899, 12, 30)


def seconds_of(times):
    return [(time - datetime.datetime(1970, 1, 1)).total_seconds() for time in times]


def read(prepare, cells, name="date", **options):
    prepared = prepare({name: cells, "y": ("ab" * len(cells))[: len(cells)]}, **options)
    return prepared.encoder.dates[0].values(prepared.tables[0].columns[name])


@pytest.mark.parametrize(
    "spelling",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%m-%d-%y"],
        *["%d-%b-%y", "%d %B %Y", "%B %d, %Y", "%a, %d %b %Y", "%d%b%Y", "%Y年%m月%d日"],
        *["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.000+02:00", "%d.%m.%Y, %H:%M"],
        *["%m/%d/%Y %I:%M %p", "%b %d, %Y at %I:%M%p", "%d/%m/%Y\N{NO-BREAK SPACE}%H:%M:%S UTC"],
    ],
)
def test_a_date_is_read_however_it_is_spelled(prepare, spelling):
    times = TIMES if "%M" in spelling else DAYS
    assert read(prepare, [x.strftime(spelling) for x in times]).tolist() == seconds_of(times)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["1949-01", "Feb 1949", "03/1949", "-"],
            ["1949-01-01", "1949-02-01", "1949-03-01", "NaT"],
        ),
        (["1st May 2020", "May 22nd, 2020", "43953"], ["2020-05-01", "2020-05-22", "2020-05-02"]),
        (["0:30", "11:59:58 pm", "12:00 AM"], ["1970-01-01T00:30", "1970-01-01T23:59:58", "1970"]),
    ],
)
def test_months_times_and_mixed_spellings(prepare, cells, expected):
    seconds = np.array(expected, "M8[s]") - np.datetime64(0, "s")
    assert_array_equal(read(prepare, cells), seconds / np.timedelta64(1, "s"))


def test_numbers_are_dates_only_if_the_name_or_the_key_says_so(prepare):
    serials = [(time - EXCEL) / datetime.timedelta(days=1) for time in TIMES]
    expected = seconds_of(TIMES)
    assert read(prepare, serials, "OrderDate").tolist() == expected
    assert read(prepare, expected, "created_at").tolist() == expected
    assert read(prepare, [1000 * x for x in expected], "timestamp").tolist() == expected
    assert read(prepare, serials, "when", dates=["when"]).tolist() == expected
    assert "list it in data.dates" in "".join(prepare({"when": serials, "y": "ab" * 20}).notes)
    for name, cells in (("salary", serials), ("updates", serials), ("day", range(40))):
        assert not prepare({name: cells, "y": "ab" * 20}).encoder.dates


def test_a_parquet_time_zone_may_be_an_offset(prepare, tmp_path):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    columns = {"a": TIMES, "b": [x.replace(tzinfo=zone) for x in TIMES], "y": [0, 1] * 20}
    parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    prepared = prepare(tmp_path / "t.parquet")
    found = [x.values(prepared.tables[0].columns[x.name]).tolist() for x in prepared.encoder.dates]
    assert found == [seconds_of(TIMES)] * 2


NEW_YORK = [time.replace(tzinfo=zoneinfo.ZoneInfo("America/New_York")) for time in TIMES]


@pytest.mark.parametrize("source", ["parquet", "%Y-%m-%dT%H:%M%z", "%d %b %Y %I:%M %p GMT%z"])
def test_an_instant_gives_the_same_inputs_in_any_time_zone(prepare, save, tmp_path, source):
    def write(times):
        if source != "parquet":
            rows = (f"{x.strftime(source)},{i % 2}\n" for i, x in enumerate(times))
            return save("t,y\n" + "".join(rows))
        parquet.write_table(pa.table({"t": times, "y": [0, 1] * 20}), tmp_path / "t.parquet")
        return tmp_path / "t.parquet"

    prepared = prepare(write(NEW_YORK))
    encoder, expected = prepared.encoder, prepared.splits["train"].batch(range(40))[0]
    utc = [x.astimezone(datetime.UTC) for x in NEW_YORK]
    india = [x.astimezone(datetime.timezone(datetime.timedelta(hours=5.5))) for x in NEW_YORK]
    found = [encoder.read(write(times), False) for times in (utc, india)]
    found += [encoder.encode_rows({"t": x}) for x in (utc, [x.timestamp() for x in utc])]
    naive = save("t\n" + "".join(f"{x.replace(tzinfo=None)}\n" for x in utc))
    found.append(encoder.read(naive, False, FileOptions(timezone="UTC")))
    for each in found:
        assert_array_equal(each.dataset.batch(range(40))[0], expected)


def test_the_cycles_follow_the_local_clock(prepare, tmp_path):
    parquet.write_table(pa.table({"t": NEW_YORK, "y": [0, 1] * 20}), tmp_path / "t.parquet")
    prepared = prepare(tmp_path / "t.parquet")
    local = seconds_of(TIMES)
    assert prepared.encoder.dates[0].values(prepared.tables[0].columns["t"]).tolist() == local
    utc = [x.astimezone(datetime.UTC) for x in NEW_YORK]
    assert read(prepare, utc, timezone="America/New_York").tolist() == local
    midnights = read(prepare, [x.replace(hour=0, minute=0) for x in NEW_YORK])
    assert_array_equal(midnights // dates.DAY * dates.DAY, seconds_of(DAYS))
    assert read(prepare, ["23:00Z", "1:30+02:00", "22:00Z"]).tolist() == [82_800, 84_600, 79_200]


def test_a_time_with_a_zone_needs_the_zone_of_the_training_times(prepare, save):
    encoder = prepare({"t": TIMES, "y": "ab" * 20}).encoder

    def first(text, **options):
        return encoder.read(save(f"t\n{text}\n"), False, FileOptions(**options)).dataset[0][0]

    with pytest.raises(InputError, match=r"row 2.*no time zone\. Set data\.timezone"):
        first("2024-07-01T12:00Z")
    assert_array_equal(
        first("2024-07-01T12:00Z", timezone="Europe/Rome"), first("2024-07-01 14:00")
    )
    assert_array_equal(first("2024-07-01T00:00Z"), first("2024-07-01"))
    with pytest.raises(InputError, match="expected a time zone"):
        FileOptions(timezone="New York")


@pytest.fixture
def in_2027(monkeypatch):
    class Date(datetime.date):
        today = staticmethod(lambda: datetime.date(2027, 1, 1))

    monkeypatch.setattr(dates, "datetime", mock.Mock(date=Date))


def years_of(seconds):
    return (seconds.astype("M8[s]").astype("M8[Y]").astype(int) + 1970).tolist()


@pytest.mark.usefixtures("in_2027")
@pytest.mark.parametrize(
    ("cells", "years"),
    [
        (["1/31/55", "1/31/90"], [1955, 1990]),
        (["31-Jan-55", "29-Feb-60", "1-Jan-2060"], [1955, 1960, 2060]),
        (["31.1.30", "31.1.90", "31.1.05"], [1930, 1990, 2005]),
    ],
)
def test_a_century_in_doubt_is_never_guessed(prepare, cells, years):
    with pytest.raises(InputError, match=rf"row 2.*in {years[0]} or in.*data\.two_digit_year_max"):
        read(prepare, cells, "born")
    assert years_of(read(prepare, cells, "born", two_digit_year_max=2020)) == years


@pytest.mark.usefixtures("in_2027")
def test_two_digits_of_recent_and_of_coming_years_need_no_key(prepare):
    assert years_of(read(prepare, ["1/31/69", "1/31/99", "1/31/27"])) == [1969, 1999, 2027]
    assert years_of(read(prepare, ["1/31/24", "1/31/35"])) == [2024, 2035]


@pytest.mark.usefixtures("in_2027")
@pytest.mark.parametrize(
    ("first", "last", "year"),
    [(1940, 2005, 1955), (2000, 2020, 1955), (2030, 2060, 2055), (1900, 2020, 1955)],
)
def test_a_new_files_two_digit_years_lie_near_the_training_dates(prepare, first, last, year):
    encoder = prepare({"born": [f"{first}-01-01", f"{last}-01-01"], "y": "ab"}).encoder
    column = encoder.encode_rows({"born": ["1/31/55 10:00"]}).table.columns["born"]
    expected = seconds_of([datetime.datetime(year, 1, 31, 10)])
    assert encoder.dates[0].values(column).tolist() == expected


def test_day_against_month_is_never_guessed(prepare):
    cells = ["03/03/2024", "01/02/2024", "05/06/2024"]
    with pytest.raises(
        InputError, match=r"row 3, column 'date' holds '01/02/2024'.*data\.dayfirst"
    ):
        read(prepare, cells)
    february, january = seconds_of([datetime.datetime(2024, 2, 1), datetime.datetime(2024, 1, 2)])
    assert read(prepare, cells, dayfirst=True)[1] == february
    assert read(prepare, cells, dayfirst=False)[1] == january
    assert read(prepare, [*cells, "13/06/2024"])[1] == february
    assert read(prepare, [*cells, "06/13/2024"])[1] == january
    with pytest.raises(InputError, match=r"row 5.*day first, but row 6.*month first"):
        read(prepare, [*cells, "13/06/2024", "06/13/2024"])


def test_a_new_file_has_the_order_of_the_training_file_unless_it_shows_another(prepare, save):
    encoder = prepare({"date": [x.strftime("%d/%m/%Y") for x in DAYS], "y": "ab" * 20}).encoder

    def first(text, **options):
        return encoder.read(save(f"date\n{text}\n"), False, FileOptions(**options)).dataset[0][0]

    assert_array_equal(first("01/02/2024"), first("2024-02-01"))
    assert_array_equal(first("01/02/2024\n01/20/2024"), first("2024-01-02"))
    assert_array_equal(first("01/02/2024", dayfirst=False), first("2024-01-02"))


@pytest.mark.parametrize("slip", ["2024-02-30", "31/31/2024", "soon", "7"])
def test_a_slip_among_dates_is_named(prepare, slip):
    with pytest.raises(
        InputError, match=f"row 42, column 'date' holds '{slip}', but expected a date"
    ):
        read(prepare, [*(x.date() for x in DAYS), slip])


@pytest.mark.parametrize(
    ("hours", "count", "cycles"),
    [
        (1, 48, ("day",)),
        (24, 60, ("week",)),
        (7 * 24, 60, ("year",)),
        (25, 400, ("day", "week", "year")),
        (366 * 24, 9, ()),
    ],
)
def test_only_cycles_that_the_rows_cover_are_inputs(prepare, hours, count, cycles):
    times = [START + datetime.timedelta(hours=hours * i) for i in range(count)]
    assert prepare({"t": times, "y": range(count)}).encoder.dates[0].cycles == cycles


def test_a_cycle_repeats_and_a_blank_is_marked(prepare):
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(i) for i in range(15)]
    inputs, _ = prepare({"t": [*days, ""], "y": "ab" * 8}).splits["train"].batch(range(16))
    trend, week, is_blank = inputs[:, 0], inputs[:, 1:7], inputs[:, 7]
    assert (np.diff(trend[:15]) > 0).all()
    assert_allclose(week[:7], week[7:14], atol=1e-5)
    assert np.linalg.matrix_rank(week[:7], 1e-3) == 6
    assert (is_blank.tolist(), week[15].any()) == ([0] * 15 + [1], False)


def test_a_column_is_parsed_once(prepare, monkeypatch):
    monkeypatch.setattr(dates, "_parse_column", parse := mock.Mock(wraps=dates._parse_column))
    table = {"t": [x.strftime("%d/%m/%Y") for x in DAYS], "y": "ab" * 20}
    prepare(table, valid_fraction=0.1)
    prepare(table, valid_fraction=0.1, split_by_time="t")
    assert parse.call_count == 2


def test_a_column_that_is_said_to_hold_dates_may_be_empty(prepare):
    assert "Dates: 't'." in prepare({"t": [""] * 4, "y": "abab"}, dates=["t"]).notes
