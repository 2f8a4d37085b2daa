"""Folders of images, with a folder for each class."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.core.errors import suggest
from burnjax.data.datasets import SPLIT_NAMES, Splits
from burnjax.data.folders import note_of, plain_name, walk
from burnjax.data.vision.bit_depth import Depth
from burnjax.data.vision.images import (
    MAX_PIXELS,
    SUFFIXES,
    ImageDataset,
    ImageInfo,
    Shape,
    common_depth,
    inspect_images,
)

MAX_SIDE = 224

_LAYOUT = "Expected a folder for each class, as in cat/1.png or train/cat/1.png."
_FILLER = re.compile(r"(data)?(set|images?|imgs?|split)$|data$")
_SKIPPED = "Skipped as hidden, empty, stray or not an image"

Classes = dict[str, list[Path]]
Size = int | tuple[int, int] | None


def load_image_folder(
    path: str | PathLike[str],
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
) -> Splits[ImageDataset]:
    """Read an image classification dataset with a folder for each class, as in `cat/1.png`.

    Args:
        path: The folder of the classes, or a folder with `train`, and optionally `valid` and
            `test`, each of which holds classes. Names such as `training_set` count too.
        size: A side, or `(height, width)`, to resize to. By default the most common size of the
            training images, scaled down to at most 224.
        channels: 1 or 3. By default 1 if all training images are grey.

    Returns:
        Splits whose items are `([channels, height, width], int32 label)`. Pixels are uint8, or
        float32 if an image has more than 8 bits: see `ImageDataset`.
    """
    return read_image_folder(Path(path), size, channels)


def read_image_folder(
    root: Path,
    size: Size,
    channels: int | None,
    exact_split_names: bool = False,
    depth: Depth | None = None,
) -> Splits[ImageDataset]:
    """With `exact_split_names`, as in the first release, `training_set` is a class."""
    size = _checked_size(size, channels)
    found, notes = _find_splits(root, exact_split_names)
    classes = tuple(sorted(found.get("train", ())))
    if len(classes) < 2:
        raise InputError(
            f"{root} holds the training classes {list(classes)}, but needs two or more. {_LAYOUT}"
        )
    labelled = {split: _labelled(images, classes) for split, images in found.items()}
    sets, changes = image_datasets(labelled, size, channels, depth)
    return Splits(sets["train"], sets.get("valid"), sets.get("test"), classes, (*notes, *changes))


def image_datasets(
    labelled: Mapping[str, tuple[list[Path], Any]],
    size: Size,
    channels: int | None,
    depth: Depth | None = None,
) -> tuple[dict[str, ImageDataset], list[str]]:
    """Give each split's paths and targets one shape, by default that of the first split."""
    size = _checked_size(size, channels)
    infos = inspect_images([path for paths, _ in labelled.values() for path in paths])
    training = infos[: len(next(iter(labelled.values()))[0])]
    shape = (
        channels or (1 if all(info.is_grey for info in training) else 3),
        *(size or _most_common_size(training)),
    )
    depth = common_depth(infos, depth)
    sets = {name: ImageDataset(paths, shape, y, depth) for name, (paths, y) in labelled.items()}
    return sets, _notes_on_changes(infos, shape, depth)


def load_labelled_images(
    path: str | PathLike[str], classes: Sequence[str], shape: Shape, depth: Depth | None = None
) -> tuple[ImageDataset, tuple[str, ...]]:
    """Return a folder's images, numbered by a model's `classes`, and notes on reading them.

    `shape` is `(channels, height, width)`. Of several splits, this takes test, or else valid.
    """
    _check_shape(shape)
    found, notes = _find_splits(Path(path))
    split = list(found)[-1]
    if len(found) > 1:
        notes.append(f"Of the splits in {path}, read only {split}.")
    labelled = {split: _labelled(found[split], classes)}
    sets, changes = image_datasets(labelled, shape[1:], shape[0], depth)
    return sets[split], (*notes, *changes)


def load_images(
    paths: Iterable[str | PathLike[str]], shape: Shape, *, depth: Depth | None = None
) -> tuple[ImageDataset, tuple[str, ...]]:
    """Read images without labels, as for prediction.

    Args:
        paths: Image files, and folders to search at any depth.
        shape: The `(channels, height, width)` to convert each image to.
        depth: The `depth` of the training set. By default, the least that loses nothing.

    Returns:
        A dataset of images, and messages about what was skipped or converted.
    """
    _check_shape(shape)
    files: list[Path] = []
    skipped: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        files += _find_images(path, skipped) if path.is_dir() else [path]
    sets, changes = image_datasets({"all": (files, None)}, shape[1:], shape[0], depth)
    return sets["all"], (*note_of(_SKIPPED, skipped), *changes)


