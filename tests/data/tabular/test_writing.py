import csv
import io

import numpy as np
import pytest

from burnjax.data.tabular.writing import write_csv


def written(cell):
    file = io.StringIO(newline="")
    write_csv([[cell, "next"]], file)
    [[read, _]] = csv.reader(io.StringIO(file.getvalue(), newline=""))
    return read


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\tx", "\r=x", " =x", "-inf"])
def test_a_formula_is_escaped(cell):
    assert written(cell) == "'" + cell


@pytest.mark.parametrize(
    "cell", ["-1", "+2.5e-3", -1, -0.25, np.float32(-0.1), "a=b", 'a,"b"\n=c', "a\r=b", "[x]", ""]
)
def test_numbers_and_plain_text_stay(cell):
    assert written(cell) == str(cell)
