"""Finding an index that is out of range, also where it is traced.

A float that is read out of range is NaN, which a loss shows. An integer, a bool or a dropped write
shows nothing, so such an op reports its indices to `watching_indices`, which runs a Learner's loss.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.experimental import checkify
from jax.extend.core import get_opaque_trace_state

from burnjax._utils.logging import logger
from burnjax.core import InputError

T = TypeVar("T")

# A bad index is an `int32[4]`: its op's place here, its value, and the least and the greatest that
# were expected. Four zeros stand for none.
_OPS = (None, "gather", "select", "embedding", "scatter", "select_assign", "one_hot", "An ONNX op")

# It is part of jit's cache key, so that a function which was traced unwatched is traced again.
_mode = jax.make_user_context("unwatched")


class BadIndexError(InputError, IndexError):
    """A label, a token or another index is out of range."""


@dataclasses.dataclass
class _Watch:
    found: list[Array] = dataclasses.field(default_factory=list)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


_watch: ContextVar[_Watch | None] = ContextVar("burnjax_index_watch", default=None)
# The reports so far from under a transform. A watch puts their number in `_mode`, so that it reuses
# no cached trace that made one, of which it would not hear.
_hidden_reports = 0


def check_in_range(
    op: str, indices: Array, length: int, *, gives_nan: bool, first: int = 0
) -> None:
    """Raise if an index is known not to be from `first` to `length - 1`. Report a traced one."""
    if not isinstance(length, int):
        return
    if isinstance(indices, Tracer):
        if _mode.value != "unwatched" and not gives_nan and indices.size:
            _report(_worst(op, indices, first, length - 1))
        return
    values = np.asarray(indices).astype(np.float64)
    if (wrong := ~((values >= first) & (values < length) & (values == np.floor(values)))).any():
        raise IndexError(_message(op, np.asarray(indices)[wrong][0], first, length - 1))


def describe_bad_index(bad: Any) -> str | None:
    op, *numbers = [0] if bad is None else np.asarray(bad).tolist()
    return _message(_OPS[op], *numbers) if op else None


def _message(op: str | None, index: Any, first: int, last: int) -> str:
    return f"{op} got the index {index}, but expected {first} to {last}."


def _worst(op: str, indices: Array, first: int, last: int) -> Array:
    if indices.dtype.itemsize == 8:
        indices = indices.clip(max(np.iinfo(indices.dtype).min, -(2**31)), 2**31 - 1)
    indices = indices.astype(jnp.int32)
    index = jnp.where(indices.min() < first, indices.min(), indices.max())
    bad = jnp.array([_OPS.index(op), index, first, last], jnp.int32)
    return jnp.where((index < first) | (index > last), bad, 0)


def _report(bad: Array) -> None:
    global _hidden_reports
    if _mode.value == "checkified":
        checkify.check(bad[0] == 0, "{}", bad)
    elif (watch := _watch.get()) and watch.trace == get_opaque_trace_state():
        watch.found.append(bad)
    else:
        _hidden_reports += 1


def first_bad_index(*found: Array | None) -> Array | None:
    given = [bad for bad in found if bad is not None]
    return functools.reduce(lambda a, b: jnp.where(a[0] != 0, a, b), given) if given else None


def watching_indices(fn: Callable[..., T], *args: Any) -> tuple[T, Array | None]:
    """Return `fn(*args)`, and its first bad index, or None if no op in it reports any."""
    token, before = _watch.set(watch := _Watch()), _hidden_reports
    try:
        with _mode(f"watched after {before}"):
            result = fn(*args)
    finally:
        _watch.reset(token)
    hidden = _under_transforms(fn, args) if _hidden_reports > before else []
    return result, first_bad_index(*watch.found, *hidden)


def _under_transforms(fn: Callable[..., Any], args: Any) -> list[Array]:
    """No value can leave a `vmap` or a `scan` but through checkify.

    That traces `fn` once more, of which XLA keeps only what the indices depend on.
    """

    def checked(*args: Any) -> None:
        with _mode("checkified"):
            fn(*args)

    try:
        error, _ = checkify.checkify(checked)(*lax.stop_gradient(args))
    except (ValueError, NotImplementedError) as reason:  # Such as a `while_loop` under `vmap`.
        logger.warning("Indices under the loss's own JAX transforms go unchecked: %s", reason)
        return []
    return [x for x in jax.tree.leaves(error) if jnp.shape(x) == (4,)]
