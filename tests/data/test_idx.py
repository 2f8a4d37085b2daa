import gzip
import struct

import numpy as np
import pytest

import burnjax as bj
from burnjax import data
from tests.helpers import idx_bytes, write_idx_folder

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.removesuffix(".gz"),
        lambda name: "emnist-digits-" + name.replace("t10k", "test").upper(),
    ],
)
def test_a_folder_is_read_however_it_was_saved(tmp_path, gzipped, rename):
    arrays = write_idx_folder(tmp_path, gzipped)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / rename(path.name))
    (tmp_path / f"._{IMAGES}").write_text("left by macOS")
    loaded = data.load_idx(tmp_path)
    np.testing.assert_array_equal(loaded.train.arrays[0], arrays[IMAGES][:, None], strict=True)
    np.testing.assert_array_equal(loaded.train.arrays[1], arrays[LABELS])
    assert (len(loaded.test), loaded.classes) == (15, ("0", "1", "2"))


def test_gzipped_twins_and_a_missing_test_set_are_fine(tmp_path):
    write_idx_folder(tmp_path)
    write_idx_folder(tmp_path, gzipped=True)
    for path in list(tmp_path.glob("t10k*")):
        path.unlink()
    assert data.load_idx(tmp_path).test is None


def test_wide_values_are_big_endian(tmp_path):
    images = write_idx_folder(tmp_path)[IMAGES] / np.float32(7)
    (tmp_path / IMAGES).write_bytes(idx_bytes(images, 0x0D))
    np.testing.assert_array_equal(
        data.load_idx(tmp_path).train.arrays[0][:, 0], images, strict=True
    )


@pytest.mark.parametrize("gzipped", [False, True])
def test_a_file_cut_anywhere_is_refused(tmp_path, gzipped):
    write_idx_folder(tmp_path, gzipped)
    (path,) = tmp_path.glob(f"{LABELS}*")
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(bj.InputError, match=f"{LABELS}.* (truncated|cut short)"):
            data.load_idx(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES, b"<html>Not found</html>", "not an IDX file"),
        (IMAGES, struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "truncated"),
        (IMAGES, idx_bytes(np.zeros(60, np.uint8)), "rank 1, but expected rank 3"),
        (IMAGES, idx_bytes(np.zeros((0, 6, 6), np.uint8)), "empty"),
        (IMAGES, idx_bytes(np.full((60, 6, 6), np.nan, np.float32), 0x0D), "NaN"),
        (LABELS, idx_bytes(np.zeros(59, np.uint8)), "60 images, but .* 59 labels"),
        (LABELS, gzip.compress(idx_bytes(np.zeros(60, np.uint8)) + b"\0"), "goes on after"),
        (LABELS, idx_bytes(np.full(60, -1, np.int8), 0x09), "label -1"),
        (LABELS, idx_bytes(np.full(60, 0.5, np.float32), 0x0D), "label 0.5"),
        (LABELS, idx_bytes(np.full(60, 0x7F800001, np.int32), 0x0D), "NaN"),  # A signalling one.
        ("t10k-labels-idx1-ubyte", idx_bytes(np.full(15, 3, np.uint8)), "label 3, but"),
        ("t10k-images-idx3-ubyte", idx_bytes(np.zeros((15, 5, 5), np.uint8)), r"size \(5, 5\)"),
        (f"other-{IMAGES}", b"", "expected one data set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, name, content, message):
    write_idx_folder(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bj.InputError, match=message) as raised:
        data.load_idx(tmp_path)
    assert name in str(raised.value)


@pytest.mark.parametrize("name", [IMAGES, "t10k-labels-idx1-ubyte"])
def test_a_missing_file_is_named(tmp_path, name):
    write_idx_folder(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(bj.InputError, match=f"has no {name}"):
        data.load_idx(tmp_path)
