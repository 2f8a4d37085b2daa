"""A note on inputs that give the target away."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.data.tabular import categories
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.table import Table, listed, show

_ROWS_CHECKED = 5000


def target_leakage_notes(encoder: Encoder, table: Table) -> list[str]:
    rows = np.random.default_rng(0).permutation(len(table))[:_ROWS_CHECKED]
    inputs: dict[str, Any] = {x.name: table.column(x.name).numbers[rows] for x in encoder.numeric}
    for each in encoder.categorical:
        column = table.column(each.name).take(rows).as_words
        inputs[each.name] = categories.look_up(column, each.categories)
    columns = encoder.target_columns(table)
    answers = encoder.target.encode(columns)[rows].reshape(len(rows), -1).T[: len(columns)]
    leaks = [name for name, x in inputs.items() if any(_predicts_alone(x, y) for y in answers)]
    return [
        f"Possible leakage: the target follows from {listed(map(show, leaks))} alone. If that is "
        "not known when you predict, the score misleads, so list it in data.ignore."
    ] * bool(leaks)


def _predicts_alone(inputs: NDArray[Any], targets: NDArray[Any]) -> bool:
    """Whether shuffled rows, once sorted by one input, each have their neighbour's target."""
    order, is_ordered = np.argsort(inputs, stable=True), inputs.dtype.kind == "f"
    are_alike = np.full(len(order) - 1, True) if is_ordered else np.diff(inputs[order]) == 0
    if targets.dtype.kind == "f":
        ranks = np.searchsorted(np.sort(targets), targets)
        errors, by_chance = np.diff(ranks[order]) ** 2, np.diff(ranks) ** 2
        allowed = 0.005 * by_chance.sum()
    else:  # The class must change somewhere.
        errors, by_chance = np.diff(targets[order]) != 0, np.diff(targets) != 0
        allowed = 0.02 * by_chance.sum() + is_ordered * (len(np.unique(targets)) - 1)
    is_evident = np.count_nonzero(by_chance) >= 10 and allowed < by_chance.sum() / 3
    return bool(is_evident and are_alike.mean() > 0.5 and errors[are_alike].sum() <= allowed)