def _checked_size(size: Size, channels: int | None) -> tuple[int, int] | None:
    size = (size, size) if isinstance(size, int) else size
    _check_shape((1 if channels is None else channels, *((1, 1) if size is None else size)))
    return size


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


def _find_splits(root: Path, exact_names: bool = False) -> tuple[dict[str, Classes], list[str]]:
    """Return each class's files by split, in the order train, valid, test, and notes."""
    skipped: list[Path] = []
    folders = _by_folder(_find_images(root, skipped), len(root.parts), skipped)
    if not folders:
        raise InputError(f"{root} holds images, but none in a folder. {_LAYOUT}")
    depth = len(root.parts) + 1
    named = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    named = named if exact_names else _guessed_splits(folders, named, depth) | named
    # A folder named train that holds nothing but images is the class of railway trains.
    if not any(len(path.parts) > depth + 1 for name in named for path in folders[name]):
        # Splits share their other words, as `seg_train` and `seg_test` do. `test_tube` does not.
        are_alike = len({frozenset(_words(name) - SPLIT_NAMES.keys()) for name in named}) == 1
        if are_alike and len(named) == len(folders) and set(named.values()) != {"train"}:
            raise InputError(f"{root} has images straight in {', '.join(named)}. {_LAYOUT}")
        return {"train": folders}, note_of(_SKIPPED, skipped) + _note_on_level(folders, depth)
    found: dict[str, Classes] = {}
    for split in ("train", "valid", "test"):
        names = [name for name in named if named[name] == split]
        if len(names) > 1:
            raise InputError(
                f"{root} holds {' and '.join(names)}, but expected one {split} folder."
            )
        if names and (classes := _classes_in(folders, names[0], depth, skipped)):
            found[split] = classes
    others = [root / name for name in folders if name not in named]
    return found, note_of(_SKIPPED, skipped) + note_of(
        "Skipped as not train, valid or test", others
    )


def _classes_in(folders: Classes, split: str, depth: int, skipped: list[Path]) -> Classes:
    classes = _by_folder(folders[split], depth, skipped)
    # Unzipping often puts a folder inside another of its name.
    return _by_folder(classes[split], depth + 1, skipped) if list(classes) == [split] else classes


def _guessed_splits(folders: Classes, exact: dict[str, str], depth: int) -> dict[str, str]:
    """Exact names win. Beside `train`, a guess must have no rival, and no class of its own."""
    guesses = {x: y for x, y in _split_folders(folders).items() if y not in exact.values()}
    if (train := next((name for name in exact if exact[name] == "train"), None)) is None:
        return guesses
    classes, splits = _classes_in(folders, train, depth, []).keys(), list(guesses.values())
    return {
        name: split
        for name, split in guesses.items()
        if splits.count(split) == 1 and _classes_in(folders, name, depth, []).keys() <= classes
    }


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return [x for word in words if (x := _FILLER.sub("", word.lower()))]


def _split_folders(names: Iterable[str]) -> dict[str, str]:
    """Find splits such as `training_set` or `seg_test`. A lone `toy_train` is a class."""
    found: dict[str, str] = {}
    is_plain = False
    for name in names:
        words = _words(name)
        if len(splits := {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}) == 1:
            found[name], is_plain = splits.pop(), is_plain or len(words) == 1
    return found if len(set(found.values())) > 1 or (is_plain and len(found) == 1) else {}


def _note_on_level(folders: Classes, depth: int) -> list[str]:
    """Folders that all hold the same folders may be splits or sources, and not the classes."""
    first, *others = (sorted(_by_folder(paths, depth, [])) for paths in folders.values())
    return [
        f"Took {', '.join(list(folders)[:5])} as classes, though each holds the folders "
        f"{', '.join(first[:5])}. If those are the classes, put them in train, valid and test."
    ] * (len(first) > 1 and bool(others) and all(each == first for each in others))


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


def _notes_on_changes(infos: list[ImageInfo], shape: Shape, depth: Depth) -> list[str]:
    channels, height, width = shape
    changes = {
        f"to {height} high and {width} wide": sum(info.size != (height, width) for info in infos),
        "to grey": sum(channels == 1 and not info.is_grey for info in infos),
        "to 8 bits, like the training images": sum(info.depth > depth for info in infos),
    }
    return [
        f"Converted {count:,} of {len(infos):,} images {change}."
        for change, count in changes.items()
        if count
    ]
