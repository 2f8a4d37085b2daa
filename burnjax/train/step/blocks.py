"""A model's blocks, which are the units of FSDP, and activation checkpointing of them."""

import functools
from collections.abc import Callable, Iterator, Sequence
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
    own = {id(leaf.array) for leaf in FlatModule(block).leaves}
    trained = {id(array) for array in block.params().values()}
    are_own, are_trained = [id(x) in own for x in inputs], [id(x) in trained for x in inputs]

    def backward(inputs: tuple[Array, ...], cotangents: Any) -> Any:
        gradients = jax.vjp(pure, *barrier(inputs, first_float(cotangents)))[1](cotangents)
        of_block, dothers = parted(gradients, are_own)
        # A CPU orders these well by itself, and would only pay for a copy.
        dothers = after_weights(dothers, parted(gradients, are_trained)[0], on_cpu=False)
        return tuple(merged(of_block, dothers, are_own))

    function = jax.custom_vjp(pure)
    function.defvjp(lambda *inputs: (pure(*inputs), inputs), backward)
    return lambda: function(*inputs)


def after_weights(dinputs: list[Array], dweights: list[Array], on_cpu: bool = True) -> list[Array]:
    """Hold back the gradients of a block's inputs until those of its weights are ready.

    Or else XLA may leave all the weights' gradients to the end, and keep their operands until then.
    """
    are_floats = list(map(is_float, dinputs))
    floats, rest = parted(dinputs, are_floats)
    hold = functools.partial(barrier, floats, *dweights)
    held = lax.platform_dependent(cpu=hold if on_cpu else lambda: floats, default=hold)
    return merged(held, rest, are_floats)


def parted(items: Sequence[Any], flags: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(items, flags, strict=True))
    return [x for x, flag in pairs if flag], [x for x, flag in pairs if not flag]


def merged(chosen: Sequence[Any], others: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    sources = iter(others), iter(chosen)
    return [next(sources[flag]) for flag in flags]
