"""What every kind of data offers."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt

from burnjax import data
from burnjax.core import Config, InputError
from burnjax.core.config import FractionBelowOne
from burnjax.data._internal import array_groups, duplicates_note, file_groups, grouped_split
from burnjax.models._internal import Pretrained
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import DataFingerprint, digest
from burnjax.run.tasks import task_of


@dataclasses.dataclass(frozen=True)
class DataRequirements:
    """What the rest of the config asks of the data."""

    seed: int
    images: bool = False
    tokens: bool = False
    predicts_tokens: bool = False
    max_length: int | None = None
    tokenizer: data.Tokenizer | None = None  # That of a pretrained model.
    image_shape: tuple[int, int, int] | None = None  # Likewise, if it takes only one.
    stored: Preprocessing | None = None  # That of a run that has begun, which stays as it is.
    context: int | None = None  # The most tokens that a pretrained model was made for.
    new_tokens: int = 0  # The room that a prompt must leave for its completion.
    devices: int = 1
    pretrained: Pretrained | None = None

    @property
    def plain_split(self) -> bool:
        return self.stored is not None and self.stored.plain_split


@dataclasses.dataclass(frozen=True)
class PreparedData:
    splits: dict[str, Any]  # Those of train, valid and test that have items.
    preprocessing: Preprocessing
    contents: Sequence[Any]  # The files and arrays that make up its fingerprint.
    notes: Sequence[str] = ()
    items_digest: str | None = None  # Where `contents` can stay the same while the items change.
    targets: Mapping[str, Any] | None = None  # Of each split, where only reading it gave them.
    max_pixel: int | None = None  # White, if the inputs are images and that is known.
    checks: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of a function's data.

    def fingerprint(self) -> DataFingerprint:
        return DataFingerprint(digest(self.contents), self.items_digest, self.checks)


@dataclasses.dataclass(frozen=True)
class Unlabelled:
    dataset: Any
    origins: dict[str, Sequence[Any]]  # Columns that say where each item came from.
    notes: Sequence[str] = ()
    kept: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)  # A table's own.


class ValidationSplit(NamedTuple):
    rows: Sequence[Any] = ()  # Of train and valid, unless the data has its own validation split.
    notes: Sequence[str] = ()

    def apply(self, sets: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of train, valid and test that have items."""
        parts = (_selected(sets["train"], indices) for indices in self.rows)
        sets = {**sets, **dict(zip(("train", "valid"), parts, strict=False))}
        names = [name for name in ("train", "valid", "test") if sets.get(name) is not None]
        return {name: sets[name] for name in names if len(sets[name])}


class DataSection(Config):
    # For fine-tuning all the weights, and for LoRA, in place of the family's.
    learning_rates: ClassVar[tuple[float, float] | None] = None

    valid_fraction: FractionBelowOne = Field(
        default=0.1, description="The share held out for validation, if the data has no such split."
    )
    workers: NonNegativeInt = Field(default=0, description="Further threads that read batches.")

    @abc.abstractmethod
    def prepare(self, requirements: DataRequirements) -> PreparedData: ...

    @abc.abstractmethod
    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        """Return a dataset to score, and notes. `given` are the keys that were set for it."""

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        raise InputError("This run is a language model, which predicts with burnjax generate.")

    def resolved(self, preprocessing: Preprocessing) -> Self:
        """Fill in the defaults that other tables decide, which may read otherwise once resolved."""
        return self

    def loader(
        self, dataset: Any, preprocessing: Preprocessing, batch_size: int, seed: int | None = None
    ) -> data.DataLoader:
        """With a `seed`, the loader is for training."""
        augment = getattr(self, "augment", None) if seed is not None else None
        return data.DataLoader(
            dataset,
            batch_size,
            shuffle=seed is not None,
            seed=seed or 0,
            transform=task_of(preprocessing).prepare_batch,
            augment=augment,
            workers=self.workers,
        )

    def _validation_split(
        self, sets: Mapping[str, Any], strata: Any, requirements: DataRequirements
    ) -> ValidationSplit:
        """Hold out a part of each stratum, with duplicates on one side, or a series' end."""
        whole, fraction, seed = sets["train"], self.valid_fraction, requirements.seed
        if sets.get("valid") is not None:
            return ValidationSplit()
        if requirements.plain_split or not fraction:
            return ValidationSplit(data.stratified_split(strata, fraction, seed))
        if (overlap := _overlap(whole)) is not None:
            start = len(whole) - round(fraction * len(whole))
            if start <= overlap:
                raise InputError(
                    f"The data has {len(whole):,} windows, too few to validate on some that "
                    "overlap none in training. Lower data.valid_fraction, or shorten the windows."
                )
            rows = np.arange(start - overlap), np.arange(start, len(whole))
            return ValidationSplit(rows, ["The last windows are held out for validation."])
        groups = None
        if isinstance(whole, data.ArrayDataset):
            groups = array_groups(whole.arrays[:-1] or whole.arrays)  # The last is the target.
        elif isinstance(whole, data.ImageDataset):
            groups = file_groups(whole.paths)
        rows = grouped_split(strata, groups, fraction, seed)
        return ValidationSplit(rows, duplicates_note(groups))


def _overlap(dataset: Any) -> int | None:
    """For windows over a series, return how many later ones share items with each."""
    while isinstance(dataset, data.MapperDataset):
        dataset = dataset.dataset
    return (
        (dataset.size - 1) // dataset.stride if isinstance(dataset, data.WindowsDataset) else None
    )


def _selected(dataset: Any, indices: Any) -> Any:
    if type(dataset) is data.ArrayDataset:
        return data.ArrayDataset(*dataset[indices])
    return data.SelectionDataset(dataset, indices)
