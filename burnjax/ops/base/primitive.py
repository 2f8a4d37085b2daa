"""A primitive: a forward pass and its hand-written backward rule, on top of the kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backend_registry import Autodiff, Backend, current_backend, kernels_of
from burnjax.core.dtypes import describe, is_float
from burnjax.core.static import Static
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.mesh_axes import on_auto_axes
from burnjax.ops.base.recorder import Recorder

T = TypeVar("T")
_Options = tuple[tuple[str, Any], ...]

# A user's op that is also named "gelu" must not be exported as the built-in one.
_FIRST_OF_NAME: dict[str, "Primitive[Any]"] = {}


class Primitive(Generic[T]):
    """An op with a hand-written backward rule, which follows the backend as the built-in ops do.

    Call it with arrays by position, and with static, hashable options by name. It is a
    `jax.custom_vjp` under the hand-written rules, and JAX differentiates `forward` otherwise.

    Args:
        name: Shows in errors, jaxprs and profiles.
        forward: `(backend, *arrays, **options)` to the output and the residuals.
        backward: `(backend, residuals, cotangent, **options)` to a tuple with a cotangent, or
            None, for each array, in that array's shape and dtype.

    >>> def forward(backend, x):
    ...     return extend.kernels.matmul(backend, x, x.T), x
    >>> def backward(backend, x, dy):
    ...     return (extend.kernels.matmul(backend, dy + dy.T, x),)
    >>> gram = extend.Primitive("gram", forward, backward)
    >>> jax.grad(lambda x: gram(x).sum())(jnp.array([[3.0]])).item()
    6.0
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., tuple[T, Any]],
        backward: Callable[..., tuple[Array | None, ...]] | None,
    ) -> None:
        self.name, self.forward, self.backward = name, forward, backward
        _FIRST_OF_NAME.setdefault(name, self)

    def __call__(self, *arrays: ArrayLike | None, **options: Any) -> T:
        """Run the op on the current backend."""
        # The backend is bound now, because the backward rule runs after its `with` has ended.
        backend = current_backend()
        run: Callable[..., T] = functools.partial(_compile(self, backend), tuple(options.items()))
        if isinstance(backend, Recorder) and _FIRST_OF_NAME[self.name] is self:
            return backend.record(self.name, run, arrays, options)
        return on_auto_axes(run)(*arrays)


class PrunedPrimitive(Primitive[T]):
    """One whose residuals cost much, so that even an eager call must drop those it does not need.

    jit then also drops an argument that is read only for its shape, with its device.
    """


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
        dtypes = tuple(x.dtype if is_float(x) else None for x in arrays)
        return output, (residuals, Static(dtypes), _device_token(jax.tree.leaves(arrays)[0]))

    def backward(options: _Options, saved: Any, cotangent: Any) -> Any:
        cotangents = run(primitive.backward, options, saved[0], cotangent)
        _check_cotangents(primitive.name, cotangents, saved[1].value)
        return cotangents

    plain.__name__ = primitive.name
    with_rule = jax.custom_vjp(plain, nondiff_argnums=(0,))
    with_rule.defvjp(forward, backward)

    def op(options: _Options, *arrays: Any) -> Any:
        arrays = vary_alike(arrays)
        has_rule = primitive.backward is not None and isinstance(backend, Autodiff)
        return with_rule(options, *arrays) if has_rule else plain(options, *arrays)

    op.__name__ = primitive.name
    return jax.jit(op, static_argnums=0, keep_unused=not isinstance(primitive, PrunedPrimitive))


def _check_cotangents(op: str, cotangents: Any, dtypes: tuple[Any, ...]) -> None:
    """JAX checks their shapes, but passes on a wrong dtype without a word."""
    if not isinstance(cotangents, tuple) or len(cotangents) != len(dtypes):
        raise TypeError(
            f"The backward rule of {op} returned {jax.tree.map(describe, cotangents)}, but "
            f"expected a tuple of {len(dtypes)}: a cotangent, or None, for each array."
        )
    for number, (cotangent, dtype) in enumerate(zip(cotangents, dtypes, strict=True)):
        if dtype is not None and cotangent is not None and cotangent.dtype != dtype:
            raise TypeError(
                f"The backward rule of {op} returned {describe(cotangent)} for array {number}, "
                f"which is {dtype}. Cast it, or give the arrays one dtype before the call."
            )


def _device_token(x: Array) -> Array:
    """An empty residual, which draws an eager backward pass to the device of `x`.

    Without it, a gradient that needs only the input's shape lands on the default device.
    """
    return x.reshape(-1)[:0]


def vary_alike(arrays: tuple[Any, ...]) -> Any:
    """Under `shard_map`, mark replicated weights as varying, so their gradients get summed."""
    varying = frozenset().union(*map(varying_axes, jax.tree.leaves(arrays)))

    def cast(array: Array) -> Array:
        lacking = tuple(sorted(varying - varying_axes(array)))
        return lax.pcast(array, lacking, to="varying") if lacking else array

    return jax.tree.map(cast, arrays)


def varying_axes(array: Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)
