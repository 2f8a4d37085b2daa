"""The ops that mixed precision keeps in float32, as PyTorch's autocast does.

An op that multiplies by a weight follows that Param's `compute_dtype`. A loss or a softmax has no
weight to follow, so it reads this switch.
"""

from contextlib import AbstractContextManager
from typing import cast

import jax
from jax import Array

from burnjax.core.dtypes import upcast

# Part of jit's cache key, so a function that is traced on one side is not reused on the other.
_is_enabled = jax.make_user_context(False)


def autocasting(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside the `with` block, the ops that call `autocast_float32` return at least float32."""
    return cast(AbstractContextManager[None], _is_enabled(enabled))


def autocast_float32(x: Array) -> Array:
    return upcast(x) if _is_enabled.value else x
