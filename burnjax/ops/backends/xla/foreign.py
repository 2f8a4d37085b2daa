"""A JAX primitive that makes a foreign call, to C++ or Triton, safe under every transform.

A bare call has no derivative, batching or sharding, and `jax.export` refuses it. So it runs only on
its own platform, in a program for one device or inside `shard_map`. Everywhere else a function in
jnp stands in, which is traced only then.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from burnjax.ops.base.primitive import allow_promotion

_Used = tuple[bool, ...]


@dataclasses.dataclass(eq=False, repr=False)
class _Call:
    foreign: Callable[..., Any]
    fallback: Callable[..., Any]
    platform: str | None
    takes_used: bool
    arguments: Callable[[Sequence[Array]], Any]
    precision: str | None  # Its `with` may have ended by the time that the call is lowered.
    # Of the results.
    tree: Any = None
    avals: Sequence[Any] = ()

    def run(self, *arrays: Array, used: _Used, is_foreign: bool = False) -> list[Array]:
        function = self.foreign if is_foreign else self.fallback
        if is_foreign and self.takes_used:
            function = functools.partial(function, used=self.tree.unflatten(used))
        with allow_promotion(), jax.default_matmul_precision(self.precision):
            results = jax.tree.leaves(function(*self.arguments(arrays)))
        return list(itertools.compress(results, used))

    def __repr__(self) -> str:
        return getattr(self.foreign, "__name__", "foreign")


def with_fallback(
    foreign: Callable[..., Any],
    fallback: Callable[..., Any],
    *args: Any,
    platform: str | None,
    takes_used: bool,
) -> Any:
    """Return `foreign(*args)` where it can run, and `fallback(*args)` elsewhere.

    With `takes_used`, `foreign` may be told `used`: a flag for each result, in their structure.
    """
    leaves, tree = jax.tree.flatten(args)
    arrays = [x for x in leaves if isinstance(x, Array)]
    static = [None if isinstance(x, Array) else x for x in leaves]  # No tracer may outlive this.

    def arguments(arrays: Sequence[Array]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(tree, [next(remaining) if x is None else x for x in static])

    precision = jax.config.values["jax_default_matmul_precision"]
    call = _Call(foreign, fallback, platform, takes_used, arguments, precision)
    jaxpr, shapes = jax.make_jaxpr(lambda x: foreign(*arguments(x)), return_shape=True)(arrays)
    call.tree, call.avals = jax.tree.structure(shapes), jaxpr.out_avals
    return call.tree.unflatten(_foreign_p.bind(*arrays, call=call, used=(True,) * len(call.avals)))


_foreign_p = Primitive("foreign")
_foreign_p.multiple_results = True


def _eagerly(*arrays: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_foreign_p.bind, **params))(*arrays)


def _result_types(*avals: Any, call: _Call, used: _Used) -> list[Any]:
    return list(itertools.compress(call.avals, used))


def _lower(ctx: Any, *operands: Any, call: _Call, used: _Used, platform: str | None = None) -> Any:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        is_whole = all(size == 1 or x in axes.manual_axes for x, size in axes.mesh.shape.items())
    else:
        is_whole = getattr(axes, "num_devices", None) == 1
    can_call = call.platform in (None, platform) and not module.lowering_parameters.for_export
    run = functools.partial(call.run, used=used, is_foreign=can_call and is_whole)
    return mlir.lower_fun(run)(ctx, *operands)


def _of_some(call: _Call, used: _Used, arrays: Any, places: list[int]) -> Callable[..., Any]:
    """The fallback as a function of the arrays at these places, with the others held fixed."""

    def function(*some: Array) -> list[Array]:
        merged = dict(enumerate(arrays)) | dict(zip(places, some, strict=True))
        return call.run(*merged.values(), used=used)

    return function


def _jvp(primals: Any, tangents: Any, call: _Call, used: _Used) -> Any:
    moving = [at for at, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    function = _of_some(call, used, primals, moving)
    return jax.jvp(function, [primals[at] for at in moving], [tangents[at] for at in moving])


def _transpose(cotangents: Any, *arrays: Any, call: _Call, used: _Used) -> list[Array | None]:
    linear = [at for at, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    function = _of_some(call, used, arrays, linear)
    transposed = jax.linear_transpose(function, *(arrays[at].aval for at in linear))
    found = dict(zip(linear, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(at) for at in range(len(arrays))]


def _batch(arrays: Any, dims: Any, call: _Call, used: _Used) -> Any:
    results = jax.vmap(functools.partial(call.run, used=used), tuple(dims))(*arrays)
    return results, [0] * len(results)


def _drop_unused(needed: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot see that a result of a foreign call is dead, so the call is told."""
    equation: JaxprEqn = rest[-1]  # From jax 0.12, the live inputs come before it.
    if not any(needed):
        return [False] * len(equation.invars), None
    remaining = iter(needed)
    used = tuple(was_used and next(remaining) for was_used in equation.params["used"])
    outvars = list(itertools.compress(equation.outvars, needed))
    pruned = equation.replace(outvars=outvars, params=equation.params | {"used": used})
    return [True] * len(equation.invars), pruned


_foreign_p.def_impl(_eagerly)
_foreign_p.def_abstract_eval(_result_types)
mlir.register_lowering(_foreign_p, _lower)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_foreign_p, functools.partial(_lower, platform=_platform), _platform)
ad.primitive_jvps[_foreign_p] = _jvp
ad.primitive_transposes[_foreign_p] = _transpose
batching.primitive_batchers[_foreign_p] = _batch
partial_eval.dce_rules[_foreign_p] = _drop_unused
