"""Checks that layers and losses share."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand


def sequences(layer: str, name: str, x: ArrayLike, width: int, batch_first: bool = True) -> Array:
    array = operand(layer, x, FLOATS, name)
    if array.ndim == 3 and array.shape[2] == width:
        return array
    fix = "Size the layer for the input's last dim."
    if array.ndim == 3 and array.shape[1] == width:
        fix = "Features come last: try x.swapaxes(1, 2)."
    elif array.ndim == 2:
        fix = "Add the missing dim, as in x[None] for one sequence or x[..., None] for one feature."
    raise ValueError(
        f"{layer} got {name} of shape {array.shape}, but expected "
        f"({'batch, steps' if batch_first else 'steps, batch'}, {width}). {fix}"
    )


def nan_unless(is_valid: ArrayLike, result: Array) -> Array:
    """Give NaN where the input was invalid, for use under jit, where no error can be raised."""
    return ops.mask_fill(result, ~jnp.asarray(is_valid), jnp.nan)


def check_room(layer: str, start: ArrayLike, steps: int, maximum: int, fix: str) -> Array:
    """Check that `steps` positions from `start` stay below `maximum`, and say if they do."""
    if not isinstance(start, Tracer) and isinstance(steps, int):
        first = int(np.max(start))
        if np.min(start) < 0 or first + steps > maximum:
            raise ValueError(
                f"{layer} got {steps} steps from position {start}, but has room for {maximum}. "
                + fix
            )
    return (jnp.asarray(start) >= 0) & (jnp.asarray(start) + steps <= maximum)


def check_divides(part: str, parts: int, whole: str, size: int) -> None:
    if size % parts:
        divisors = [each for each in range(1, min(size, 2 * parts) + 1) if size % each == 0]
        nearest = min(divisors, key=lambda each: abs(each - parts))
        raise ValueError(
            f"{part} is {parts}, but should divide {whole}, which is {size}. "
            f"Try {part}={nearest} or {whole}={size + -size % parts}."
        )
