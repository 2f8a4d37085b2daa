"""Folders of images, with a folder for each class."""

import math
import statistics
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.core.errors import suggest
from burnjax.data.datasets import SPLIT_NAMES, Splits
from burnjax.data.folders import note_of, plain_name, walk
from burnjax.data.vision.images import (
    MAX_PIXELS,
    SUFFIXES,
    ImageDataset,
    ImageInfo,
    Shape,
    inspect_images,
)

MAX_SIDE = 224

_LAYOUT = "Expected a folder for each class, as in cat/1.png or train/cat/1.png."
_SKIPPED = "Skipped as hidden, empty, stray or not an image"

Classes = dict[str, list[Path]]


def load_image_folder(
    path: str | PathLike[str],
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
) -> Splits[ImageDataset]:
    """Read an image classification dataset with a folder for each class, as in `cat/1.png`.

    Args:
        path: The folder of the classes, or a folder with `train`, and optionally `valid` and
            `test`, each of which holds classes.
        size: A side, or `(height, width)`, to resize to. By default the most common size of the
            training images, scaled down to at most 224.
        channels: 1 or 3. By default 1 if all training images are grey.

    Returns:
        Splits whose items are `(uint8 [channels, height, width], int32 label)`.
    """
    size = (size, size) if isinstance(size, int) else size
    _check_shape((1 if channels is None else channels, *((1, 1) if size is None else size)))
    root = Path(path)
    found, notes = _find_splits(root)
    classes = tuple(sorted(found.get("train", ())))
    if len(classes) < 2:
        raise InputError(
            f"{root} holds the training classes {list(classes)}, but needs two or more. {_LAYOUT}"
        )
    labelled = {split: _labelled(images, classes) for split, images in found.items()}
    infos = inspect_images([path for paths, _ in labelled.values() for path in paths])
    training = infos[: len(labelled["train"][0])]
    shape = (
        channels or (1 if all(info.is_grey for info in training) else 3),
        *(size or _most_common_size(training)),
    )
    sets = {
        split: ImageDataset(paths, shape, labels) for split, (paths, labels) in labelled.items()
    }
    notes += _notes_on_changes(infos, shape)
    return Splits(sets["train"], sets.get("valid"), sets.get("test"), classes, tuple(notes))


def load_labelled_images(
    path: str | PathLike[str], classes: Sequence[str], shape: Shape
) -> tuple[ImageDataset, tuple[str, ...]]:
    """Return a folder's images, numbered by a model's `classes`, and notes on reading them.

    `shape` is `(channels, height, width)`. Of several splits, this takes test, or else valid.
    """
    _check_shape(shape)
    found, notes = _find_splits(Path(path))
    split = list(found)[-1]
    if len(found) > 1:
        notes.append(f"Of the splits in {path}, read only {split}.")
    paths, labels = _labelled(found[split], classes)
    notes += _notes_on_changes(inspect_images(paths), shape)
    return ImageDataset(paths, shape, labels), tuple(notes)


def load_images(
    paths: Iterable[str | PathLike[str]], shape: Shape
) -> tuple[ImageDataset, tuple[str, ...]]:
    """Read images without labels, as for prediction.

    Args:
        paths: Image files, and folders to search at any depth.
        shape: The `(channels, height, width)` to convert each image to.

    Returns:
        A dataset of uint8 images, and messages about what was skipped or converted.
    """
    _check_shape(shape)
    files: list[Path] = []
    skipped: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        files += _find_images(path, skipped) if path.is_dir() else [path]
    notes = note_of(_SKIPPED, skipped) + _notes_on_changes(inspect_images(files), shape)
    return ImageDataset(files, shape), tuple(notes)


def _check_shape(shape: Shape) -> None:
    channels, *size = shape
    if channels not in (1, 3):
        raise InputError(f"Got {channels} channels for images, but expected 1 or 3.")
    if len(size) != 2 or min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"Got the image size {size}, but expected a height and a width of at least 1, and at "
            f"most {MAX_PIXELS:,} pixels."
        )


def _find_images(folder: Path, skipped: list[Path]) -> list[Path]:
    images: list[Path] = []
    for path in walk(folder, skipped):
        (images if path.suffix.lower() in SUFFIXES else skipped).append(path)
    if not images:
        raise InputError(f"{folder} holds no images. Expected files named {', '.join(SUFFIXES)}.")
    return images


def _find_splits(root: Path) -> tuple[dict[str, Classes], list[str]]:
    """Return each class's files by split, in the order train, valid, test, and notes."""
    skipped: list[Path] = []
    folders = _by_folder(_find_images(root, skipped), len(root.parts), skipped)
    if not folders:
        raise InputError(f"{root} holds images, but none in a folder. {_LAYOUT}")
    depth = len(root.parts) + 1
    named = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    # A folder named train that holds nothing but images is the class of railway trains.
    if not any(len(path.parts) > depth + 1 for name in named for path in folders[name]):
        if len(named) == len(folders) and set(named.values()) != {"train"}:
            raise InputError(f"{root} has images straight in {', '.join(named)}. {_LAYOUT}")
        return {"train": folders}, note_of(_SKIPPED, skipped)
    found: dict[str, Classes] = {}
    for split in ("train", "valid", "test"):
        names = [name for name in named if named[name] == split]
        if len(names) > 1:
            raise InputError(
                f"{root} holds {' and '.join(names)}, but expected one {split} folder."
            )
        if names and (classes := _by_folder(folders[names[0]], depth, skipped)):
            found[split] = classes
    others = [root / name for name in folders if name not in named]
    return found, note_of(_SKIPPED, skipped) + note_of(
        "Skipped as not train, valid or test", others
    )


def _by_folder(paths: list[Path], depth: int, skipped: list[Path]) -> Classes:
    """Group files by the folder at this depth of their paths. Those without one are skipped."""
    groups: Classes = {}
    for path in paths:
        if len(path.parts) > depth + 1:
            groups.setdefault(plain_name(path.parts[depth]), []).append(path)
        else:
            skipped.append(path)
    return groups


def _labelled(images: Classes, classes: Sequence[str]) -> tuple[list[Path], NDArray[np.int32]]:
    numbers = {name: number for number, name in enumerate(classes)}
    for name, paths in images.items():
        if name not in numbers:
            raise InputError(
                f"{paths[0]} is in the class {name!r}, which the training images lack. Rename or "
                f"remove its folder. {suggest(name, classes)}"
            )
    labels = [numbers[name] for name, paths in images.items() for _ in paths]
    return [path for paths in images.values() for path in paths], np.array(labels, np.int32)


def _most_common_size(infos: list[ImageInfo]) -> tuple[int, int]:
    # Where all sizes differ they all tie, and the middle one is the most typical.
    sizes = sorted(statistics.multimode(info.size for info in infos), key=math.prod)
    height, width = sizes[len(sizes) // 2]
    scale = min(1, MAX_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _notes_on_changes(infos: list[ImageInfo], shape: Shape) -> list[str]:
    channels, height, width = shape
    changes = {
        f"to {height} high and {width} wide": sum(info.size != (height, width) for info in infos),
        "to grey": sum(channels == 1 and not info.is_grey for info in infos),
    }
    return [
        f"Converted {count:,} of {len(infos):,} images {change}."
        for change, count in changes.items()
        if count
    ]
