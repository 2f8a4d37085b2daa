"""Mixed precision: 16-bit arithmetic on float32 weights, and loss scaling for float16."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from burnjax.core import Module, Param, named_modules
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, Leaf, children
from burnjax.core.param import autocast, rewrap
from burnjax.core.surgery import with_forwards


def with_compute_dtype(model: Module, dtype: str) -> Module:
    """Return a model whose weights read as `dtype`. They stay as they are for the optimizer."""
    return with_forwards(_reading_as(model, dtype), _casting_input)


def _reading_as(model: Module, dtype: DTypeLike) -> Module:
    def change(leaf: Leaf) -> Any:
        is_weight = isinstance(leaf.content, Param) and is_float(leaf.array)
        return rewrap(leaf.content, leaf.array, compute_dtype=dtype) if is_weight else leaf.content

    rebuilt: Module = FlatModule(model).rebuild(change)
    return rebuilt


def _casting_input(path: str, module: Module) -> Callable[..., Any] | None:
    """Return a `forward` for a layer of the user's, which may need its input in its weights' dtype.

    With a matrix or a kernel, the input follows the weights. With only vectors, as in a norm, the
    weights follow the input, which so stays whole. The layers of `nn` see to this themselves.
    """
    parts = [part for _, part in children(module)]
    weights = [x for x in parts if isinstance(x, Param) and x.compute_dtype is not None]
    is_own = type(module).forward.__module__.startswith("burnjax.")
    if is_own or not weights or len(named_modules(module)) > 1:
        return None
    has_matrix = any(sum(size > 1 for size in x.array.shape) > 1 for x in weights)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not args or not is_float(args[0]):
            return module.forward(*args, **kwargs)
        if has_matrix:
            return module.forward(autocast(args[0], weights[0]), *args[1:], **kwargs)
        return _reading_as(module, jnp.result_type(args[0])).forward(*args, **kwargs)

    return forward


_FIRST_FACTOR, _MAX_FACTOR = 2.0**15, 2.0**24
_STEPS_BEFORE_GROWING = 2000


class LossScale(struct.PyTreeNode):
    """Dynamic loss scaling, so that small gradients do not round to zero in float16."""

    factor: Array
    calm_steps: Array  # Since the factor last changed.
    skipped_steps: Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.float32(_FIRST_FACTOR), jnp.int32(0), jnp.int32(0))

    def should_skip(self, is_finite: Array) -> Array:
        """Whether the factor may be to blame for the gradient, so that its step is just skipped."""
        return ~is_finite & (self.factor > 1)

    def after(self, skips: Array) -> Self:
        grows = self.calm_steps + 1 >= _STEPS_BEFORE_GROWING
        factor = self.factor * jnp.where(skips, 0.5, jnp.where(grows, 2, 1))
        return self.replace(
            factor=jnp.minimum(factor, _MAX_FACTOR).astype(jnp.float32),
            calm_steps=jnp.where(skips | grows, 0, self.calm_steps + 1),
            skipped_steps=self.skipped_steps + skips,
        )
