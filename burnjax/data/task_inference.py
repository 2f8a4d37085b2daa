"""Whether numeric targets are class labels or regression targets, and the limit on classes.

The evidence differs by source. A table's cells have no dtype, so only a few small integers are
taken for labels. An array's integer dtype suggests labels, and a user's dataset means it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.core.dtypes import describe

MAX_CLASSES = 100_000

_MAX_CLASSES_WITHOUT_INT_DTYPE = 20
_MAX_LABEL_IN_A_TABLE = 100


def is_label_column(values: NDArray[np.float64], rows: int) -> bool:
    """Whether the distinct `values` of a table's numeric column are class labels."""
    are_small = _are_whole(values) and np.abs(values).max() <= _MAX_LABEL_IN_A_TABLE
    max_classes = _MAX_CLASSES_WITHOUT_INT_DTYPE if are_small else 2
    return _are_few(values, max_classes, rows, min_rows_per_class=2)


def array_classes(targets: NDArray[Any], task: str | None) -> tuple[str, ...]:
    """Return the class names for `[rows, ...]` targets, or none for regression.

    `task` is `"classification"`, `"regression"`, or None to infer it.
    """
    if task == "regression":
        return ()
    values = np.unique(targets)
    max_classes = _MAX_CLASSES_WITHOUT_INT_DTYPE if targets.dtype.kind == "f" else MAX_CLASSES
    if task is None and not (
        targets.size == len(targets)
        and _are_few(values, max_classes, len(targets), min_rows_per_class=4)
        and _are_whole(values)
    ):
        return ()
    _check_labels(targets)
    return tuple(map(class_name, values.tolist()))


def dataset_classes(
    targets: NDArray[Any], task: str | None, names: Sequence[str], source: str
) -> tuple[str, ...]:
    """Return the class names for the targets of a user's dataset, or none for regression.

    Labels reach the loss as they are, so they must count from 0. `names` are the dataset's own
    class names, if it has any, and `source` names it in errors.
    """
    are_labels = targets.dtype.kind in "iu" and targets.ndim == 1
    if task == "regression" or not (are_labels or task):
        return ()
    _check_labels(targets)
    if not are_labels or targets.min() < 0 or targets.max() >= (len(names) or len(targets)):
        raise InputError(
            f"{source} gave targets of {targets.dtype} from {targets.min()} to {targets.max()}, "
            'but expected class numbers from 0. For regression, set data.task = "regression".'
        )
    return tuple(names or map(str, range(targets.max() + 1)))


def class_name(label: Any) -> str:
    """Name a label alike whether it was stored as 1 or as 1.0."""
    return str(int(label) if isinstance(label, float) and label % 1 == 0 else label)


def _are_whole(values: NDArray[Any]) -> bool:
    return bool((values % 1 == 0).all())


def _are_few(values: NDArray[Any], max_classes: int, rows: int, min_rows_per_class: int) -> bool:
    """Two values are always few. More must repeat, on average."""
    return len(values) <= max(2, min(max_classes, rows / min_rows_per_class))


def _check_labels(targets: NDArray[Any]) -> None:
    count = len(np.unique(targets))
    if targets.size != len(targets) or not 2 <= count <= MAX_CLASSES:
        raise InputError(
            f"The targets are {describe(targets)} with {count:,} values, but classification "
            f"needs one a row, of 2 to {MAX_CLASSES:,} classes. For one-hot rows, take argmax(1)."
        )
