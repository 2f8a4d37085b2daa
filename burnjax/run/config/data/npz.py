"""Arrays in NumPy's files."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from burnjax import data
from burnjax.core import InputError
from burnjax.core.dtypes import describe
from burnjax.core.errors import suggest
from burnjax.data._internal import array_classes, class_name, load_npz_inputs, mean_and_std
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData, Unlabelled
from burnjax.run.preprocessing import Preprocessing

_MAX_TOKENS = 2**24
_CHANNELS = (1, 3, 4)


class Npz(DataSection):
    """A NumPy `.npz` file of inputs and targets."""

    path: str = Field(kw_only=True, description="The file.")
    inputs: str | None = Field(
        default=None, description="The array of inputs, if not named as usual."
    )
    targets: str | None = Field(default=None, description="The array of targets, likewise.")
    task: Literal["classification", "regression"] | None = Field(
        default=None, description="By default, whole numbers that repeat are classes."
    )
    pad_token: NonNegativeInt | None = Field(default=None, description="What pads rows of tokens.")
    augment: data.Augmentation | None = Field(default=None, description="Random changes to images.")

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        found = data.load_npz(self.path, inputs=self.inputs, targets=self.targets)
        sets = {name: x for name in ("train", "valid", "test") if (x := getattr(found, name))}
        every_target = np.concatenate([each.arrays[1] for each in sets.values()])
        classes = found.classes or array_classes(every_target, self.task)
        splits = {}
        for name, each in sets.items():
            x = as_images(each.arrays[0]) if requirements.images else _with_columns(each.arrays[0])
            splits[name] = data.ArrayDataset(x, _targets(each.arrays[1], found.classes, classes))
        labels = splits["train"].arrays[1]
        cut = self._validation_split(splits, labels if classes else [0] * len(labels), requirements)
        splits = cut.apply(splits)
        x, y = splits["train"].arrays
        facts: dict[str, Any] = {"input_shape": x.shape[1:], **describe_targets(y, classes)}
        if requirements.tokens:
            facts["pad_token"] = self.pad_token
            facts["vocab_size"] = _count_tokens([each.arrays[0] for each in splits.values()])
        else:
            facts["mean"], facts["std"] = mean_and_std(x, by_column=x.ndim == 2)
        preprocessing = Preprocessing.from_dict(facts)
        notes = [*found.notes, *cut.notes, task_note(preprocessing)]
        white = max_pixel(x) if requirements.images else None
        return PreparedData(splits, preprocessing, [Path(self.path)], notes, max_pixel=white)

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        found = data.load_npz(path, inputs=self.inputs, targets=self.targets)
        name = next(name for name in ("test", "valid", "train") if getattr(found, name))
        x, y = getattr(found, name).arrays
        y = _targets(y, found.classes, preprocessing.classes)
        if y.shape[1:] != preprocessing.target_shape:
            raise InputError(
                f"{path} has targets of shape {y.shape}, but each should be "
                f"{preprocessing.target_shape}."
            )
        notes = [f"Of the splits in {path}, read only {name}."] * (name != "train")
        return data.ArrayDataset(fitted(path, x, preprocessing), y), [*found.notes, *notes]

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        return read_array(path, preprocessing, self.inputs)


def max_pixel(images: NDArray[Any]) -> int | None:
    """Return the value of white, if the images follow one of the two conventions."""
    white = 1 if (brightest := images.max()) <= 1 else 255
    is_spanned = images.dtype == np.uint8 or (images.min() >= 0 and white / 4 < brightest <= white)
    return white if is_spanned else None


def read_array(path: Path, preprocessing: Preprocessing, name: str | None = None) -> Unlabelled:
    x = fitted(path, load_npz_inputs(path, inputs=name), preprocessing)
    return Unlabelled(x, {"input": [str(path)] * len(x), "row": range(len(x))})


def fitted(path: Path | str, x: NDArray[Any], preprocessing: Preprocessing) -> NDArray[Any]:
    readings = (x, _with_columns(x), as_images(x), x[None], as_images(x[None]))
    rows = next((each for each in readings if each.shape[1:] == preprocessing.input_shape), None)
    if rows is None:
        raise InputError(
            f"{path} holds inputs of shape {x.shape}, but the model takes rows of "
            f"{preprocessing.input_shape}."
        )
    if preprocessing.vocab_size is not None and _count_tokens([rows]) > preprocessing.vocab_size:
        raise InputError(
            f"{path} holds the token {x.max()}, but the model has {preprocessing.vocab_size}."
        )
    if preprocessing.bit_depth == 16 and rows.dtype == np.uint16:  # As an image file's are read.
        return np.asarray(rows / np.float32(257))
    return rows


def _with_columns(x: NDArray[Any]) -> NDArray[Any]:
    return x[:, None] if x.ndim == 1 else x


def as_images(x: NDArray[Any]) -> NDArray[Any]:
    """Put the channels first, where they are missing or plainly last."""
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        return x.transpose(0, 3, 1, 2)
    return x[:, None] if x.ndim == 3 else x


def _count_tokens(arrays: list[NDArray[Any]]) -> int:
    for x in arrays:
        if x.dtype.kind not in "iu" or x.ndim != 2 or not 0 <= x.min() <= x.max() < _MAX_TOKENS:
            raise InputError(
                f"The inputs are {describe(x)} from {x.min()} to {x.max()}, but the model takes "
                f"[rows, steps] integer tokens from 0 to {_MAX_TOKENS - 1:,}."
            )
    return max(int(x.max()) for x in arrays) + 1


def _targets(y: NDArray[Any], own_names: Sequence[str], classes: Sequence[str]) -> NDArray[Any]:
    """Number the targets by `classes`, if there are any. Numbers may stand for `own_names`."""
    if not classes:
        return y
    values, places = np.unique(y.reshape(len(y), -1)[:, 0], return_inverse=True)
    numbers = {name: number for number, name in enumerate(classes)}
    names = [own_names[value] if own_names else class_name(value) for value in values.tolist()]
    for name in names:
        if name not in numbers:
            raise InputError(f"The model has no class {name!r}. {suggest(name, classes)}")
    return np.asarray(np.array([numbers[name] for name in names])[places], np.int32)


def describe_targets(y: NDArray[Any], classes: Sequence[str]) -> dict[str, Any]:
    if classes:
        return {"task": "classification", "classes": classes}
    mean, std = mean_and_std(y, by_column=y.ndim > 1)
    scaling = {"target_mean": mean, "target_std": std}
    return {"task": "regression", "target_shape": y.shape[1:], **scaling}


def task_note(preprocessing: Preprocessing) -> str:
    task = preprocessing.task.capitalize()
    return f"{task}, from inputs of shape {preprocessing.input_shape}. data.task overrules this."
