"""Running totals that lose nothing over a long epoch.

A float32 stops counting at 16 million, and an int32 wraps at two billion. So each total is two
floats: the rounded sum, and what the rounding has dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from burnjax.core.dtypes import is_float
from burnjax.metrics.base import Metric

_IN_RANGE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class SparseCounts(NamedTuple):
    """What a batch adds to an array of counts. Indices may repeat, or lie outside the array."""

    counts: Array
    indices: tuple[Array, ...]  # For each dim, an array in the shape of `counts`.

    def added_to(self, total: Array) -> Array:
        return total.at[self.indices].add(self.counts.astype(total.dtype), **_IN_RANGE)


class Totals(struct.PyTreeNode):
    """Each field has a pytree for each metric's name."""

    rounded: dict[str, Any]
    dropped: dict[str, Any]

    @classmethod
    def start(cls, metrics: Sequence[Metric]) -> Self:
        rounded = {each.name: jax.tree.map(_as_float, each._running.zeros()) for each in metrics}
        return cls(rounded, jax.tree.map(jnp.zeros_like, rounded))

    def add(self, metrics: Sequence[Metric], sums: Mapping[str, Any]) -> Self:
        rounded, dropped = dict(self.rounded), dict(self.dropped)
        for metric in metrics:
            name, new = metric.name, sums[metric.name]
            if isinstance(new, SparseCounts):
                rounded[name], dropped[name] = _sparse_two_sum(rounded[name], dropped[name], new)
                continue
            if _shapes(new) != _shapes(rounded[name]):
                raise ValueError(
                    f"The metric {name!r} measured sums of shapes {_shapes(new)}, but its zeros "
                    f"have {_shapes(rounded[name])}. Make them agree."
                )
            new = jax.tree.map(_as_float, new)
            merged = metric._running.merge(rounded[name], new)
            if merged is NotImplemented:
                pairs = jax.tree.map(_two_sum, rounded[name], dropped[name], new)
                merged, dropped[name] = jax.tree.transpose(jax.tree.structure(new), None, pairs)
            rounded[name] = merged
        return self.replace(rounded=rounded, dropped=dropped)

    def compute(self, metrics: Sequence[Metric]) -> dict[str, Any]:
        """Wait for the device, and work out each metric: a float, or nested lists."""
        totals, values = jax.device_get(self), {}
        for metric in (each._running for each in metrics):
            parts = metric.zeros(), totals.rounded[metric.name], totals.dropped[metric.name]
            values[metric.name] = plain_value(metric, jax.tree.map(_in_64_bits, *parts))
        return values


def plain_value(metric: Metric, sums: Any) -> Any:
    value = np.asarray(metric.value(sums))
    return value.tolist() if value.ndim else float(value)


def _shapes(sums: Any) -> Any:
    return jax.tree.map(np.shape, sums)


def _as_float(x: Array) -> Array:
    return jnp.asarray(x).astype(jnp.zeros(()).dtype)


def _two_sum(rounded: Array, dropped: Array, new: Array) -> tuple[Array, Array]:
    rounded, error = _exact_sum(rounded, new)
    return _exact_sum(rounded, dropped + error)


def _sparse_two_sum(rounded: Array, dropped: Array, new: SparseCounts) -> tuple[Array, Array]:
    """Touch only the batch's cells, which XLA does in place if the totals are donated."""
    dropped = new.added_to(dropped)  # Exact, since both are small whole numbers.
    cells = rounded.at[new.indices], dropped.at[new.indices]
    total, error = _exact_sum(*(each.get(**_IN_RANGE) for each in cells))
    return cells[0].set(total, **_IN_RANGE), cells[1].set(error, **_IN_RANGE)


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, jnp.where(jnp.isfinite(total), (a - (total - from_b)) + (b - from_b), 0)


def _in_64_bits(zero: Any, rounded: Any, dropped: Any) -> Any:
    total = np.asarray(rounded, np.float64) + dropped
    return total if is_float(np.asarray(zero)) else np.round(total).astype(np.int64)
