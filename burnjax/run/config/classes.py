"""The keys of `[train]` that concern the classes: which is positive, their weights, a threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from burnjax.core import InputError
from burnjax.core.errors import suggest
from burnjax.data._internal import identity, truth
from burnjax.run.config.schema import Train
from burnjax.run.preprocessing import Preprocessing


def with_class_options(preprocessing: Preprocessing, options: Train) -> Preprocessing:
    classes, is_classifier = preprocessing.classes, preprocessing.task == "classification"
    is_binary = is_classifier and len(classes) == 2
    for key, fits, needs in (
        ("positive_class", is_binary, "two classes"),
        (
            "threshold",
            is_binary or preprocessing.task == "multilabel",
            "two classes, or labels",
        ),
        ("class_weights", is_classifier, "one class a row"),
    ):
        if getattr(options, key) is not None and not fits:
            found = f"{preprocessing.task}, with {len(classes):,} classes"
            raise InputError(f"train.{key} needs {needs}, but this is {found}. Leave it out.")
    positive = preprocessing.positive_class  # That of a stored run.
    if options.positive_class is not None:
        positive = classes[_index("positive_class", options.positive_class, classes)]
    elif is_binary and positive is None:
        positive = _usual_positive(classes, preprocessing.class_counts)
    return preprocessing.replace(
        positive_class=positive,
        class_weights=_weights(options.class_weights, preprocessing),
        threshold=options.threshold,
    )


def _usual_positive(classes: Sequence[str], counts: Sequence[int]) -> str:
    if set(truths := list(map(truth, classes))) == {False, True}:
        return classes[truths.index(True)]
    return classes[int(counts[1] <= counts[0])]


def _weights(given: Any, preprocessing: Preprocessing) -> tuple[float, ...]:
    if given is None:
        return ()
    if given == "balanced":
        if not len(counts := np.array(preprocessing.class_counts)):
            raise InputError(
                "This run stored no class counts, so give train.class_weights by class."
            )
        return tuple((counts.sum() / len(counts) / np.maximum(counts, 1)).tolist())
    weights = {_index("class_weights", x, preprocessing.classes): y for x, y in given.items()}
    return tuple(float(weights.get(index, 1)) for index in range(len(preprocessing.classes)))


def _index(key: str, given: object, classes: Sequence[str]) -> int:
    if given in classes:
        return classes.index(given)
    alike = [name for name in classes if identity(name) == identity(str(given))]
    if len(alike) > 1:
        raise InputError(
            f"train.{key} is {given!r}, which may be any of {alike}. Put it in quotes."
        )
    if alike:
        return classes.index(alike[0])
    raise InputError(f"train.{key} names {given!r}, which is no class. {suggest(given, classes)}")
