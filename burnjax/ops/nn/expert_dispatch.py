"""Sending each token's row to its experts, and adding up what comes back.

Each is the other's backward rule, so neither pass scatters, and both give the same bits every time.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from burnjax.core.backend_registry import Backend
from burnjax.ops.base.primitive import Primitive


class Permutation(NamedTuple):
    """Between the pairs of a token and one of its `k` experts, and their rows sorted by expert."""

    tokens: Array  # [tokens * k]: each row's token.
    rows: Array  # [tokens, k]: each pair's row.


def sort_by_expert(experts: Array, count: int) -> tuple[Permutation, Permutation, Array]:
    """For `[tokens, k]` choices among `count` experts.

    Returns:
        The permutation for a value of each token, that for one of each pair, and how many rows each
        expert has.
    """
    chosen = jnp.where(experts < 0, count, experts).reshape(-1)  # Out of range, it sorts last.
    order = jnp.argsort(chosen, stable=True)
    rows = jnp.argsort(order, stable=False)
    sizes = (chosen[None] == jnp.arange(count)[:, None]).sum(1, jnp.int32)
    of_tokens = Permutation(order // experts.shape[1], rows.reshape(experts.shape))
    return of_tokens, Permutation(order, rows[:, None]), sizes


def dispatch(x: Array, permutation: Permutation) -> Array:
    """`[tokens, width]` gives `[tokens * k, width]`, sorted by expert."""
    return _dispatch(x, *permutation)


def combine(y: Array, permutation: Permutation) -> Array:
    """Sum each token's rows: `[tokens * k, width]` gives `[tokens, width]`."""
    return _combine(y, *permutation)


def _spread(x: Array, tokens: Array, rows: Array) -> Array:
    return jnp.take(x, tokens, 0, mode="clip")


def _summed(y: Array, tokens: Array, rows: Array) -> Array:
    wide = jnp.promote_types(y.dtype, jnp.float32)
    # XLA fuses the gathers into a sum of terms, but not into a reduction.
    terms = (jnp.take(y, each, 0, mode="clip").astype(wide) for each in rows.T)
    total: Array = functools.reduce(operator.add, terms)
    return total.astype(y.dtype)


def _linear_op(name: str, function: Any, transpose: Any) -> Primitive[Array]:
    def forward(backend: Backend, x: Array, *permutation: Array) -> tuple[Array, Any]:
        return function(x, *permutation), permutation

    def backward(backend: Backend, permutation: Any, dy: Array) -> tuple[Array, None, None]:
        return transpose(dy, *permutation), None, None

    return Primitive(name, forward, backward)


_dispatch = _linear_op("expert_dispatch", _spread, _summed)
_combine = _linear_op("expert_combine", _summed, _spread)
