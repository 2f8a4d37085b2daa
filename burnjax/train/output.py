"""A loss function's output, and its means."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from burnjax._utils.padding import knowing_padding, with_padding
from burnjax.core.dtypes import describe, upcast
from burnjax.metrics import Metric
from burnjax.metrics._internal import Mean, RowMetric, batch_sums
from burnjax.train.history import LABELS

LOSS, GRADIENT_NORM = Mean("loss"), Mean("gradient_norm")
RESERVED_NAMES = (LOSS.name, GRADIENT_NORM.name, "learning_rate", *LABELS)
AUXILIARY_LOSS = "auxiliary_loss"


class Output(NamedTuple):
    """What a Learner's loss function returns for a batch.

    Attributes:
        loss: `[batch]`, one value a row. The Learner averages it, so padding counts nowhere.
        predictions: What the metrics see, with `targets`.
        targets: The right answers.
        weight: `[batch]`: how much each row counts in the mean, such as its number of tokens.
        extras: Named terms, each `[batch]` or a scalar, which are averaged and logged as the loss
            is. They are not added to it. One named `"auxiliary_loss"` is known to be a part of the
            loss, which a metric such as perplexity leaves out.
    """

    loss: Array
    predictions: Array | None = None
    targets: Array | None = None
    weight: Array | None = None
    extras: Mapping[str, Array] | None = None


Loss = Callable[[Any, Any], Output]
# For each extra, the weighted sum and the weight. The host keeps them, so no step must know them.
Sums = dict[str, list[float]]


class Measured(NamedTuple):
    """A batch's weighted means, their weight, and each metric's sums."""

    loss: Array
    extras: dict[str, Array]
    weight: Array
    sums: dict[str, Any]
    bad_index: Array | None = None  # As in `StepReport`.


def measure(
    output: Output, metrics: Sequence[Metric], rows: Array | None, *, exact: bool = False
) -> Measured:
    """`rows` marks the real ones. Without it, all count, and each part may have its own number.

    With `exact`, a ranking metric gives each row's scores instead of sums for `Totals`.
    """
    loss = upcast(output.loss)
    weights = jnp.ones_like(loss) if output.weight is None else upcast(output.weight)

    def sums_of(metric: Metric, values: Any, others: Any) -> Any:
        counted = jnp.ones(len(jax.tree.leaves(values)[0]), bool) if rows is None else rows
        with knowing_padding(others) as targets:
            if exact and isinstance(metric, RowMetric):
                return metric.measure(values, targets, counted)
            return batch_sums(metric, values, targets, counted)

    def mean(sums: Array) -> Array:
        total, weight = sums
        return jnp.divide(total, jnp.where(weight == 0, 1, weight))

    def by_row(term: Array) -> Array:
        return jnp.broadcast_to(jax.lax.stop_gradient(term), loss.shape).astype(loss.dtype)

    terms = {name: by_row(x) for name, x in _checked_extras(output, metrics).items()}
    own = loss - terms[AUXILIARY_LOSS] if AUXILIARY_LOSS in terms else loss
    sums = {LOSS.name: sums_of(LOSS, loss, weights)} | {
        x.name: sums_of(x, *((own, weights) if x.reads_loss else _predicted(x, output)))
        for x in metrics
    }
    extras = {name: mean(sums_of(LOSS, x, weights)) for name, x in terms.items()}
    return Measured(mean(sums[LOSS.name]), extras, sums[LOSS.name][1], sums)


def with_padded_targets(output: Output) -> Output:
    """Keep the mask of targets that a `PaddingBatcher` made, for the metrics."""
    if not isinstance(output, Output):  # `checked_output` says what is wrong with it.
        return output
    return output._replace(targets=with_padding(output.targets, output.targets))


def _predicted(metric: Metric, output: Output) -> tuple[Array, Array]:
    if output.predictions is None or output.targets is None:
        raise ValueError(
            f"The metric {metric.name!r} needs predictions and targets, but the loss gave "
            "none. Return train.Output(loss, predictions, targets)."
        )
    return jax.lax.stop_gradient((output.predictions, output.targets))


def _checked_extras(output: Output, metrics: Sequence[Metric]) -> Mapping[str, Array]:
    if output.extras is None:
        return {}
    taken = [*RESERVED_NAMES, *(metric.name for metric in metrics)]
    if not isinstance(output.extras, Mapping):
        raise TypeError(
            f"Output got a {type(output.extras).__name__} as extras, but expected a dict, such as "
            "{'kl': kl}."
        )
    for name, term in output.extras.items():
        if not isinstance(name, str) or name in taken:
            raise ValueError(
                f"Output's extras have the name {name!r}, but expected a string that is none of "
                f"{', '.join(taken)}."
            )
        shape = () if isinstance(term, int | float) else getattr(term, "shape", None)
        if shape not in ((), output.loss.shape):
            raise ValueError(
                f"Output's extras[{name!r}] is {describe(term):.60}, but expected a scalar, or the "
                f"loss's shape {output.loss.shape}. Average its other dims."
            )
    return output.extras


def checked_output(output: object, rows: int | None, *, any_rows: bool = False) -> Output:
    """`rows` is the batch's number of them, if it has one.

    Without it, or with `any_rows`, the loss sets the number. A scalar then stands for each row.
    """
    if not isinstance(output, Output):
        raise TypeError(
            f"The loss function returned a {type(output).__name__}, but expected a train.Output "
            "whose loss has one value a row."
        )
    if rows is None or any_rows:
        shape = getattr(output.loss, "shape", None)
        if shape == ():
            rows = jnp.size(output.weight) if output.weight is not None else rows or 1
            weight = None if output.weight is None else jnp.ravel(output.weight)
            output = output._replace(loss=jnp.broadcast_to(output.loss, rows), weight=weight)
        elif shape:
            rows = shape[0]
    for name, array in (("loss", output.loss), ("weight", output.weight)):
        if (name == "loss" or array is not None) and getattr(array, "shape", None) != (rows,):
            raise ValueError(
                f"The loss function returned a {name} of {describe(array)}, but expected shape "
                f"({rows or 'rows'},): one value a row, so that padding can be left out. "
                "Use reduction='none'."
            )
    return output


def added(sums: Sums, means: Mapping[str, Any], weight: Any) -> Sums:
    """Return `sums` with the means of one more batch."""
    new = dict(sums)
    for name, mean in means.items() if means and weight else ():
        total, count = new.get(name, (0.0, 0.0))
        new[name] = [total + float(mean) * float(weight), count + float(weight)]
    return new


def means_of(sums: Sums) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in sums.items()}
