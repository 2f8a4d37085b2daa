"""Running modules that draw keys or update State: `apply`, and `lift` and `scan` inside it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.dtypes import as_array, describe
from burnjax.core.flatten import Flat, Slot, build
from burnjax.core.param import Box, State
from burnjax.core.scope import Scope, check_key, current_scope, require_scope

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
    flat = Flat(module)
    states = flat.boxes(State)
    scope = Scope(key, rows, state_ids={id(slot.content): slot.id for slot in states})
    if outer := current_scope():
        scope.updates.update(outer.updates)  # A nested apply reads the latest values.
    with scope.opened():
        output = fn(module, *args, **kwargs)
        new = {slot.id: slot.content.value for slot in states if id(slot.content) in scope.updates}
    return output, flat.with_arrays(new)


def lift(
    transform: Callable[..., Any], module: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Return `transform(module)(*args, **kwargs)`, passing keys in and State updates out.

    `transform` must keep the structure of a function's result, as `jax.checkpoint`, `jax.jit`
    and `jax.vmap` do. The module draws the keys that it would draw without it. Keyword
    arguments go straight to the module, so they may be static.
    """
    output: T
    if current_scope() is None:
        output = transform(lambda *args: module(*args, **kwargs))(*args)
        return output
    outer = require_scope("use lift")
    draws = outer.draws

    def pure(*args: Any) -> tuple[T, dict[int, Array], Array]:
        nonlocal draws
        with outer.branch().opened() as inner:
            output = module(*args, **kwargs)
        draws = inner.draws
        return output, _new_updates(inner, outer), jnp.zeros(())

    output, updates, scalar = transform(pure)(*args)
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
    return {box: new for box, new in inner.updates.items() if new is not outer.updates.get(box)}


def scan(stacked: Callable[..., T], x: T, /, *args: Any, **kwargs: Any) -> T:
    """Pass `x` through each layer of a stacked module in turn, compiling the layer once.

    Every array of `stacked` has a leading dim of layers, as `jax.vmap(config.init)(keys)` gives.
    Each layer also gets `args` and `kwargs`. Keys and State are those of a Python loop.
    """
    flat = Flat(stacked)
    length = _count_layers(flat.slots)
    arrays = [
        slot.content.value if isinstance(slot.content, Box) else slot.array for slot in flat.slots
    ]
    if current_scope() is None:

        def call(x: T, arrays: list[Array]) -> tuple[T, None]:
            return build(flat.layout, arrays)(x, *args, **kwargs), None

        return lax.scan(call, x, arrays)[0]

    outer = require_scope("use scan")
    draws_per_layer = 0

    def step(carry: tuple[T, Any], arrays: list[Array]) -> tuple[tuple[T, Any], dict[int, Array]]:
        nonlocal draws_per_layer
        x, earlier_draws = carry
        contents = [slot.holding(array) for slot, array in zip(flat.slots, arrays, strict=True)]
        inner = outer.branch()
        inner.draw_offset += earlier_draws
        # Only the layer's own States may change: another's update could not leave the loop.
        inner.state_ids = {
            id(content): slot.id
            for slot, content in zip(flat.slots, contents, strict=True)
            if isinstance(content, State)
        }
        with inner.opened():
            x = build(flat.layout, contents)(x, *args, **kwargs)
        draws_per_layer = inner.draws - outer.draws
        new = _new_updates(inner, outer)
        updates = {at: new[id(box)] for at, box in enumerate(contents) if id(box) in new}
        return (x, earlier_draws + draws_per_layer), updates

    (x, _), updates = lax.scan(step, (x, jnp.int32(0)), arrays)
    outer.draws += length * draws_per_layer
    for at, layers in updates.items():
        flat.slots[at].content.update(layers)
    return x


def _count_layers(slots: list[Slot]) -> int:
    leading = {slot.array.shape[:1]: slot for slot in slots}
    if len(leading) != 1 or () in leading:
        found = ", ".join(f"{slot.id} of shape {slot.array.shape}" for slot in leading.values())
        raise ValueError(
            f"scan got {found or 'no arrays'}, but expected arrays that share a leading dim of "
            "layers. Stack them with `jax.tree.map(lambda *xs: jnp.stack(xs), *layers)`."
        )
    return int(slots[0].array.shape[0])
