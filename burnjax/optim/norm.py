"""The L2 norm of arrays whose squares may overflow, or round to zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.dtypes import upcast


class GlobalNorm(NamedTuple):
    scaled: Array  # The norm of the arrays times `scale`, which is finite if they are.
    scale: Array  # A power of two, and 1 unless the norm is extreme.
    is_finite: Any  # A bool for each array, in the structure that they came in.

    @property
    def value(self) -> Array:
        return self.scaled / self.scale

    def normalize(self, x: Array) -> Array:
        """Return `x / value`, even if `value` itself is too large for its dtype."""
        return x * self.scale / self.scaled


def global_norm(tree: Any) -> GlobalNorm:
    """Return the joint L2 norm of a pytree's arrays, in at least float32.

    It reads them once. Only a norm outside 2e-10 to 2e19, in float32, takes a second pass.
    """
    arrays, structure = jax.tree.flatten(tree)

    def sums_of_squares(scale: Any) -> Array:
        return jnp.array([jnp.square(upcast(x) * scale).sum() for x in arrays])

    def rescaled() -> tuple[Array, Array]:
        # Either way, the squares that matter and their sum come to lie within the dtype's range.
        power = 2.0 ** (max_exponent * 5 // 8)
        scale = jnp.where(total < 1, power, 1 / power).astype(total.dtype)
        return sums_of_squares(scale), scale

    plain = sums_of_squares(1)
    total, max_exponent = plain.sum(), np.finfo(plain.dtype).maxexp
    is_in_range = jnp.isfinite(total) & (total >= 2.0 ** (-max_exponent // 2))
    squares, scale = lax.cond(is_in_range, lambda: (plain, jnp.ones_like(total)), rescaled)
    is_finite = jax.tree.unflatten(structure, list(jnp.isfinite(squares)))
    return GlobalNorm(jnp.sqrt(squares.sum()), scale, is_finite)
