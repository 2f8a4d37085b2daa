"""How an op is put together: kernels that a backend may replace, and a rule on top of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backend_registry import Autodiff, Backend, current_backend, kernels_of
from burnjax.core.dtypes import is_float
from burnjax.ops.base.namespace import JAX_NAMESPACE

P = ParamSpec("P")
T = TypeVar("T")
Formula = Callable[..., Any]
_Options = tuple[tuple[str, Any], ...]


class Kernel(Generic[P, T]):
    """Decorates a computation written in the plainest jnp.

    A backend replaces it by defining a method of the same name, or of `name` if that is given.
    """

    def __init__(self, plain: Callable[Concatenate[Backend, P], T], name: str = "") -> None:
        self.plain, self._name = plain, name or plain.__name__

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> T:
        own: Callable[P, T] | None = getattr(backend, self._name, None)
        return self.plain(backend, *args, **kwargs) if own is None else own(*args, **kwargs)


@Kernel
def run_formula(
    backend: Backend, formula: Formula, /, *arrays: Array | None, **options: Any
) -> Any:
    """Return `formula(xp, *arrays, **options)`. A foreign backend passes its own `xp`."""
    return formula(JAX_NAMESPACE, *arrays, **options)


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
        backward: Callable[..., tuple[Array | None, ...]] | None,
    ) -> None:
        self.name, self.forward, self.backward = name, forward, backward

    def __call__(self, *arrays: ArrayLike | None, **options: Any) -> T:
        # The backend is bound now, because the backward rule runs after its `with` has ended.
        output: T = _compile(self, current_backend())(tuple(options.items()), *arrays)
        return output


def without_gradient(name: str, formula: Formula) -> Primitive[Array]:
    """Make an op whose result is an integer, a bool, or otherwise flat in its inputs."""

    def forward(backend: Backend, *arrays: Array, **options: Any) -> tuple[Array, None]:
        return run_formula(backend, formula, *lax.stop_gradient(arrays), **options), None

    return Primitive(name, forward, None)


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """Rules broadcast on purpose, whatever the user's own code is held to."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@functools.lru_cache(maxsize=4096)
def _compile(primitive: Primitive[Any], backend: Backend) -> Callable[..., Any]:
    kernels = kernels_of(backend)

    def run(rule: Any, options: _Options, *args: Any) -> Any:
        with allow_promotion():
            return rule(kernels, *args, **dict(options))

    def plain(options: _Options, *arrays: Any) -> Any:
        return run(primitive.forward, options, *arrays)[0]

    def forward(options: _Options, *arrays: Any) -> tuple[Any, Any]:
        output, residuals = run(primitive.forward, options, *arrays)
        return output, (residuals, _device_token(arrays[0]))

    def backward(options: _Options, saved: Any, cotangent: Any) -> Any:
        return run(primitive.backward, options, saved[0], cotangent)

    plain.__name__ = primitive.name
    with_rule = jax.custom_vjp(plain, nondiff_argnums=(0,))
    with_rule.defvjp(forward, backward)

    def op(options: _Options, *arrays: Any) -> Any:
        arrays = _vary_alike(arrays)
        if primitive.backward is None:
            return plain(options, *arrays)
        if isinstance(backend, Autodiff):
            return with_rule(options, *arrays)
        return plain(options, *(_anchored(x) if is_float(x) else x for x in arrays))

    op.__name__ = primitive.name
    return jax.jit(op, static_argnums=0, keep_unused=True)


def _device_token(x: Array) -> Array:
    """An empty residual, which draws an eager backward pass to the device of `x`.

    Without it, a gradient that needs only the input's shape lands on the default device.
    """
    return x.reshape(-1)[:0]


@jax.custom_jvp
def _anchored(x: Array) -> Array:
    return x


@_anchored.defjvp
def _anchored_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return primals[0], tangents[0] * (
        1 + _device_token(primals[0]).sum()
    )  # XLA folds the factor away.


def _vary_alike(arrays: tuple[Any, ...]) -> Any:
    """Under `shard_map`, mark replicated weights as varying, so their gradients get summed."""
    varying = frozenset().union(*map(_varying_axes, jax.tree.leaves(arrays)))

    def cast(array: Array) -> Array:
        lacking = tuple(sorted(varying - _varying_axes(array)))
        return lax.pcast(array, lacking, to="varying") if lacking else array

    return jax.tree.map(cast, arrays)


def _varying_axes(array: Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)
