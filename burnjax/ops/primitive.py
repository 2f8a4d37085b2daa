"""How an op is put together: kernels that a backend may replace, and a rule on top of them."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import jax
from jax import Array, lax

from burnjax.core.backends import Autodiff, Backend, current_backend

P = ParamSpec("P")
T = TypeVar("T")
_Options = tuple[tuple[str, Any], ...]


class Kernel(Generic[P, T]):
    """Decorates a computation written in the plainest jnp.

    A backend replaces it by defining a method of the same name.
    """

    def __init__(self, plain: Callable[Concatenate[Backend, P], T]) -> None:
        self.plain = plain

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> T:
        own: Callable[P, T] | None = getattr(backend, self.plain.__name__, None)
        return self.plain(backend, *args, **kwargs) if own is None else own(*args, **kwargs)


class Primitive(Generic[T]):
    """A forward pass and its backward rule, both written against a backend's kernels.

    `forward(backend, *arrays, **options)` returns the output and the residuals.
    `backward(backend, residuals, cotangent, **options)` returns a cotangent, or None, for each
    array. Options are static. Promote the arrays first: JAX does not check a cotangent's dtype.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., tuple[T, Any]],
        backward: Callable[..., tuple[Array | None, ...]],
    ) -> None:
        self.name, self.forward, self.backward = name, forward, backward

    def __call__(self, *arrays: Array | None, **options: Any) -> T:
        # The backend is bound now, because the backward rule runs after its `with` has ended.
        output: T = _compile(self, current_backend())(tuple(options.items()), *arrays)
        return output


@functools.lru_cache(maxsize=1024)
def _compile(primitive: Primitive[Any], backend: Backend) -> Callable[..., Any]:
    kernels = backend.inner if isinstance(backend, Autodiff) else backend

    def plain(options: _Options, *arrays: Any) -> Any:
        return primitive.forward(kernels, *arrays, **dict(options))[0]

    def forward(options: _Options, *arrays: Any) -> tuple[Any, Any]:
        output, residuals = primitive.forward(kernels, *arrays, **dict(options))
        # An empty slice of the input draws an eager backward pass to the input's device.
        return output, (residuals, arrays[0].reshape(-1)[:0])

    def backward(options: _Options, saved: Any, cotangent: Any) -> tuple[Array | None, ...]:
        return primitive.backward(kernels, saved[0], cotangent, **dict(options))

    plain.__name__ = primitive.name
    with_rule = jax.custom_vjp(plain, nondiff_argnums=(0,))
    with_rule.defvjp(forward, backward)
    function = with_rule if isinstance(backend, Autodiff) else plain

    def op(options: _Options, *arrays: Any) -> Any:
        return function(options, *_vary_alike(arrays))

    op.__name__ = primitive.name
    return jax.jit(op, static_argnums=0, keep_unused=True)


def _vary_alike(arrays: tuple[Any, ...]) -> Any:
    """Under `shard_map`, mark replicated weights as varying, so their gradients get summed."""
    varying = frozenset().union(*map(_varying_axes, jax.tree.leaves(arrays)))

    def cast(array: Array) -> Array:
        lacking = tuple(sorted(varying - _varying_axes(array)))
        return lax.pcast(array, lacking, to="varying") if lacking else array

    return jax.tree.map(cast, arrays)


def _varying_axes(array: Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)
