import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from burnjax import InputError

SECONDS = [3600 * hours + 60 * (hours % 7) for hours in range(1, 71)]
SPANS = [datetime.timedelta(seconds=x) for x in SECONDS]
Y = ["a", "b"] * 35


def seconds_of(prepared):
    return prepared.encoder.numeric[0].values(prepared.tables[0].columns["time"]).tolist()


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda x: str(pd.Timedelta(x)),
        lambda x: pd.Timedelta(x).isoformat(),
        lambda x: f"PT{x.total_seconds()}S",
        lambda x: f"{x.days * 24 + x.seconds // 3600}:{x.seconds // 60 % 60:02}:00",
        lambda x: f"{x.days * 24 + x.seconds // 3600}:{x.seconds // 60 % 60:02}",
    ],
)
def test_a_written_duration_is_seconds(prepare, spell):
    assert seconds_of(prepare({"time": map(spell, SPANS), "y": Y})) == SECONDS


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["59:30", "1:02:03", "58:01.5", "-"], [3570, 3723, 3481.5, np.nan]),
        (
            ["-1 day, 23:00:00", "-1 days +22:00:00", "-0:30:00", "2 days"],
            [-3600, -7200, -1800, 172_800],
        ),
    ],
)
def test_minutes_and_signs(prepare, cells, expected):
    assert_array_equal(seconds_of(prepare({"time": cells, "y": "abab"})), expected)


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "h:mm"])
def test_a_sheets_durations_are_seconds(prepare, tmp_path, number_format):
    book = pytest.importorskip("openpyxl", reason="Needs the extra 'excel'.").Workbook()
    for row in [("time", "y"), *zip(SPANS, Y, strict=True)]:
        book.active.append(row)
    for cell in book.active["A"]:
        cell.number_format = number_format
    book.save(tmp_path / "book.xlsx")
    assert seconds_of(prepare(tmp_path / "book.xlsx")) == SECONDS


def test_the_unit_and_the_format_of_a_new_file_make_no_difference(prepare, save, tmp_path):
    for unit in ("ns", "us", "s"):
        table = pa.table({"time": pa.array(SPANS, pa.duration(unit)), "y": Y})
        parquet.write_table(table, tmp_path / f"{unit}.parquet")
    prepared = prepare(tmp_path / "ns.parquet")
    assert seconds_of(prepared) == SECONDS
    encoder, expected = prepared.encoder, prepared.splits["train"].batch([0, 1])[0]
    texts = "time\n1:01:00\n2:02:00\n", "time\n3660\n7320\n"
    paths = [tmp_path / "us.parquet", tmp_path / "s.parquet", *map(save, texts)]
    rows = [pd.DataFrame({"time": SPANS}), {"time": SPANS}, {"time": np.array(SPANS, "m8[ms]")}]
    for found in [*(encoder.read(x, False) for x in paths), *map(encoder.encode_rows, rows)]:
        assert_array_equal(found.dataset.batch([0, 1])[0], expected)
    with pytest.raises(InputError, match="row 2, column 'time' holds '45:30', but expected a"):
        encoder.read(save("time\n45:30\n"), False)  # It may be hours or minutes.


def test_a_target_may_be_a_duration(prepare, save):
    encoder = prepare({"x": [x % 11 for x in SECONDS], "y": SPANS}).encoder
    assert encoder.target.mean == pytest.approx(np.mean(SECONDS))
    found = encoder.read(save("x,y\n1,2:00:00\n"), True).dataset.targets
    assert found * encoder.target.std + encoder.target.mean == pytest.approx([7200], abs=0.1)


def test_times_of_day_ratios_and_codes_are_no_durations(prepare):
    times = [f"{x // 3}:{x % 3 * 20:02}" for x in range(70)]
    columns = {"at": times, "mix": ["50:50", "60:40"] * 35, "rank": ["P1", "P2"] * 35, "y": Y}
    encoder = prepare(columns).encoder
    assert (len(encoder.dates), len(encoder.categorical), encoder.durations) == (1, 2, ())
    with pytest.raises(InputError, match="'41:30', but expected a date"):
        prepare({"at": [*times[1:], "41:30"], "y": Y})
