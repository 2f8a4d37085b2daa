import numpy as np
import pytest

from burnjax import InputError, data
from burnjax.data.npz import load_npz_inputs
from tests.helpers import assert_trees_equal

X, Y = np.arange(6, dtype=np.float32).reshape(3, 2), np.int32([1, 0, 1])


@pytest.fixture
def save(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


@pytest.mark.parametrize("names", ["x y", "X y", "inputs targets", "images labels"])
def test_the_usual_names_are_found(save, names):
    x, y = names.split()
    splits = data.load_npz(save(**{x: X.astype(">f4"), y: Y, "ids": np.array([None])}))
    assert_trees_equal(splits.train.arrays, (X, Y))
    assert (splits.valid, splits.test, splits.notes) == (None, None, ("Arrays not used: ids.",))


@pytest.mark.parametrize(("pattern", "given"), [("x_{}", None), ("{}_images", None), ("F_{}", "F")])
def test_names_may_carry_splits(save, pattern, given):
    arrays = {}
    for split, rows in (("test", 1), ("train", 3), ("val", 2)):
        arrays |= {pattern.format(split): X[:rows], f"y_{split}": Y[:rows]}
    splits = data.load_npz(save(**arrays), inputs=given)
    assert (len(splits.train), len(splits.valid), len(splits.test)) == (3, 2, 1)


def test_strings_are_numbered_by_the_training_classes(save):
    splits = data.load_npz(save(x=X, y=["dog", "cat", "dog"], x_test=X[:1], y_test=[b"dog"]))
    assert splits.classes == ("cat", "dog")
    assert_trees_equal((splits.train.arrays[1], splits.test.arrays[1]), (Y, np.int32([1])))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:2]}, "3 rows in x, but 2 in y"),
        ({"x": np.where(X == 3, np.nan, X), "y": Y}, r"nan at x\[1, 1\]"),
        ({"x": np.array([[1], [2, 3], []], object), "y": Y}, "Python objects"),
        ({"x": X * 1j, "y": Y}, "real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "one or more rows"),
        ({"arr_0": X, "arr_1": Y}, "option inputs. Choose from arr_0, arr_1"),
        ({"x": X, "images": X, "y": Y}, "both x and images"),
        ({"x": X, "y": Y, "x_test": X}, "missing arrays"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, r"float32\[3, 1\]"),
        ({"x": X, "y": list("aab"), "x_test": X, "y_test": list("abc")}, "class 'c'"),
    ],
)
def test_bad_arrays_are_refused(save, arrays, message):
    with pytest.raises(InputError, match=message):
        data.load_npz(save(**arrays))


def test_a_damaged_file_is_refused_or_still_reads_true(save):
    path = save(x=X, y=Y)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 7):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :]):
            path.write_bytes(content)
            try:
                assert_trees_equal(data.load_npz(path).train.arrays, (X, Y))
            except InputError as error:
                refused += str(path) in str(error)
    assert refused > len(whole) // 7


def test_inputs_are_read_alone(save, tmp_path):
    np.save(tmp_path / "a.npy", X)
    assert_trees_equal(load_npz_inputs(tmp_path / "a.npy", inputs="other"), X)
    assert_trees_equal(load_npz_inputs(save(arr_0=X)), X)
    assert_trees_equal(load_npz_inputs(save(y=Y, x=X)), X)
    with pytest.raises(InputError, match="one array"):
        load_npz_inputs(save(x_train=X, x_test=X))
