import numpy as np
import pytest

from burnjax import InputError
from burnjax.data.tabular import targets

ROWS = range(60)
LABELS = "ab" * 30
SENTENCES = [f"this is sentence {i}" for i in ROWS]
SIZES = [i % 7 / 2 for i in ROWS]


@pytest.mark.parametrize(
    ("name", "cells", "heading"),
    [
        ("x", [i * i for i in ROWS], "Numeric"),
        ("paid", [i * i for i in ROWS], "Numeric"),
        ("x", [i % 2 for i in ROWS], "Numeric"),
        ("x", ["red", "None", "-"] * 20, "Categorical"),
        ("x", ["0", "1", "2", "3+"] * 15, "Categorical"),
        ("x", ["yes", ""] * 30, "Categorical"),
        ("x", ["01234", "90210"] * 30, "Categorical"),
        ("x", ["some years of college", "none at all"] * 30, "Categorical"),
        ("x", SENTENCES, "Ignored as free text"),
        ("x", [f"u{i}" for i in ROWS], "Ignored as identifiers"),
        ("x", [f"A/{i}" if i % 4 == 0 else i for i in ROWS], "Ignored as identifiers"),
        *[
            (name, [i * 7 % 60 for i in ROWS], "Ignored as identifiers")
            for name in ("", "Unnamed: 0", "id", "PassengerId", "user_id", "No.", "RowNumber")
        ],
        ("x", [f"2024-01-{i % 9 + 10}" for i in ROWS], "Dates"),
        ("x", [f"{i % 9 + 10}.01.2024" for i in ROWS], "Dates"),
        ("x", [3] * 60, "Ignored as constant"),
        ("x", ["NA"] * 60, "Ignored as empty"),
    ],
)
def test_kinds(prepare, name, cells, heading):
    prepared = prepare({name: cells, "size": SIZES, "y": LABELS})
    name = name or "unnamed_1"
    assert any(note.startswith(heading) and repr(name) in note for note in prepared.notes)
    encoder = prepared.encoder
    assert (name in [each.name for each in encoder.numeric]) == (heading == "Numeric")
    assert (name in [each.name for each in encoder.categorical]) == (heading == "Categorical")


def test_options_overrule(prepare):
    table = {"id": ROWS, "size": SIZES, "z": ["oops", *SIZES[1:]], "y": LABELS}
    encoder = prepare(table, numeric=["ID"], categorical=["size"], ignore=["z"]).encoder
    assert [each.name for each in encoder.numeric] == ["id"]
    assert encoder.categorical[0].categories == ("0.0", "0.5", "1.0", "1.5", "2.0", "2.5", "3.0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sise"}, r"no column 'sise', which data\.target names\. Did you mean 'size'"),
        ({"ignore": ["sise"]}, r"data\.ignore names\. Did you mean 'size'"),
        ({"numeric": ["size"], "ignore": ["size"]}, r"data\.numeric and data\.ignore both"),
        ({"categorical": ["y"]}, r"data\.task"),
        ({"ignore": ["size"]}, "no numeric or categorical column"),
        ({"task": "regression"}, "row 2, column 'y' holds 'a'"),
        ({"valid_fraction": 0.5, "test_fraction": 0.5}, "nothing to train on"),
    ],
)
def test_wrong_options(prepare, options, message):
    with pytest.raises(InputError, match=message):
        prepare({"size": SIZES, "y": LABELS}, **options)


@pytest.mark.parametrize(
    ("cells", "options", "classes"),
    [
        (["1", "0"], {}, ("0", "1")),
        (["10", "-1", "2.0", "2"], {}, ("-1", "2.0", "10")),
        (["1.000e+00", "0.000e+00"], {}, ("0.000e+00", "1.000e+00")),
        (["TRUE", "False", "true"], {}, ("False", "TRUE")),
        (["=b", "[a]", "None", "-"], {}, ("-", "=b", "None", "[a]")),
        (["NA", "EU"], {"missing": []}, ("EU", "NA")),
        ([0.5, 1.5, 2.5], {}, None),
        ([100, 200, 500], {}, None),
        (range(30), {}, None),
        (range(30), {"task": "classification"}, tuple(map(str, range(30)))),
        ([0, 1], {"task": "regression"}, None),
    ],
)
def test_task_and_classes(prepare, cells, options, classes):
    table = {"size": SIZES, "y": [*cells] * (60 // len(cells))}
    assert getattr(prepare(table, **options).encoder.target, "classes", None) == classes


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([""] * 60, "blank in every row"),
        (["1", "1.0"] * 30, "nothing to learn"),
        (SENTENCES, "too many for classes"),
        (["l", *[0, 1] * 29, 0], r"row 2, column 'y' holds 'l'.*data\.task"),
    ],
)
def test_a_hopeless_target(prepare, cells, message):
    with pytest.raises(InputError, match=message):
        prepare({"size": SIZES, "y": cells})


def test_too_many_classes(prepare):
    rows = range(targets.MAX_CLASSES + 1)
    with pytest.raises(InputError, match="100,001 classes, but the limit is 100,000"):
        prepare({"x": rows, "y": rows}, task="classification")


