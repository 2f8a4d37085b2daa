"""Images: well-known sets, IDX files, and folders of image files."""

import abc
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from burnjax import data
from burnjax.core import InputError
from burnjax.data._internal import load_labelled_images, mean_and_std, read_image_folder
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData, Unlabelled
from burnjax.run.config.data.npz import max_pixel, read_array
from burnjax.run.preprocessing import Preprocessing

_IMAGES_MEASURED = 1024


class Images(DataSection):
    augment: data.Augmentation | None = Field(default=None, description="Random changes to images.")

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        shape: Any = preprocessing.input_shape
        images, notes = load_labelled_images(
            path, preprocessing.classes, shape, preprocessing.bit_depth
        )
        return processed(images, preprocessing.image_processor), notes

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        if path.suffix.lower() in (".npy", ".npz"):
            return read_array(path, preprocessing)
        shape: Any = preprocessing.input_shape
        images, notes = data.load_images([path], shape, depth=preprocessing.bit_depth)
        images = processed(images, preprocessing.image_processor)
        return Unlabelled(images, {"input": list(map(str, images.paths))}, notes)


def processed(images: Any, processor: dict[str, Any] | None) -> Any:
    """Let a model's own processor resize and crop a dataset's images, if there is one."""
    if images is None or processor is None:
        return images
    decode = data.ImageProcessor(processor)._pixels
    return data.ImageDataset(images.paths, images.shape, images.labels, images.depth, decode)


def pixel_facts(images: Any) -> dict[str, Any]:
    """Measure an array of images, or some of a dataset's."""
    images = images if isinstance(images, np.ndarray) else _sample(images)
    mean, std = mean_and_std(images)
    return {"input_shape": images.shape[1:], "mean": mean, "std": std}


def max_pixel_of(images: data.ImageDataset) -> int | None:
    """A sensor's 12 bits in a file of 16 would be nearly black to a pretrained model."""
    return 255 if images.depth == 8 else max_pixel(_sample(images))


def _sample(images: Any) -> Any:
    chosen = np.unique(np.linspace(0, len(images) - 1, _IMAGES_MEASURED).astype(int))
    return np.array([images[index][0] for index in chosen])


def _preprocessing_of(images: Any, classes: Sequence[str]) -> Preprocessing:
    return Preprocessing("classification", classes=tuple(classes), **pixel_facts(images))


class InMemory(Images):
    @abc.abstractmethod
    def load(self) -> data.LabelledImages: ...

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        images = self.load()
        sets = {"train": images.train, "test": images.test}
        cut = self._validation_split(sets, images.train.arrays[1], requirements)
        splits = cut.apply(sets)
        contents = [array for each in sets.values() if each for array in each.arrays]
        pixels = splits["train"].arrays[0]
        preprocessing = _preprocessing_of(pixels, images.classes)
        return PreparedData(
            splits, preprocessing, contents, cut.notes, max_pixel=self._max_pixel(pixels)
        )

    def _max_pixel(self, images: Any) -> int | None:
        return max_pixel(images)

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        if not any(path.glob("*idx3*")):
            return super().read_labelled(path, preprocessing, given)
        found = data.load_idx(path)
        dataset = found.test or found.train
        shape = dataset.arrays[0].shape[1:]
        if shape != preprocessing.input_shape or len(found.classes) > len(preprocessing.classes):
            raise InputError(
                f"{path} holds images of {shape} in {len(found.classes)} classes, but the model "
                f"has {preprocessing.input_shape} and {len(preprocessing.classes)}."
            )
        return dataset, [f"Of the splits in {path}, read only test."] * (found.test is not None)


class Digits(InMemory):
    """1,797 images of 8x8 that ship with burnjax. A fixed fifth of each class is the test set."""

    def load(self) -> data.LabelledImages:
        return data.load_digits()

    def _max_pixel(self, images: Any) -> int:
        return 16


class Idx(InMemory):
    """A folder with `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, gzipped or not.

    The same for `t10k` or `test` are the test set. Labels run from 0 to at most 99,999.
    """

    path: str = Field(kw_only=True, description="The folder.")

    def load(self) -> data.LabelledImages:
        return data.load_idx(self.path)


class Mnist(InMemory):
    """By default a download, checked by SHA-256, into the user's cache or `$BURNJAX_CACHE`."""

    path: str | None = Field(default=None, description="A folder with the four IDX files.")

    def load(self) -> data.LabelledImages:
        return data.load_mnist(self.path)


class FashionMnist(Mnist):
    """Like `mnist`, but Debian's `dataset-fashion-mnist` is used where it is installed."""

    def load(self) -> data.LabelledImages:
        return data.load_fashion_mnist(self.path)


class ImageFiles(Images):
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        default=None,
        description="A side, or height and width, to which each whole image is resized. By "
        "default, that of a pretrained model which takes only one, or the commonest, up to 224. "
        "DINOv2's own processor resizes and crops, unless this is set or `channels` is 1.",
    )
    channels: Literal[1, 3] | None = Field(
        default=None, description="By default, 1 if all are grey."
    )

    def _processor(self, requirements: DataRequirements) -> dict[str, Any] | None:
        if requirements.stored is not None:
            return requirements.stored.image_processor
        source, is_free = requirements.pretrained, self.size is None and self.channels != 1
        if source is None or not (source.family._uses_image_processor and is_free):
            return None
        return source.files.image_processor() or None

    def _shape_options(self, requirements: DataRequirements) -> dict[str, Any]:
        if processor := self._processor(requirements):
            shape = data.ImageProcessor(processor)._shape
            return {"size": shape[1:], "channels": shape[0], "depth": 8}
        channels, *size = requirements.image_shape or (None,)
        return {
            "size": self.size or tuple(size) or None,
            "channels": self.channels or channels,
            "depth": requirements.stored and requirements.stored.bit_depth,
        }


class ImageFolder(ImageFiles):
    """A folder for each class, with or without `train`, `valid` and `test` folders above."""

    path: str = Field(kw_only=True, description="The top folder.")

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        is_exact = requirements.stored is not None and requirements.stored.exact_split_names
        options = self._shape_options(requirements)
        found = read_image_folder(Path(self.path), **options, exact_split_names=is_exact)
        processor, names = self._processor(requirements), ("train", "valid", "test")
        sets = {name: processed(getattr(found, name), processor) for name in names}
        cut = self._validation_split(sets, found.train.labels, requirements)
        splits = cut.apply(sets)
        preprocessing = _preprocessing_of(splits["train"], found.classes)
        preprocessing = preprocessing.replace(
            bit_depth=found.train.depth, image_processor=processor
        )
        contents = [x for each in sets.values() if each for x in (each.labels, *each.paths)]
        note = f"The images have the shape {preprocessing.input_shape}."
        return PreparedData(
            splits,
            preprocessing,
            contents,
            [*found.notes, *cut.notes, note],
            max_pixel=max_pixel_of(found.train),
        )
