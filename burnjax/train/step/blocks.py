"""A model's blocks, which are the units of FSDP, and activation checkpointing of them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from burnjax.core import Module, lift
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, KeyPath, children, dotted
from burnjax.core.surgery import with_forwards
from burnjax.ops._internal import barrier

Call = Callable[[], Any]  # A block with its arguments.


def block_paths(part: Any, path: KeyPath = (), is_listed: bool = False) -> Iterator[str]:
    """Yield the paths of the outermost modules that lie in a list, a tuple or a dict."""
    if is_listed and isinstance(part, Module):
        yield dotted(path)
        return
    for name, child in children(part):
        yield from block_paths(child, (*path, name), not isinstance(part, Module))


def transform_blocks(model: Module, transform: Callable[[Module, Call], Call]) -> Module:
    """Return a model that runs `transform(block, call)` in place of each call of a block."""
    blocks, trace = set(block_paths(model)), get_opaque_trace_state()

    def forward(block: Module, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(block.forward, *args, **kwargs)
        # Under a transform of the model's own, that transform decides what is kept.
        if trace != get_opaque_trace_state():
            return call()
        return lift(functools.partial(transform, block), call)

    return with_forwards(
        model, lambda path, x: functools.partial(forward, x) if path in blocks else None
    )


def closure_of(block: Module, call: Call) -> tuple[Callable[..., Any], list[Array]]:
    """Return `call` as a function of the arrays that it reads, and those."""
    pure, inputs = jax.closure_convert(call)
    # A module refuses a gradient for its constants, statistics and frozen weights.
    trained = {id(array) for array in block.params().values()}
    untrained = {id(leaf.array) for leaf in FlatModule(block).leaves} - trained
    are_fixed = [id(x) in untrained for x in inputs]

    def function(*inputs: Array) -> Any:
        pairs = zip(inputs, are_fixed, strict=True)
        return pure(*(lax.stop_gradient(x) if is_fixed else x for x, is_fixed in pairs))

    return function, inputs


def first_float(tree: Any) -> Any:
    return next(filter(is_float, jax.tree.leaves(tree)), None)


def recomputing(block: Module, call: Call) -> Call:
    """Keep only what `call` reads, and run it again once it has a cotangent.

    Unlike `jax.checkpoint`, this also saves memory on a CPU.
    """
    pure, inputs = closure_of(block, call)

    def backward(inputs: tuple[Array, ...], cotangents: Any) -> Any:
        return jax.vjp(pure, *barrier(inputs, first_float(cotangents)))[1](cotangents)

    function = jax.custom_vjp(pure)
    function.defvjp(lambda *inputs: (pure(*inputs), inputs), backward)
    return lambda: function(*inputs)
