"""Transforms: `apply`, and `lift` and `scan` inside it, for modules with keys or State."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.dtypes import as_array, describe
from burnjax.core.flatten import FlatModule, Leaf, build
from burnjax.core.param import State, Variable
from burnjax.core.scope import (
    Captured,
    Scope,
    check_key,
    current_captured,
    current_scope,
    is_capturing,
    require_scope,
)

M = TypeVar("M")
T = TypeVar("T")


def apply(
    fn: Callable[..., T],
    module: M,
    /,
    *args: Any,
    key: Array | None = None,
    rows: Array | None = None,
    **kwargs: Any,
) -> tuple[T, M]:
    """Call `fn(module, *args, **kwargs)`, and return its result and the module with its new State.

    `key` feeds `next_key`. `rows`, a bool vector, marks the real rows of a padded batch.
    `module` may also be a list, tuple or dict of modules.
    """
    if key is not None:
        check_key(key, "apply")
    if rows is not None:
        rows = as_array(rows, "rows")
        if rows.dtype != bool or rows.ndim != 1:
            raise ValueError(f"apply got rows of {describe(rows)}, but expected bool[batch].")
    flat = FlatModule(module)
    states = flat.variables(State)
    scope = Scope(key, rows, state_ids={id(leaf.content): leaf.id for leaf in states})
    if outer := current_scope():
        scope.updates.update(outer.updates)  # A nested apply reads the latest values.
    with scope.opened():
        output = fn(module, *args, **kwargs)
        new = {leaf.id: leaf.content.value for leaf in states if id(leaf.content) in scope.updates}
    return output, flat.with_arrays(new)


def lift(
    transform: Callable[..., Any], module: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Return `transform(module)(*args, **kwargs)`, passing keys in and State updates out.

    `transform` must keep the structure of a function's result, as `jax.checkpoint`, `jax.jit`
    and `jax.vmap` do. The module draws the keys that it would draw without it. Keyword
    arguments go straight to the module, so they may be static.
    """
    outer = None if current_scope() is None else require_scope("use lift")
    draws = 0

    def pure(*args: Any) -> tuple[T, dict[str, Any], tuple[dict[int, Array], Array] | None]:
        nonlocal draws
        with Captured().opened() as captured:
            if outer is None:
                return module(*args, **kwargs), captured.outputs, None
            with outer.branch().opened() as inner:
                output = module(*args, **kwargs)
        draws = inner.draws
        return output, captured.outputs, (_new_updates(inner, outer), jnp.zeros(()))

    output: T
    if outer is None and not is_capturing():
        output = transform(lambda *args: module(*args, **kwargs))(*args)
        return output
    output, outputs, effects = transform(pure)(*args)
    for path, each in outputs.items():
        current_captured().add(path, each)
    if outer is not None:
        updates, scalar = effects
        if scalar.ndim and (updates or draws != outer.draws):
            raise RuntimeError(
                "lift cannot map a module that draws keys or updates State: the items would share "
                "each key, and disagree on the State. Fold the mapped dim into the batch, or put "
                "jax.vmap around apply with one key an item."
            )
        outer.updates.update(updates)
        outer.draws = draws
    return output


def _new_updates(inner: Scope, outer: Scope) -> dict[int, Array]:
    return {
        variable: new
        for variable, new in inner.updates.items()
        if new is not outer.updates.get(variable)
    }


def scan(stacked: Callable[..., T], x: T, /, *args: Any, **kwargs: Any) -> T:
    """Pass `x` through each layer of a stacked module in turn, compiling the layer once.

    Every array of `stacked` has a leading dim of layers, as `jax.vmap(config.init)(keys)` gives.
    Each layer also gets `args` and `kwargs`. Keys and State are those of a Python loop.
    """
    flat = FlatModule(stacked)
    length = _count_layers(flat.leaves)
    arrays = [
        leaf.content.value if isinstance(leaf.content, Variable) else leaf.array
        for leaf in flat.leaves
    ]
    if current_scope() is None:

        def call(x: T, arrays: list[Array]) -> tuple[T, None]:
            return build(flat.structure, arrays)(x, *args, **kwargs), None

        return lax.scan(call, x, arrays)[0]

    outer = require_scope("use scan")
    draws_per_layer = 0

    def step(carry: tuple[T, Any], arrays: list[Array]) -> tuple[tuple[T, Any], dict[int, Array]]:
        nonlocal draws_per_layer
        x, earlier_draws = carry
        contents = [leaf.with_array(array) for leaf, array in zip(flat.leaves, arrays, strict=True)]
        inner = outer.branch()
        inner.draw_offset += earlier_draws
        # Only the layer's own States may change: another's update could not leave the loop.
        inner.state_ids = {
            id(content): leaf.id
            for leaf, content in zip(flat.leaves, contents, strict=True)
            if isinstance(content, State)
        }
        with inner.opened():
            x = build(flat.structure, contents)(x, *args, **kwargs)
        draws_per_layer = inner.draws - outer.draws
        new = _new_updates(inner, outer)
        updates = {
            at: new[id(variable)] for at, variable in enumerate(contents) if id(variable) in new
        }
        return (x, earlier_draws + draws_per_layer), updates

    (x, _), updates = lax.scan(step, (x, jnp.int32(0)), arrays)
    outer.draws += length * draws_per_layer
    for at, layers in updates.items():
        flat.leaves[at].content.update(layers)
    return x


def _count_layers(leaves: list[Leaf]) -> int:
    leading = {leaf.array.shape[:1]: leaf for leaf in leaves}
    if len(leading) != 1 or () in leading:
        found = ", ".join(f"{leaf.id} of shape {leaf.array.shape}" for leaf in leading.values())
        raise ValueError(
            f"scan got {found or 'no arrays'}, but expected arrays that share a leading dim of "
            "layers. Stack them with `jax.tree.map(lambda *xs: jnp.stack(xs), *layers)`."
        )
    return int(leaves[0].array.shape[0])
