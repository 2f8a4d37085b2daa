"""Folders of IDX files, the format of MNIST.

A file is two zero bytes, a type code, a rank, one big-endian uint32 a dim, and then the values.
"""

import gzip
import io
import math
import re
import struct
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.files import max_expanded_bytes, parse_errors, too_large
from burnjax.core import InputError
from burnjax.data.datasets import ArrayDataset, LabelledImages
from burnjax.data.task_inference import MAX_CLASSES

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?!\.)(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?"
)
_CHUNK_BYTES = 2**24
_COPY_AGAIN = "Copy or download it again."


def load_idx(path: str | PathLike[str]) -> LabelledImages:
    """Read a folder of MNIST-style files, gzipped or not.

    It holds `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, and optionally the same two
    for `t10k` or `test`. The classes are the numbers up to the largest training label.
    """
    folder = Path(path)
    files = _find_files(folder)
    train = _read_set(folder, files, "train")
    classes = int(train.arrays[1].max()) + 1
    test = _read_set(folder, files, "t10k") if any(part == "t10k" for part, _ in files) else None
    if test is not None:
        images, labels = test.arrays
        if images.shape[2:] != train.arrays[0].shape[2:]:
            raise InputError(
                f"{files['t10k', 'images']} holds images of size {images.shape[2:]}, but the "
                f"training images are {train.arrays[0].shape[2:]}. Use files from one data set."
            )
        if labels.max() >= classes:
            raise InputError(
                f"{files['t10k', 'labels']} holds the label {labels.max()}, but the training "
                f"labels end at {classes - 1}. Use files from one data set."
            )
    return LabelledImages(train, test, tuple(map(str, range(classes))))


def _find_files(folder: Path) -> dict[tuple[str, str], Path]:
    try:
        paths = sorted(folder.iterdir())  # A file sorts before its gzipped twin, and so wins.
    except OSError as error:
        raise InputError(
            f"Cannot open {folder}: {error.strerror}. Expected a folder of IDX files."
        ) from None
    files: dict[tuple[str, str], Path] = {}
    for path in paths:
        if (match := _NAME.fullmatch(path.name.lower())) and not path.is_dir():
            first = files.setdefault((match[1].replace("test", "t10k"), match[2]), path)
            if _plain_name(first) != _plain_name(path):
                raise InputError(
                    f"{folder} holds both {first.name} and {path.name}, but expected one data "
                    "set. Give each a folder of its own."
                )
    return files


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").replace(".", "-")


def _read_set(folder: Path, files: dict[tuple[str, str], Path], part: str) -> ArrayDataset:
    for content, rank in (("images", 3), ("labels", 1)):
        if (part, content) not in files:
            raise InputError(
                f"{folder} has no {part}-{content}-idx{rank}-ubyte, gzipped or not. "
                "Add it, or give the folder that holds it."
            )
    image_file, label_file = files[part, "images"], files[part, "labels"]
    images, labels = _read_array(image_file, rank=3), _read_array(label_file, rank=1)
    if len(images) != len(labels):
        raise InputError(
            f"{image_file} holds {len(images)} images, but {label_file.name} holds {len(labels)} "
            "labels. Use files from one data set."
        )
    for file, values, name in ((image_file, images, "pixels"), (label_file, labels, "labels")):
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"{file} holds NaN or infinite {name}, but expected finite ones.")
    if (wrong := ~np.isin(labels, np.arange(MAX_CLASSES))).any():
        raise InputError(
            f"{label_file} holds the label {labels[wrong][0]}, but expected whole numbers from 0 "
            f"to {MAX_CLASSES - 1}."
        )
    return ArrayDataset(images[:, None], labels.astype(np.int32))


def _read_array(path: Path, rank: int) -> NDArray[Any]:
    with parse_errors(path, "an IDX file"), path.open("rb") as file:
        return _parse(gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file, path, rank)


def _parse(stream: io.BufferedIOBase, path: Path, rank: int) -> NDArray[Any]:
    magic = _read_exactly(stream, 4, path, "its header")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        raise InputError(
            f"{path} is not an IDX file: it starts with {bytes(magic)!r}, but expected two zero "
            f"bytes and a type code. {_COPY_AGAIN}"
        )
    if magic[3] != rank:
        raise InputError(
            f"{path} holds an array of rank {magic[3]}, but expected rank {rank}. Images are "
            "(count, height, width) and labels are (count,)."
        )
    shape = struct.unpack(f">{rank}I", _read_exactly(stream, 4 * rank, path, "its shape"))
    if 0 in shape:
        raise InputError(f"{path} holds an empty array of shape {shape}, but expected some data.")
    dtype = np.dtype(_DTYPES[magic[2]])
    values = _read_exactly(stream, math.prod(shape) * dtype.itemsize, path, f"shape {shape}")
    if stream.read(1):
        raise InputError(f"{path} goes on after the {shape} values that it declares. {_COPY_AGAIN}")
    return np.frombuffer(values, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_exactly(stream: io.BufferedIOBase, size: int, path: Path, purpose: str) -> bytearray:
    """Read in chunks, so that a header which claims terabytes allocates nothing."""
    data = bytearray()
    while len(data) < size:
        if not (chunk := stream.read(min(size - len(data), _CHUNK_BYTES))):
            raise InputError(
                f"{path} is truncated: expected {size:,} bytes for {purpose}, but found "
                f"{len(data):,}. {_COPY_AGAIN}"
            )
        data += chunk
        if len(data) > max_expanded_bytes(path):
            raise too_large(path)
    return data
