"""What a score is to be read against: the classes, and a model that ignores its inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import data
from burnjax._utils.logging import logger
from burnjax.data._internal import listed, show
from burnjax.run.config.types import Toml
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import task_of


def targets_of(dataset: Any) -> NDArray[Any] | None:
    """Return what a dataset has to predict, if that needs no reading of its inputs."""
    if isinstance(dataset, data.SelectionDataset):
        whole = targets_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices, np.intp)]
    if type(dataset) is data.ArrayDataset:
        return dataset.arrays[-1]
    for name in ("targets", "labels", "tokens"):
        if isinstance(found := getattr(dataset, name, None), np.ndarray):
            return found
    return None


def class_counts(targets: NDArray[Any], classes: int) -> tuple[int, ...]:
    if targets.ndim > 1:
        return tuple(targets.sum(0).tolist())
    return tuple(np.bincount(targets.astype(np.intp), minlength=classes).tolist())


def class_notes(preprocessing: Preprocessing) -> list[str]:
    classes, counts = preprocessing.classes, preprocessing.class_counts
    if not counts:
        return []
    sizes = listed((f"{show(x)} ({n:,})" for x, n in zip(classes, counts, strict=True)), 20)
    notes = [f"{len(classes):,} classes, with their training rows: {sizes}."]
    if absent := [show(x) for x, count in zip(classes, counts, strict=True) if not count]:
        notes.append(f"These classes are only in held-out rows: {listed(absent)}.")
    return notes


def positive_note(preprocessing: Preprocessing) -> list[str]:
    if preprocessing.positive_class is None:
        return []
    return [
        f"The positive class, which precision, recall and F-scores are of, is "
        f"{preprocessing.positive_class!r}. train.positive_class sets it."
    ]


def against_baseline(
    preprocessing: Preprocessing,
    targets: Mapping[str, Any],
    split: str,
    scores: Toml,
    initial: Toml | None = None,
) -> Toml:
    """Log the baseline's scores on a split beside the model's, and return the summary's keys."""
    task, summary = task_of(preprocessing), dict[str, Any]()
    if preprocessing.positive_class is not None:
        summary["positive_class"] = preprocessing.positive_class
    baseline, what = initial or {}, "the initial model"
    if not initial and targets["train"] is not None and targets[split] is not None:
        baseline, what = task.baseline(targets["train"], targets[split]), task.baseline_name
    if baseline := {name: x for name, x in baseline.items() if scores.get(name) is not None}:
        both = (f"{name} {scores[name]:.4g} against {x:.4g}" for name, x in baseline.items())
        logger.info(f"On {split}, beside a baseline of {what}: {', '.join(both)}.")
        summary["baseline"] = {"split": split, **baseline}
    return summary
