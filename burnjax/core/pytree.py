"""Registering module classes with JAX."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, Node, Structure, build
from burnjax.core.param import Param

# The layout, and the positions of the leaves that must not be differentiated.
_Treedef = tuple[Structure, tuple[int, ...]]


def register(cls: type[Node]) -> None:
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, _unflatten, _flatten)


def _treedef(flat: FlatModule[Node]) -> _Treedef:
    untrained = [
        index
        for index, leaf in enumerate(flat.leaves)
        if not isinstance(leaf.content, Param) or leaf.content.frozen
    ]
    return flat.structure, tuple(untrained)


def _flatten(module: Node) -> tuple[list[Any], _Treedef]:
    flat = FlatModule(module)
    return [leaf.array for leaf in flat.leaves], _treedef(flat)


def _flatten_with_keys(module: Node) -> tuple[list[tuple[Any, Any]], _Treedef]:
    flat = FlatModule(module)
    return [(jax.tree_util.GetAttrKey(leaf.id), leaf.array) for leaf in flat.leaves], _treedef(flat)


def _unflatten(treedef: _Treedef, children: Iterable[Any]) -> Any:
    structure, untrained = treedef
    leaves = list(children)
    # Checked here and not on use, because an optimizer also decays what the loss never read.
    if traced := [leaves[index] for index in untrained if _is_traced_float(leaves[index])]:
        _refuse_gradient(traced)
    return build(structure, leaves)


def _is_traced_float(leaf: Any) -> bool:
    return isinstance(leaf, Tracer) and is_float(leaf)


@jax.custom_jvp
def _refuse_gradient(arrays: list[Array]) -> list[Array]:
    return arrays


def _refuse_gradient_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Any]]
) -> tuple[list[Array], list[Any]]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[0]):
        raise TypeError(
            "Cannot differentiate a whole module that holds State, constants or frozen Params: "
            "an optimizer would then update or decay them. Differentiate model.params() instead: "
            "`jax.grad(lambda params: loss(model.with_params(params)))(model.params())`."
        )
    return primals[0], tangents[0]


_refuse_gradient.defjvp(_refuse_gradient_jvp, symbolic_zeros=True)
