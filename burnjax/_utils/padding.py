"""Telling a batch's padding from its real steps, which no value can: 0 is also a token and a label.

On the host, an array carries its own mask. Into a step the two travel as a pair, and there the loss
gets the plain array, whose mask `padding_of` looks up.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


class PaddedArray(np.ndarray[Any, Any]):
    """It keeps its mask through indexing, copies, casts and elementwise arithmetic."""

    is_padding: NDArray[np.bool] | None = None  # In the array's shape.

    def __getitem__(self, index: Any) -> Any:
        mask = None if self.is_padding is None else self.is_padding[index]
        return padded(np.asarray(self)[index], mask)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return padded(np.asarray(self).astype(*args, **kwargs), self.is_padding)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return padded(np.asarray(self).copy(*args, **kwargs), self.is_padding)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        values = np.asarray(array)
        keeps_places = context and context[0].signature is None and values.shape == self.shape
        return (
            values[()]
            if return_scalar
            else padded(values, self.is_padding if keeps_places else None)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return padded, (np.asarray(self), self.is_padding)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __repr__(self) -> str:
        return repr(np.asarray(self))


# Both are keyed by `id`. A JAX array can hold no mask, so the second has its source on the host.
_alive = weakref.WeakValueDictionary[int, PaddedArray]()
_sources: dict[int, PaddedArray] = {}
_marks: dict[int, jax.Array] = {}


def _remembered(array: jax.Array, source: PaddedArray) -> jax.Array:
    _sources[id(array)] = source
    weakref.finalize(array, _sources.pop, id(array), None)
    return array


def marked_as_padded(array: jax.Array, is_padding: jax.Array) -> jax.Array:
    """Give a loss's own targets a mask for the metrics. The two must be of one trace."""
    _marks[id(array)] = is_padding
    weakref.finalize(array, _marks.pop, id(array), None)
    return array


def padded(values: Any, is_padding: NDArray[np.bool] | None) -> Any:
    """Give `[batch, steps, ...]` values a mask that broadcasts to them."""
    if is_padding is None or np.ndim(values) < 2:
        return values
    array = values.view(PaddedArray)
    array.is_padding = np.broadcast_to(is_padding, values.shape)
    _alive[id(array)] = array
    return array


class WithPadding(NamedTuple):
    values: Any
    is_padding: Any  # It broadcasts to them.


_in_step: ContextVar[tuple[WithPadding, ...]] = ContextVar("burnjax_padding", default=())


def padding_of(array: Any) -> Any:
    """Return a mask that broadcasts to an array from a `PaddingBatcher`, and None for any other."""
    if id(array) in _marks:
        return _marks[id(array)]
    source = _sources.get(id(array), array)
    if isinstance(source, PaddedArray) and (mask := source.is_padding) is not None:
        return mask[:, :, *(slice(None if stride else 1) for stride in mask.strides[2:])]
    return next((each.is_padding for each in _in_step.get() if each.values is array), None)


def has_lost_padding(array: Any) -> bool:
    """Whether a JAX array lacks a mask, although a padded array that is like it is in use.

    JAX takes only an array's values, and calls no hook, so the shape is all there is to go by.
    """
    if not isinstance(array, jax.Array) or padding_of(array) is not None:
        return False
    in_use = [ref() for ref in _alive.valuerefs()] + [each.values for each in _in_step.get()]
    return any(
        x is not None
        and _has_steps_of(array, x)
        and (x.shape[2:], x.dtype.kind) == (array.shape[2:], array.dtype.kind)
        for x in in_use
    )


def _has_steps_of(array: Any, source: Any) -> bool:
    """Inputs and targets that are shifted against each other have one step less."""
    rows, steps = source.shape[:2]
    return getattr(array, "shape", ())[:2] in ((rows, steps), (rows, steps - 1))


def keeping_padding(transform: Callable[[Any], Any], batch: Any) -> tuple[Any, bool]:
    """Return `transform(batch)`, and whether a sequence in it has lost its mask.

    A result that still has a padded array's values, shifted or not, gets that array's mask back.
    """
    given = jax.tree.leaves(batch)
    sources = [x for x in given if isinstance(x, PaddedArray) and x.is_padding is not None]
    result = transform(batch)
    if not sources:
        return result, False

    def lacks_mask(x: Any) -> bool:
        is_new = isinstance(x, np.ndarray | jax.Array) and all(x is not old for old in given)
        return is_new and padding_of(x) is None and any(_has_steps_of(x, s) for s in sources)

    def restored(x: Any) -> Any:
        for source in sources if lacks_mask(x) else ():
            for part in (source, source[:, :-1], source[:, 1:]):
                if np.array_equal(x, part.astype(x.dtype), equal_nan=x.dtype.kind == "f"):
                    is_numpy = isinstance(x, np.ndarray)
                    return padded(x, part.is_padding) if is_numpy else _remembered(x, part)
        return x

    if any(map(lacks_mask, jax.tree.leaves(result))):
        result = jax.tree.map(restored, result)
    arrays = jax.tree.leaves(result)
    kept = sum(padding_of(x) is not None for x in arrays)
    return result, kept < len(sources) and any(map(lacks_mask, arrays))


def without_padding(array: Any, counted: Any) -> Any:
    """Take an array's padding out of `counted`, a mask in its shape."""
    mask = padding_of(array)
    return counted if mask is None else jnp.logical_and(counted, ~mask)


def with_padding(values: Any, like: Any) -> Any:
    """Pair `values` with the mask of `like`, if that has one."""
    mask = padding_of(like)
    return values if mask is None else WithPadding(values, mask)


def _is_pair(x: Any) -> bool:
    return isinstance(x, WithPadding)


def without_masks(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.values if _is_pair(x) else x, tree, is_leaf=_is_pair)


@contextlib.contextmanager
def knowing_padding(tree: Any) -> Iterator[Any]:
    """Yield a tree with plain arrays for its pairs. Meanwhile `padding_of` knows their masks."""
    pairs = filter(_is_pair, jax.tree.leaves(tree, is_leaf=_is_pair))
    token = _in_step.set((*_in_step.get(), *pairs))
    try:
        yield without_masks(tree)
    finally:
        _in_step.reset(token)
