"""FSDP: a block has its weights whole only while it runs, in either pass."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from burnjax.core import Module, Param
from burnjax.core.flatten import FlatModule, Leaf
from burnjax.ops._internal import barrier
from burnjax.train.step.blocks import (
    Call,
    after_weights,
    block_paths,
    closure_of,
    first_float,
    merged,
    parted,
    recomputing,
    transform_blocks,
)

# Gathers the weight of an id. Its transpose sums and shards the gradient.
Gather = Callable[[str, Array], Array]


def gathered_outside_blocks(model: Module, gather: Gather) -> Module:
    """Return a model in which the weights that no block holds, such as an embedding, are whole."""
    blocks = tuple(f"{path}." for path in block_paths(model))

    def change(leaf: Leaf) -> Any:
        if not isinstance(leaf.content, Param) or all(id.startswith(blocks) for id in leaf.ids):
            return leaf.content
        return leaf.with_array(gather(leaf.id, leaf.array))

    rebuilt: Module = FlatModule(model).rebuild(change)
    return rebuilt


def gathering_by_block(model: Module, gather: Gather, recomputes: bool) -> Module:
    """Return a model whose blocks gather their own weights."""
    ids = {id(leaf.array): leaf.id for leaf in FlatModule(model).variables(Param)}
    return transform_blocks(model, functools.partial(_gathering, gather, ids, recomputes))


def _gathering(
    gather: Gather, ids: dict[int, str], recomputes: bool, block: Module, call: Call
) -> Call:
    pure, inputs = closure_of(block, call)
    own = {id(leaf.array) for leaf in FlatModule(block).variables(Param)}
    are_weights = [id(x) in own for x in inputs]
    weights, others = parted(inputs, are_weights)
    names = [ids[id(x)] for x in weights]

    def run(weights: list[Array], others: list[Array]) -> Any:
        return pure(*merged([*map(gather, names, weights)], others, are_weights))

    def run_when_due(weights: list[Array], others: list[Array]) -> Any:
        return run(_held_until(weights, others), others)

    if recomputes:
        return recomputing(block, lambda: run_when_due(weights, others))
    function = jax.custom_vjp(run_when_due)
    function.defvjp(*_gathering_again(run))
    return lambda: function(weights, others)


def _gathering_again(run: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the two passes of `run(weights, others)`, keeping nothing made of weights alone."""

    def forward(weights: list[Array], others: list[Array]) -> tuple[Any, Any]:
        trace = jax.make_jaxpr(functools.partial(jax.vjp, run), return_shape=True)
        closed, shapes = trace(weights, others)
        held = _held_until(weights, others)
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *held, *others)
        tree, are_derived = jax.tree.structure(shapes), _from_first(closed.jaxpr, len(weights))
        derive, are_read = partial_eval.dce_jaxpr(closed.jaxpr, are_derived)

        def pullback(weights: list[Array], kept: list[Array]) -> Any:
            read = itertools.compress(weights, are_read)
            derived = jax.core.eval_jaxpr(derive, closed.consts, *read)
            return jax.tree.unflatten(tree, merged(derived, kept, are_derived))[1]

        saved = jax.tree_util.Partial(pullback), weights, parted(results, are_derived)[1]
        return jax.tree.unflatten(tree, results)[0], saved

    def backward(saved: Any, cotangents: Any) -> tuple[list[Array], list[Array]]:
        pullback, weights, kept = saved
        dweights, dothers = pullback(_held_until(weights, cotangents), kept)(cotangents)
        return dweights, after_weights(dothers, dweights)

    return forward, backward


def _from_first(jaxpr: Any, count: int) -> list[bool]:
    """Say of each result whether it follows from the first `count` inputs alone."""
    known = set(jaxpr.invars[:count])
    for step in jaxpr.eqns:
        if all(isinstance(x, Literal) or x in known for x in step.invars):
            known.update(step.outvars)
    return [isinstance(x, Literal) or x in known for x in jaxpr.outvars]


def _held_until(weights: list[Array], tree: Any) -> list[Array]:
    until = first_float(tree)
    return weights if until is None else barrier(weights, until)
