"""Data from a function of the user's."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
from pydantic import Field

from burnjax import data
from burnjax.core import InputError
from burnjax.data._internal import dataset_classes
from burnjax.run import plugins
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData, Unlabelled
from burnjax.run.config.data.item_digests import sample_digest, split_digests
from burnjax.run.config.data.npz import describe_targets, read_array, task_note
from burnjax.run.preprocessing import Preprocessing

_SPLITS = ("train", "valid", "test")


class Custom(DataSection):
    """A function that returns a dataset, or a dict of `train`, `valid` and `test`.

    It gets any other keys of the table, and `seed` if it names that. Its inputs are not scaled.
    """

    model_config = pydantic.ConfigDict(extra="allow")

    kind: str = Field(kw_only=True, description="The function, as `package.module:function`.")
    task: Literal["classification", "regression", "custom"] | None = Field(
        default=None,
        description="By default, items `(inputs, target)` with an integer target are classes, and "
        "other pairs a regression. With `custom`, batches reach `train.loss` as they are.",
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        sets, names = self._load(self.model_extra or {}, requirements.seed)
        checks = split_digests(sets)
        first, strata = sets["train"][0], np.zeros(len(sets["train"]), int)
        is_pair = isinstance(first, tuple) and len(first) == 2 and hasattr(first[0], "shape")
        if requirements.predicts_tokens or self.task == "custom" or not is_pair:
            preprocessing = Preprocessing(
                "language_modelling" if requirements.predicts_tokens else "custom"
            )
            cut = self._validation_split(sets, strata, requirements)
            splits = cut.apply(sets)
            sizes = [np.array(list(map(len, sets.values())))]
            items, unknown = sample_digest(sizes, sets), dict.fromkeys(splits)
            return PreparedData(
                splits, preprocessing, sizes, cut.notes, items, unknown, checks=checks
            )
        targets = {name: self._targets(dataset) for name, dataset in sets.items()}
        every_target = np.concatenate(list(targets.values()))
        classes = dataset_classes(every_target, self.task, names, self.kind)
        strata = targets["train"] if classes else strata
        cut = self._validation_split(sets, strata, requirements)
        splits = cut.apply(sets)
        y = targets["train"] if classes else self._targets(splits["train"])
        facts = {"input_shape": tuple(first[0].shape), **describe_targets(y, classes)}
        preprocessing = Preprocessing.from_dict(facts)
        contents, notes = list(targets.values()), [*cut.notes, task_note(preprocessing)]
        labels = {name: data.ArrayDataset(each) for name, each in targets.items()}
        labels = cut.apply(labels)
        targets = {name: each.arrays[0] for name, each in labels.items()}
        items = sample_digest(contents, sets)
        return PreparedData(splits, preprocessing, contents, notes, items, targets, checks=checks)

    def _load(self, options: Mapping[str, Any], seed: int) -> tuple[dict[str, Any], Sequence[str]]:
        found = plugins.call("data.kind", self.kind, options, {"seed": seed})
        sets: dict[str, Any]
        if isinstance(found, data.Splits | data.LabelledImages):
            sets = {name: getattr(found, name, None) for name in _SPLITS}
        else:
            sets = dict(found) if isinstance(found, Mapping) else {"train": found}
        sets = {name: dataset for name, dataset in sets.items() if dataset is not None}
        are_datasets = all(
            hasattr(x, "__len__") and not isinstance(x, tuple) for x in sets.values()
        )
        if not (are_datasets and sets.keys() <= {*_SPLITS} and len(sets.get("train", ()))):
            raise InputError(
                f"{self.kind} returned {found!r:.80}, but expected a dataset with items, such as "
                "data.ArrayDataset(inputs, targets), or a dict of them: train, valid and test."
            )
        names = getattr(found, "classes", None) or getattr(sets["train"], "classes", ())
        return sets, [str(name) for name in names]

    def _targets(self, dataset: Any) -> Any:
        if isinstance(listed := getattr(dataset, "targets", None), list | np.ndarray):
            return np.asarray(listed)  # As torchvision's have it, which spares reading the inputs.
        loader = data.DataLoader(dataset, 256, workers=self.workers)
        return np.concatenate([targets for _, targets in loader])

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        sets, _ = self._load({**(self.model_extra or {}), "path": str(path)}, seed=0)
        name = next(name for name in reversed(_SPLITS) if name in sets)
        return sets[name], [f"Of the splits in {path}, read only {name}."] * (len(sets) > 1)

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        return read_array(path, preprocessing)
