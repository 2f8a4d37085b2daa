"""Dropout."""

from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import floats, scalar
from burnjax.core.backend_registry import Backend
from burnjax.core.scope import check_key
from burnjax.ops.base.dropout_mask import drop
from burnjax.ops.base.primitive import Primitive


def dropout(key: Array, x: ArrayLike, prob: ArrayLike) -> Array:
    """Zero each value with probability `prob`, and divide the others by `1 - prob`.

    The mask depends only on `key` and a value's row-major position, so it is the same on every
    backend, and rows added at the end of a batch do not change it. No gradient flows to `prob`.
    """
    check_key(key, "dropout")
    return _dropout(*floats("dropout", x=x), key, scalar("dropout", "prob", prob, 0, 1))


def _dropout_forward(
    backend: Backend, x: Array, key: Array, prob: Array
) -> tuple[Array, tuple[Array, Array]]:
    return drop(backend, x, key, prob), (key, prob)  # The mask is drawn again, not kept.


def _dropout_backward(
    backend: Backend, saved: tuple[Array, Array], dy: Array
) -> tuple[Array, None, None]:
    return drop(backend, dy, *saved), None, None


_dropout = Primitive("dropout", _dropout_forward, _dropout_backward)