def test_what_is_doubtful_is_noted(prepare):
    table = {
        "t": ROWS,
        "k": ["Rome", "rome.", "1", "1.0"] * 15,
        "y": ["", "<NA>", "c", *LABELS[3:]],
    }
    prepared = prepare(table)
    assert len(prepared.splits["train"]) == 58
    for words in (
        "Dropped 2 rows whose target is blank or in data.missing: 2, 3.",
        "single row, and may be typos: 'c'",
        "Not read as numbers, because row 6, column 'k' holds 'Rome'",
        "the same: '1' and '1.0'",
        "different: 'Rome' and 'rome.'",
    ):
        assert words in "\n".join(prepared.notes)


def test_the_text_column(prepare, save):
    table = {"id": [f"u{i}" for i in ROWS], "k": LABELS, "says": SENTENCES, "y": LABELS}
    prepared = prepare(table, wants_text=True)
    assert prepared.splits["train"][1] == ("this is sentence 1", 1)
    rows, *_ = prepared.encoder.read(save('says\nWell, well; "yes"\nno, says, he\n'), False)
    assert rows.batch([0, 1])[0].tolist() == ['Well, well; "yes"', "no, says, he"]
    table["title"] = SENTENCES
    with pytest.raises(InputError, match=r"any of 'says', 'title'\. Name it in data\.text"):
        prepare(table, wants_text=True)
    assert prepare(table, wants_text=True, text="title").encoder.text == "title"
    assert prepare({"word": "xyz" * 20, "y": LABELS}, wants_text=True).encoder.text == "word"
    with pytest.raises(InputError, match=r"data\.text"):
        prepare({"size": SIZES, "y": LABELS}, wants_text=True)


@pytest.mark.parametrize(("name", "classes"), [("breast_cancer", ("0", "1")), ("diabetes", None)])
def test_real_tables_need_only_a_target(prepare, name, classes):
    datasets = pytest.importorskip("sklearn.datasets", reason="Needs scikit-learn's tables.")
    source = getattr(datasets, f"load_{name}")()
    table = dict(zip(source.feature_names, source.data.T, strict=True))
    encoder = prepare(table | {"y": source.target}).encoder
    assert (getattr(encoder.target, "classes", None), len(encoder.numeric)) == (classes, len(table))
    assert [each.bounds for each in encoder.numeric] == [(min(x), max(x)) for x in source.data.T]


def test_a_text_that_spells_a_missing_value_stays_text(prepare):
    table = {"says": ["null", "NA", "?", "gone", *SENTENCES[4:]], "y": LABELS}
    rows = prepare(table, wants_text=True, missing=["null", "gone"]).splits["train"]
    assert rows.batch(range(4))[0].tolist() == ["null", "NA", "?", ""]


KEPT = np.flatnonzero(np.random.default_rng(0).random(120) < 0.7)[:60]
SHUFFLED = np.random.default_rng(0).permutation(60)


@pytest.mark.parametrize("labels", [sorted(LABELS), SIZES], ids=["classes", "numbers"])
@pytest.mark.parametrize(
    "cells", [ROWS, range(1, 61), KEPT + 1000, ROWS[::-1], ["", *ROWS[1:]], [0, *ROWS[:-1]]]
)
def test_a_row_counter_is_an_identifier_under_any_name(prepare, cells, labels):
    table = {"record": cells, "size": SIZES, "y": labels}
    encoder = prepare(table).encoder
    assert (encoder.identifiers, encoder.input_names) == (("record",), ["size"])
    assert prepare(table, numeric=["record"]).encoder.input_names == ["record", "size"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("record", SHUFFLED),
        ("record", range(0, 600, 10)),
        ("day", ROWS),
        ("season", range(1960, 2020)),
        ("Age (years)", range(18, 78)),
    ],
)
def test_other_counters_are_if_they_show_an_order_by_class(prepare, name, cells):
    by_class = np.array(cells) < np.median(cells)
    assert prepare({name: cells, "size": SIZES, "y": by_class}).encoder.identifiers == (name,)
    assert prepare({name: cells, "size": SIZES, "y": LABELS}).encoder.identifiers == ()


def test_a_counter_may_repeat_in_copies_of_whole_rows(prepare):
    table = {"record": [*ROWS] * 3, "size": [*SIZES] * 3, "y": sorted(LABELS) * 3}
    assert prepare(table).encoder.input_names == ["size"]
    replicates = table | {"size": np.repeat(SIZES, 3)}
    assert prepare(replicates).encoder.input_names == ["record", "size"]


@pytest.mark.parametrize("highest", [90, 900, 10**6])
def test_a_table_may_be_sorted_by_an_integer_feature(prepare, highest):
    cells = np.sort(np.random.default_rng(0).integers(18, highest, 60))
    table = {"x": cells, "size": SIZES, "y": sorted(LABELS)}
    assert prepare(table).encoder.input_names == ["x", "size"]


def test_measurements_in_an_unknown_spelling_are_not_dropped_as_identifiers(prepare):
    cells = [f"{i}.5" + " kg" * (i % 2) for i in ROWS]
    with pytest.raises(InputError, match=r"row 3, column 'x' holds '1\.5 kg'"):
        prepare({"x": cells, "size": SIZES, "y": LABELS})
